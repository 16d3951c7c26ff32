"""Read a module's tensors as constants, and change the module temporarily for tracing."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.frontend.attributes import Attributes, is_dense
from qcompile.frontend.branches import trace_both_sides
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.scans import without_fused_kernels
from qcompile.ir.basis import Basis
from qcompile.ir.program import Constant, Program, constant_of, is_constant
from qcompile.system.torch_private import registries_of, storage_id, version_of
from qcompile.system.transformers_private import chooses_experts, set_experts_implementation


def memory_of(tensor: Tensor) -> Hashable:
    """A key that is equal for tied tensors, even when they are distinct objects or have no data."""
    if isinstance(tensor, Deferred):
        return tensor.load
    if is_sparse(tensor):
        return id(tensor)
    return storage_id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def is_sparse(tensor: Tensor) -> bool:
    """Whether a tensor is not strided. It then cannot be a constant, and stays with the model's own code."""
    return tensor.layout is not torch.strided


def constant_for(tensor: Tensor) -> Constant:
    load = tensor.load if isinstance(tensor, Deferred) else tensor.detach().cpu
    return Constant(Constant.of(tensor).type, load, basis=Basis() if tensor.ndim == 2 else None)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers, under each of their names."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: x for name, x in named if not is_sparse(x)}


def attribute_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that modules hold as plain attributes, and not as parameters or buffers."""
    modules = model.named_modules(remove_duplicate=False)
    held = ((f"{path}.{name}".lstrip("."), x) for path, module in modules for name, x in vars(module).items())
    return {name: x for name, x in held if type(x) is Tensor and not is_sparse(x)}


def constants_of(model: nn.Module) -> dict[str, Constant]:
    """A constant for each of the model's tensors, by name. Tied tensors share one."""
    shared, tensors = dict[Hashable, Constant](), tensors_of(model) | attribute_tensors(model)
    return {name: shared.setdefault(memory_of(x), constant_for(x)) for name, x in tensors.items()}


def use_constants(program: Program, constants: Mapping[str, Constant], prefix: str = "") -> None:
    """Point a newly captured program at `constants`, by name. `prefix` is the path of its module in the model."""
    for node in filter(is_constant, program.graph.nodes):
        name = node.meta["name"] = prefix + node.meta["name"]
        if name in constants and constants[name].type == constant_of(node).type:
            node.meta["constant"] = constants[name]


def is_streamed(model: nn.Module) -> bool:
    return any(isinstance(x, Deferred) for x in model.parameters())


def set_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    """Replace a tensor by its dotted name, without the type checks and hooks of `setattr`."""
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    next((place for place in registries_of(module) if last in place), vars(module))[last] = value


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def float_type(model: nn.Module) -> torch.dtype:
    """The dtype that most of the parameters have."""
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for parameter in model.parameters():
        if parameter.is_floating_point():
            counts[parameter.dtype] += parameter.numel()
    return counts.most_common(1)[0][0]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode. Afterwards restore its modes, attributes and buffers, which a run may change."""
    modes, attributes = {module: module.training for module in model.modules()}, Attributes(model)
    saved = [(x, version_of(x), x.clone()) for x in model.buffers() if is_dense(x) and not x.is_inference()]
    try:
        model.eval()
        with without_fused_kernels(model):  # which run only on a GPU, and not on every dtype
            yield
    finally:
        attributes.restore()
        for module, training in modes.items():
            module.training = training
        for buffer, version, value in saved:
            if version_of(buffer) != version:
                buffer.detach().copy_(value)


def expert_configs(model: nn.Module) -> list[object]:
    """The configs that select how transformers' mixtures of experts in this model are computed."""
    holders = (module for module in model.modules() if any(x.ndim == 3 for x in module.parameters(recurse=False)))
    configs = {id(config): config for module in holders if (config := getattr(module, "config", None))}
    return [config for config in configs.values() if chooses_experts(config)]


@contextmanager
def substituting(
    model: nn.Module, tensors: Mapping[str, Tensor], new: Callable[[Tensor], Tensor], experts: str
) -> Iterator[list[Tensor]]:
    """Within the block, the model has `new(x)` for each of its `tensors`, and that implementation of `experts`.

    Tied tensors stay tied. The block is given the new ones.
    """
    made: dict[Hashable, Tensor] = {}
    with ExitStack() as undo:
        for name, own in tensors.items():
            if (key := memory_of(own)) not in made:
                made[key] = nn.Parameter(new(own), False) if isinstance(own, nn.Parameter) else new(own)
            set_tensor(model, name, made[key])
            undo.callback(set_tensor, model, name, own)
        for config in expert_configs(model):
            undo.callback(set_experts_implementation, config, set_experts_implementation(config, experts))
        yield list(made.values())


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Prepare a model for export: deferred weights become empty ones, and experts run with no sort or loop."""
    attributes = Attributes(model)
    deferred = {name: x for name, x in tensors_of(model).items() if isinstance(x, Deferred)}
    try:
        trace_both_sides(model)
        with substituting(model, deferred, lambda x: torch.zeros((), dtype=x.dtype).expand(x.shape), "batched_mm"):
            yield
    finally:
        attributes.restore()  # the code may have left tracing's own values in them


def model_class(name: str) -> Any:
    """The model class that transformers exports under this name, or `None`."""
    import transformers

    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None
