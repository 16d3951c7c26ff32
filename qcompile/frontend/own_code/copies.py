"""Copy a model's modules with other tensors in them, or build them again. The caller's model is never changed."""

import copy
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import Attributes
from qcompile.frontend.state import attribute_tensors, expert_configs, model_class, set_tensor, tensors_of
from qcompile.ir.interpreter import Placement
from qcompile.ir.split_model import ATTENTIONS, Origin
from qcompile.system.libraries import diffusers_class, is_diffusers_model
from qcompile.system.torch_private import forward_hooks, without_dynamo
from qcompile.system.transformers_private import attention_of, from_config, set_experts_implementation

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


def copy_with(model: nn.Module, tensor_for: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """Deep-copy a model, with `tensor_for(name, tensor)` wherever it holds a parameter or a buffer."""
    old, new = tensors_of(model), dict[str, Tensor]()
    for name, tensor in old.items():
        value = tensor_for(name, tensor)
        is_demoted = isinstance(tensor, nn.Parameter) and not isinstance(value, nn.Parameter)
        new[name] = nn.Parameter(value, requires_grad=False) if is_demoted else value
    memo: dict[int, Any] = {id(old[name]): value for name, value in reversed(new.items())}
    for held in (x for x in Attributes(model).leaves if id(x) not in memo):
        if type(held) is Tensor:  # `deepcopy` refuses one that has a history
            memo[id(held)] = held.detach().clone()
        elif type(held) in _LOCKS:
            memo[id(held)] = _LOCKS[type(held)]()
        elif _is_handle(held):
            memo[id(held)] = held
    try:
        result = copy.deepcopy(model, memo)
    except Exception as error:  # whatever an attribute's own hooks for copying raise
        raise QCompileError(
            f"This model keeps its own code, so it must be copied, and that fails: {type(error).__name__}: {error}. "
            "Remove the attribute that cannot be copied."
        ) from error
    for name, value in new.items():  # two names may be tied in the model, and not here
        set_tensor(result, name, value)
    for module in result.modules():
        _rebind_functions(vars(module), memo)
    for config in expert_configs(result):
        set_experts_implementation(config, "eager")  # a linear for each chosen expert
    return result.eval()


def _is_handle(value: object) -> bool:
    """Whether a value cannot be copied and must be shared, as an open file must."""
    if callable(value) or hasattr(value, "__deepcopy__") or isinstance(value, GeneratorType):
        return False
    try:
        value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return True
    return False


def _rebind_functions(holder: Any, copies: Mapping[int, Any]) -> None:
    """Point the closures and defaults of functions at the `copies`. After `deepcopy` they still hold the original."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, dict | list):
            _rebind_functions(value, copies)
        elif isinstance(value, FunctionType):
            cells = [cell for cell in value.__closure__ or () if cell != CellType()]  # which leaves out empty ones
            moved = {id(x): CellType(copies[id(x.cell_contents)]) for x in cells if id(x.cell_contents) in copies}
            closure = tuple(moved.get(id(cell), cell) for cell in value.__closure__ or ())
            defaults = tuple(copies.get(id(x), x) for x in value.__defaults__ or ())
            holder[key] = rebound = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, closure)
            rebound.__kwdefaults__, rebound.__dict__ = value.__kwdefaults__, value.__dict__


def meta_copy(model: nn.Module) -> nn.Module:
    """Copy a model with its parameters and buffers on the meta device. The result serves as a `template`."""
    return copy_with(model, lambda _, x: torch.empty(x.shape, dtype=x.dtype, device="meta"))


def filled_copy(template: nn.Module, tensors: Mapping[str, Tensor], placement: Placement) -> nn.Module:
    """Copy a template, and put `tensors` into the copy by name."""
    result = copy_with(template, lambda name, _: tensors[name])
    for name, own in attribute_tensors(result).items():
        if name not in tensors and own.is_meta:
            raise QCompileError(f"The model's {name} is on the meta device, and was not saved. Give a real instance.")
        set_tensor(result, name, tensors[name] if name in tensors else placement(own))
    for name in tensors.keys() - tensors_of(result).keys():  # an instance may not have made such an attribute yet
        set_tensor(result, name, tensors[name])
    return result


@contextmanager
def eager_mode() -> Iterator[None]:
    """Run a copy with no gradients, outside inference mode, and with no Dynamo, so `torch.cond` is a plain branch."""
    with torch.inference_mode(False), torch.no_grad(), without_dynamo():
        yield


def placement_for(origin: Origin, dtype: torch.dtype, device: torch.device) -> Placement:
    """Choose a copy's dtypes: float32 on a CPU for a library's code, and unchanged for code that may name its own."""
    if origin.attention and device.type == "cpu":
        return Placement(device, (torch.float16, torch.bfloat16, dtype))
    return Placement(device, ())


def origin_of(model: Any, find_config: Callable[[], Any], dtype: torch.dtype) -> Origin:
    """Record the model's class, and whether its config alone builds the same modules again."""
    name, attention = type(model).__name__, attention_of(model)
    library_class = diffusers_class if is_diffusers_model(model) else model_class
    if type(model).__module__.startswith(("transformers.", "diffusers.")) and library_class(name) is type(model):
        origin = Origin(name, attention if attention in ATTENTIONS else "eager")
        with suppress(QCompileError):  # then `load` asks for an instance
            if _structure(rebuilt(origin, find_config(), dtype)) == _structure(model):
                return origin
    return Origin(name)


def _structure(model: nn.Module) -> object:
    named = model.named_modules(remove_duplicate=False)
    modules: list[object] = [(name, type_before_parametrizations(x), _is_patched(x)) for name, x in named]
    if is_diffusers_model(model):
        modules += map(_options_of, model.modules())
    return modules, {name: x.shape for name, x in tensors_of(model).items()}


def _options_of(module: nn.Module) -> object:
    """What diffusers' methods can change without the config showing it, such as tiling or an attention processor."""
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    switches = {name: x for name, x in public.items() if isinstance(x, int | float | str)}
    return switches | {"training": None, "gradient_checkpointing": None}, type(public.get("processor"))


def _is_patched(module: nn.Module) -> bool:
    """Whether the user has replaced `forward` or added a hook. transformers adds hooks of its own as it needs them."""
    origins = [str(getattr(hook, "__module__", "")) for hook in forward_hooks(module)]
    return "forward" in vars(module) or any(not origin.startswith("transformers.") for origin in origins)


def rebuilt(origin: Origin, config: Any, dtype: torch.dtype) -> nn.Module:
    """Build a model of transformers or diffusers from its config, with no weights. Only that library's code is run."""
    is_diffusers = isinstance(config, Mapping)
    if (cls := (diffusers_class if is_diffusers else model_class)(origin.name)) is None or config is None:
        library = "diffusers" if is_diffusers else "transformers"
        raise QCompileError(f"This {library} has no model {origin.name!r:.80}. Upgrade it, or pass model= to load.")
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            if is_diffusers:
                return cls.from_config(config)
            return from_config(cls, config, dtype=dtype, attn_implementation=origin.attention)
    except Exception as error:  # a model's constructor may raise anything
        raise QCompileError(
            f"{origin.name} cannot be built from its saved config ({error!s:.200}). Pass model= to load."
        ) from error
