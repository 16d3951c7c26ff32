"""`OwnCode`: a copy of the original model's Python code, which runs on kernels in place of its weights."""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qcompile.errors import NotCapturedError, QCompileError
from qcompile.formats.assets import Assets
from qcompile.frontend.attributes import PLAIN, Attributes, is_record, package_of, settings_digest
from qcompile.frontend.calls import forward_parameters
from qcompile.frontend.nested import clear_padding
from qcompile.frontend.own_code.copies import copy_with, eager_mode, filled_copy, placement_for, rebuilt
from qcompile.frontend.own_code.proxy import ProxyWeight
from qcompile.frontend.state import tensors_of
from qcompile.ir.adapter import Updates
from qcompile.ir.interpreter import Placement
from qcompile.ir.split_model import ROOT, SplitModel, WeightUse
from qcompile.runtime.adapted import for_own_code
from qcompile.runtime.bind import Bound, Machine, Repacked, bind_all
from qcompile.runtime.engine import Engine, KernelEngine
from qcompile.runtime.options import OPTION_NAMES, for_transformers
from qcompile.runtime.own_code.adapters import AdaptedForward
from qcompile.runtime.own_code.kernels import WeightKernels
from qcompile.runtime.own_code.layers import PackedOps, PartForward
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.system.libraries import is_diffusers_model
from qcompile.system.torch_private import tree_leaves, version_of

_OWN_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AttributeError)


