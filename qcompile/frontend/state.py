"""A module's parameters and buffers as constants, and the changes that hold while it is traced."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.frontend.attributes import Attributes, is_dense
from qcompile.frontend.deferred import Deferred
from qcompile.ir.nodes import constant_of, is_constant
from qcompile.ir.program import Constant, Program


def memory_of(tensor: Tensor) -> Hashable:
    """What tied tensors share, even when they are distinct objects or have no data."""
    if isinstance(tensor, Deferred):
        return tensor.load
    if is_sparse(tensor):
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def is_sparse(tensor: Tensor) -> bool:
    """Such a tensor is no constant: it stays with the model's own code."""
    return tensor.layout is not torch.strided


def constant_for(tensor: Tensor) -> Constant:
    return Constant(Constant.of(tensor).type, tensor.load if isinstance(tensor, Deferred) else tensor.detach().cpu)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers, under each of their names."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: x for name, x in named if not is_sparse(x)}


def attribute_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those that modules hold without registering them."""
    modules = model.named_modules(remove_duplicate=False)
    held = ((f"{path}.{name}".lstrip("."), x) for path, module in modules for name, x in vars(module).items())
    return {name: x for name, x in held if type(x) is Tensor and not is_sparse(x)}


def constants_of(model: nn.Module) -> dict[str, Constant]:
    """Tied tensors are one constant."""
    shared, tensors = dict[Hashable, Constant](), tensors_of(model) | attribute_tensors(model)
    return {name: shared.setdefault(memory_of(x), constant_for(x)) for name, x in tensors.items()}


def use_constants(program: Program, constants: Mapping[str, Constant], prefix: str = "") -> None:
    """Give a program that was just captured these values. `prefix` is its module's place in their names."""
    for node in filter(is_constant, program.graph.nodes):
        name = node.meta["name"] = prefix + node.meta["name"]
        if name in constants and constants[name].type == constant_of(node).type:
            node.meta["constant"] = constants[name]


def is_streamed(model: nn.Module) -> bool:
    return any(isinstance(x, Deferred) for x in model.parameters())


def set_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    """`setattr` would check the kind of tensor, and call whatever hooks are registered."""
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    places: Any = module._parameters, module._buffers
    next((place for place in places if last in place), vars(module))[last] = value


def float_type(model: nn.Module) -> torch.dtype:
    """The dtype that most of the parameters have."""
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for parameter in model.parameters():
        if parameter.is_floating_point():
            counts[parameter.dtype] += parameter.numel()
    return counts.most_common(1)[0][0]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """The modes are put back afterwards, and so are the attributes and buffers, which a run may change."""
    modes, attributes = {module: module.training for module in model.modules()}, Attributes(model)
    saved = [(x, x._version, x.clone()) for x in model.buffers() if is_dense(x) and not x.is_inference()]
    try:
        model.eval()
        yield
    finally:
        attributes.restore()
        for module, training in modes.items():
            module.training = training
        for buffer, version, value in saved:
            if buffer._version != version:
                buffer.detach().copy_(value)


def expert_configs(model: nn.Module) -> list[object]:
    """The configs by which transformers' stacks of experts choose among their equivalent spellings."""
    holders = (module for module in model.modules() if any(x.ndim == 3 for x in module.parameters(recurse=False)))
    configs = {id(config): config for module in holders if (config := getattr(module, "config", None))}
    return [config for config in configs.values() if hasattr(config, "_experts_implementation")]


@contextmanager
def using_experts(model: nn.Module, spelling: str) -> Iterator[None]:
    with ExitStack() as undo:
        for config in expert_configs(model):
            undo.callback(setattr, config, "_experts_implementation", config._experts_implementation)  # type: ignore[attr-defined]
            config._experts_implementation = spelling  # type: ignore[attr-defined]
        yield


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Weights that are in their files become empty ones, and experts take the spelling that has no sort or loop.

    Attributes are put back afterwards, since the code may have left tracing's own values in them.
    """
    hollow: dict[Hashable, Tensor] = {}
    with ExitStack() as undo:
        undo.callback(Attributes(model).restore)
        for name, tensor in tensors_of(model).items():
            if isinstance(tensor, Deferred):
                empty = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
                empty = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
                set_tensor(model, name, hollow.setdefault(memory_of(tensor), empty))
                undo.callback(set_tensor, model, name, tensor)
        with using_experts(model, "batched_mm"):
            yield


def model_class(name: str) -> Any:
    """The model of transformers' own that has this name, or `None`."""
    import transformers

    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None