class OwnCode:
    """Binds a split model's programs, and builds the copy of the code around them when it is first needed.

    Args:
        template: the original with no weights. Without one, a model of transformers is built again from its config.
    """

    def __init__(
        self,
        stored: SplitModel,
        assets: Assets,
        machine: Machine,
        template: nn.Module | None,
        checksum: str | None = None,
    ) -> None:
        self.template, self._assets, self._machine = template, assets, machine
        self.has_code = template is not None or bool(stored.origin.attention)
        if not self.has_code and ROOT not in stored.parts:
            raise QCompileError(
                f"This {stored.origin.name:.80} is not one graph, and an artifact holds no code. Give an instance of "
                "that class, with any weights: qcompile.load(folder, model=...)."
            )
        self._placement = placement_for(stored.origin, stored.dtype, machine.device)
        repacked: Repacked = WeakKeyDictionary()
        needed = [use.program for use in stored.weight_uses if not use.is_fallback]
        bound, held = bind_all([*stored.parts.values(), *needed], machine, repacked, checksum=checksum)
        self.stored = stored.with_constants(held)
        self.parts = dict(zip(stored.parts, bound, strict=False))
        uses = (use for use in self.stored.weight_uses if not use.is_fallback)
        layers, stacks = zip(uses, bound[len(stored.parts) :], strict=True), [x for y in bound for x in y.stacks]
        self._kernels = WeightKernels(self.stored.weight_uses, dict(layers), stacks, machine, repacked)
        self.slowed = Slowdowns()
        self._updates: Updates = {}  # of the running adapters
        self._assigned: dict[str, Any] = {}  # the attributes that the caller has set on the model itself
        self._overrides_graph = False  # one of those is a value that the graph has fixed
        self._watch: Attributes | None = None  # a snapshot of the copy, once the caller has got an object out of it
        self._is_edited = False  # whether the caller has changed a submodule or another object within it

    @property
    def bound(self) -> list[Bound]:
        return [*self._kernels.bound, *self.parts.values()]

    def copy(self, machine: Machine) -> "OwnCode":
        """Copy the code, on `machine`. Edits within it are kept on the same machine, and refused on another."""
        if machine == self._machine:
            twin = copy.copy(self)
            for name in ("model", "_tensors"):  # its code may have a state
                vars(twin).pop(name, None)
        elif self._was_edited():
            raise QCompileError(
                "Something within this model has been changed, and a move to another device would lose that. Move "
                "the model first, and make the change afterwards."
            )
        else:
            twin = OwnCode(self.stored, self._assets, machine, self.template)
        twin.slowed, twin._assigned, twin._watch = Slowdowns(self.slowed), dict(self._assigned), None
        twin._overrides_graph, twin._is_edited = self._overrides_graph, self._was_edited()
        if twin._is_edited:
            with eager_mode():
                twin.model = copy_with(self.model, lambda _, x: x if isinstance(x, ProxyWeight) else x.clone())
            twin._install(twin.model, self._current_parts())
        return twin

    @eager_mode()
    def adapt(self, parts: dict[str, Bound], updates: Updates) -> None:
        """Run these `parts`, which have the `updates`, and add those to each linear that the code calls."""
        self.parts, root = parts, self.stored.parts.get(ROOT)
        self._updates = for_own_code(root, updates) if root else updates
        if "model" in vars(self):
            with self._unwatched():
                current = self._current_parts()
                for module in self.model.modules():
                    while isinstance(module.forward, PartForward | AdaptedForward):
                        module.forward = module.forward.own
                self._install(self.model, current)

    def _current_parts(self) -> list[str]:
        forwards = ((name, module.forward) for name, module in self.model.named_modules())
        return [name for name, forward in forwards if isinstance(forward, PartForward) and forward.is_current()]

    def _install(self, model: nn.Module, parts: Iterable[str]) -> None:
        for name, updates in self._updates.items():
            module = model.get_submodule(name)
            module.forward = AdaptedForward(module, updates)
        for name in parts:
            PartForward(name, self.parts[name], self._placement, self.slowed).install(model.get_submodule(name))

    @functools.cached_property
    def model(self) -> Any:
        """The copy of the model, with proxies for its quantized weights and graphs for its parts."""
        return self.new_model()

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        stored, placement = self.stored, self._placement
        copies = {x: placement(x.stored()) for x in stored.floats.values()}  # the code may write to them
        tensors = {name: copies[constant] for name, constant in stored.floats.items()}
        uses: dict[tuple[str, ...], list[WeightUse]] = {}
        for use in stored.weight_uses:
            uses.setdefault(use.names, []).append(use)
        for names, group in uses.items():
            ops = PackedOps(group, self._kernels, self.slowed)
            tensors |= dict.fromkeys(names, ProxyWeight(ops, ops.shape, placement.dtype(ops.dtype), placement.device))
        return tensors

    @eager_mode()
    def new_model(self) -> Any:
        """Build modules that no call has run yet. They share their weights with `model`."""
        stored, placement = self.stored, self._placement
        if (template := self.template) is None:
            if not stored.origin.attention:
                raise QCompileError(f"This needs the code of {stored.origin.name:.80}. Pass model= to qcompile.load.")
            template = rebuilt(stored.origin, self._assets.config(), stored.dtype)
        tensors = self._tensors
        _require_same(template, tensors, stored)
        model = filled_copy(template, tensors, placement)
        if placement.dtype(stored.dtype) != stored.dtype:
            for inner in (x for x in model.modules() if x is not model and hasattr(x, "main_input_name")):
                inner.register_forward_pre_hook(functools.partial(_widened, placement), with_kwargs=True)
        parts = [name for name in self.parts if name != ROOT]
        changed = [x for x in parts if stored.settings.get(x) not in (None, settings_digest(model.get_submodule(x)))]
        for name in changed:
            self.slowed[f"the graph of {name}"] = "this instance has other settings than the one that was compiled"
        self._install(model, [name for name in parts if name not in changed])
        clear_padding(model)
        if is_diffusers_model(model) and (cache_context := getattr(model, "cache_context", None)):
            with cache_context("first"):  # its first use adds an attribute, which would count as an edit
                pass
        for name, value in self._assigned.items():
            setattr(model, name, value)
        return model

    def get(self, name: str, dtype: torch.dtype) -> Any:
        """Read an attribute of the copy. An object lets the caller edit the model, so giving one out starts a watch."""
        value = getattr(self.model, name)
        if not (isinstance(value, PLAIN) or self._watch or self._is_edited):
            self._watch = Attributes(self.model)
        if not (isinstance(value, MethodType) and self.stored.origin.attention):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            """A library's method of tensors, such as `decode`, takes and gives `dtype` as `forward` does."""
            if not any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
                return value(*args, **kwargs)
            with eager_mode(), torch.autocast(self._machine.device.type, enabled=False):
                return self._cast(self._call(value, args, kwargs, dtype), dtype)

        return method

    def set(self, name: str, value: Any) -> None:
        if ROOT in self.parts and hasattr(self.model, name) and getattr(self.model, name) is not value:
            self._overrides_graph = True
            self.slowed["the graph"] = f"{name} has been set, so the model's own code runs"
        with self._unwatched():
            setattr(self.model, name, value)
        self._assigned[name] = value

    def model_inputs(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `generate` that are inputs of the model, besides the tokens and their mask."""
        return {
            name: x
            for name, x in kwargs.items()
            if x is not None and (name not in OPTION_NAMES or name in ("token_type_ids", "position_ids"))
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(x)) or name in forward_parameters(self.model)
        }

    def matches_graph(self) -> bool:
        """Whether there is a graph of the whole model, and nothing that it has fixed has been changed since."""
        if ROOT in self.parts and self._was_edited():
            self.slowed.setdefault("the graph", "something within the model has been changed, so its own code runs")
        return ROOT in self.parts and not (self._is_edited or self._overrides_graph)

    def _was_edited(self) -> bool:
        if self._watch and not self._watch.unchanged():
            self._is_edited, self._watch = True, None
        return self._is_edited

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Do not count the changes made in the block as the caller's edits."""
        self._was_edited()
        try:
            yield
        finally:
            self._watch = self._watch and Attributes(self.model)

    @contextmanager
    def taking_over(self, what: str) -> Iterator[None]:
        """If the graph refuses a call in the block, report that and go on, so that the own code can serve it."""
        try:
            yield
        except QCompileError as error:
            if self.has_code:
                self.slowed.setdefault(what, f"the model's own code ran: {error}".rstrip("."))
            elif isinstance(error, NotCapturedError):
                remedy = f"Or give the code of {self.stored.origin.name:.80} to qcompile.load, with model=."
                raise NotCapturedError(f"{error} {remedy}") from error
            else:
                raise

    def can_generate(self) -> bool:
        return hasattr(self.model, "generate") and getattr(self.model, "can_generate", lambda: True)()

    def forward(self, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
        """Call the copy. `dtype` is that of the caller's floats, going in and coming out."""
        with self._running("fails on these inputs"):
            return self._cast(self._call(self.model, args, kwargs, dtype), dtype)

    def _cast(self, result: Any, dtype: torch.dtype) -> Any:
        wide = self._placement.dtype(self.stored.dtype)
        return _mapped(result, lambda y: y.to(dtype) if y.dtype == wide and y.ndim else y, [])

    def generate(
        self, args: Any, kwargs: Any, dtype: torch.dtype, find_config: Callable[[], Any], engine: Engine | None = None
    ) -> Any:
        """Call the copy's `generate`. `engine` runs the whole graph, which may serve an encoder-decoder's calls."""
        if not self.can_generate():
            raise QCompileError(f"{self.stored.origin.name:.80} has no generate. Call this model directly.")
        is_served = isinstance(engine, KernelEngine) and engine.signature.encoder_decoder and self.matches_graph()
        serving = engine.serving if isinstance(engine, KernelEngine) and is_served else None
        with self._running("cannot generate with these arguments"):
            if hasattr(self.model, "generation_config"):
                self.model.generation_config = copy.deepcopy(find_config())
            args, kwargs = for_transformers(args, kwargs, getattr(self.model, "generation_config", None))
            model = serving(self.model, kwargs) if serving else self.model
            return self._call(model.generate, args, kwargs, dtype)

    def run(self, function: Callable[..., Any], inputs: Mapping[str, Any], dtype: torch.dtype) -> Any:
        """Call a `function` that generates with the copy, on the model's `inputs` as the caller gave them."""
        with self._running("cannot generate with these arguments"):
            return self._call(function, (), dict(inputs), dtype)

    @contextmanager
    def _running(self, failure: str) -> Iterator[None]:
        try:
            with self._unwatched(), eager_mode(), torch.autocast(self._machine.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError:
            raise
        except _OWN_ERRORS as error:
            raise QCompileError(f"The model {failure}: {error}. Pass what the original accepts.") from error

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
        """Call with the arguments on this device. What the code writes to a copied argument is written back."""
        tensors: list[tuple[Tensor, Tensor, int]] = []

        def placed(x: Tensor) -> Tensor:
            is_cast = x.dtype == dtype != self.stored.dtype  # the caller follows `to(dtype)`
            own = self._placement(x.to(self.stored.dtype) if is_cast else x.clone() if x.is_inference() else x)
            if own is not x:
                tensors.append((x, own, version_of(own)))
            return own

        copied: list[tuple[Any, Any]] = []
        args, kwargs = _mapped((args, kwargs), placed, copied)
        before = [Attributes(own) for _, own in copied]
        result = function(*args, **kwargs)
        for x, own, version in tensors:
            if version_of(own) != version:
                with torch.inference_mode(x.is_inference()):
                    x.detach().copy_(own)
        for (given, own), state in zip(copied, before, strict=True):
            if not state.unchanged():
                given.clear()
                (given.update if isinstance(given, dict) else given.extend)(own)
        return result


def _widened(placement: Placement, _: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast the inputs of an inner model, such as an encoder, which users may call in the original's dtype."""
    return _mapped((args, kwargs), placement, [])


def _mapped(value: Any, function: Callable[[Tensor], Tensor], copied: list[tuple[Any, Any]]) -> Any:
    """Apply `function` to the tensors in plain containers and in libraries' outputs, but not in a cache.

    A container is copied only if something in it changes. Each copied list or dict goes into `copied`, with its copy.
    """
    if isinstance(value, Tensor):
        return function(value)
    if (
        package_of(type(value)) == "diffusers"
        and is_record(value)
        and hasattr(value, "sample")
        and hasattr(value, "mode")
    ):
        vars(twin := copy.copy(value)).update(_mapped(vars(value), function, []))  # an autoencoder's distribution
        return twin
    if type(value) not in (tuple, list, dict) and not (isinstance(value, dict) and hasattr(value, "to_tuple")):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    if all(map(operator.is_, old, new := [_mapped(item, function, copied) for item in old])):
        return value
    items = dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
    if type(value) in (list, dict):
        copied.append((value, items))
    return items if type(value) is type(items) else type(value)(**items)


def _require_same(template: nn.Module, tensors: Mapping[str, Tensor], stored: SplitModel) -> None:
    own, modules = tensors_of(template), dict(template.named_modules(remove_duplicate=False))
    names = [name for name, x in own.items() if name not in tensors or x.shape != tensors[name].shape]
    names += [name for name in tensors.keys() - own.keys() if name.rpartition(".")[0] not in modules]
    names += [name for use in stored.weight_uses for name in use.names if name not in own]
    if names := names + [name for name in stored.parts if name not in modules]:
        raise QCompileError(
            f"This {type(template).__name__} differs from the {stored.origin.name:.80} that was compiled, in "
            f"{min(names):.200}. Pass model= with the same class and sizes, or use the transformers that saved it."
        )
