"""A compiled model that runs a copy of the original's code, where kernels stand for its modules and weights."""

import copy
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qcompile.errors import NotCapturedError, QCompileError, QCompileWarning
from qcompile.formats.assets import Assets
from qcompile.frontend.attributes import PLAIN, Attributes
from qcompile.frontend.nested import clear_padding
from qcompile.frontend.own_code.copies import as_written, filled, hollow, placement_for, rebuilt
from qcompile.frontend.own_code.proxy import ProxyWeight
from qcompile.frontend.state import tensors_of
from qcompile.ir.interpreter import Placement
from qcompile.ir.language import Case, LanguageModel
from qcompile.ir.program import Program
from qcompile.ir.split_model import ROOT, SplitModel
from qcompile.model import CompiledModel
from qcompile.report import some
from qcompile.runtime.bind import Bound, Machine, Repacked, bind_all
from qcompile.runtime.generate import checked_request
from qcompile.runtime.own_code.layers import Packed, Part

_OWN_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AttributeError)


def runnable(
    stored: Program | SplitModel, assets: Assets, machine: Machine, model: nn.Module | None = None
) -> CompiledModel:
    """`model` supplies the code, where that is needed and is not transformers' own."""
    if isinstance(stored, Program):
        return CompiledModel(stored, assets, machine)
    if model is None and not stored.origin.attention and ROOT not in stored.parts:
        raise QCompileError(
            f"This {stored.origin.name:.80} is not one graph, and an artifact holds no code. Give an instance of that "
            "class, with any weights: qcompile.load(folder, model=...)."
        )
    compiled = HostedModel(stored, assets, machine, None if model is None else hollow(model))
    if ROOT not in stored.parts:
        compiled._own  # noqa: B018  (so that code that does not fit is refused now)
    return compiled


@contextmanager
def one_graph(stored: Program | SplitModel, format: str) -> Iterator[Program]:
    """The program to export in the block. Its report, and then a warning, name the weights that it lacks."""
    if isinstance(stored, Program):
        yield stored
        return
    if ROOT not in stored.parts:
        raise QCompileError(f"The format {format!r} needs one graph, and this model runs its own code. Use save.")
    report, why = copy.deepcopy(stored.report), "only the model's own code runs them, and an export holds its graph"
    if lost := stored.matrices_beside_the_graph():
        report.skip(some("tensor", lost), f"left out: {why}")
    yield replace(stored.parts[ROOT], report=report)
    if lost:
        message = f"An export to {format!r} leaves out {some('tensor', lost)}: {why}."
        warnings.warn(message, QCompileWarning, stacklevel=4)


class HostedModel(CompiledModel):
    """A call that the graph of the whole model takes, if there is one, goes to that. Any other runs the own code."""

    def __init__(self, split_model: SplitModel, assets: Assets, machine: Machine, template: nn.Module | None) -> None:
        nn.Module.__init__(self)
        self.assets, self._code = assets, [template]  # in a list, or it would be a submodule
        self.dtype = self._own_dtype = split_model.dtype
        self._assigned: dict[str, Any] = {}  # by the caller, to the own code
        self._is_graph_stale = False
        self._assemble(split_model, machine)
        self.eval()

    def _assemble(self, split_model: SplitModel, machine: Machine) -> None:
        self._machine, self._placement = machine, placement_for(split_model.origin, split_model.dtype, machine.device)
        self._repacked: Repacked = WeakKeyDictionary()
        needed = [index for index, use in enumerate(split_model.weight_uses) if not use.is_spare]
        programs = [*split_model.parts.values(), *(split_model.weight_uses[index].program for index in needed)]
        bound, held = bind_all([replace(x, report=split_model.report) for x in programs], machine, self._repacked)
        self._split_model = split_model.with_constants(held)
        self._parts = dict(zip(split_model.parts, bound, strict=False))
        self._layers = dict(zip(needed, bound[len(split_model.parts) :], strict=True))
        self._slowed = {"generated kernels": bound[0].fallback} if bound and bound[0].fallback else {}
        vars(self).pop("_own", None)
        self._lent: Attributes | None = None  # what the own code holds, once the caller has been given some of it
        if root := self._parts.get(ROOT):
            self._adopt(root)
            self._signature = root.program.signature
        else:
            vars(self)["graph_module"] = None

    @property
    def device(self) -> torch.device:
        return self._machine.device

    @property
    def main_input_name(self) -> str:  # type: ignore[override]
        return "input_ids" if self._limits else getattr(self._own, "main_input_name", "input_ids")

    @property
    def _stored(self) -> SplitModel:
        return self._split_model

    def _kernel_names(self) -> dict[str, str]:
        return {
            name: x
            for bound in (*self._layers.values(), *self._parts.values())
            for name, x in bound.kernel_names.items()
        }

    def _move(self, device: torch.device) -> None:
        (machine := replace(self._machine, device=device)).check()
        self._assemble(self._split_model, machine)

    def _layer(self, index: int) -> Bound:
        """The spare layers are bound together, when the first is needed."""
        if index not in self._layers:
            weight_uses, report = self._split_model.weight_uses, self._split_model.report
            spare = [number for number in range(len(weight_uses)) if number not in self._layers]
            programs = [replace(weight_uses[number].program, report=report) for number in spare]
            self._layers |= zip(spare, bind_all(programs, self._machine, self._repacked)[0], strict=True)
        return self._layers[index]

    @functools.cached_property
    @as_written()
    def _own(self) -> Any:
        split_model, placement = self._split_model, self._placement
        if (template := self._code[0]) is None:
            if not split_model.origin.attention:
                raise QCompileError(
                    f"This needs the code of {split_model.origin.name:.80}. Pass model= to qcompile.load."
                )
            template = rebuilt(split_model.origin, self.assets.config(), split_model.dtype)
        copies = {x: placement(x.stored()) for x in split_model.floats.values()}  # the code may write to them
        tensors = {name: copies[constant] for name, constant in split_model.floats.items()}
        uses: dict[tuple[str, ...], Packed] = {}
        for index, use in enumerate(split_model.weight_uses):
            uses.setdefault(use.names, Packed(self._slow)).add(use, functools.partial(self._layer, index))
        for names, packed in uses.items():
            tensors |= dict.fromkeys(
                names, ProxyWeight(packed, packed.shape, placement.dtype(packed.dtype), self.device)
            )
        _require_same(template, tensors, split_model)
        model = filled(template, tensors, placement)
        if placement.dtype(split_model.dtype) != split_model.dtype:
            for inner in (x for x in model.modules() if x is not model and hasattr(x, "main_input_name")):
                inner.register_forward_pre_hook(functools.partial(_widened, placement), with_kwargs=True)
        for name, bound in self._parts.items():
            if name != ROOT:
                part = Part(name, bound, placement, self._slowed)
                part.install(model.get_submodule(name), split_model.settings.get(name))
        clear_padding(model)
        for name, value in self._assigned.items():
            setattr(model, name, value)
        return model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_graph():
            with self._or_own_code("the graph, for some calls"):
                if self._limits and self._has_code:
                    self._limits.require(Case.EXTRAS)
                return super().forward(*args, **kwargs)
        with self._running("fails on these inputs"):
            return self._narrowed(self._call(self._own, args, kwargs))

    def _has_graph(self) -> bool:
        """One that still stands for the own code."""
        if self._lent and not self._lent.hold():
            self._leave_graph("something within the model has been changed")
        return ROOT in self._parts and not self._is_graph_stale

    def _leave_graph(self, why: str) -> None:
        self._is_graph_stale, self._lent = True, None
        self._slowed["the graph"] = f"{why}, so the model's own code runs"

    @contextmanager
    def _or_own_code(self, what: str) -> Iterator[None]:
        """A refusal in the block is reported, and the code after it runs."""
        try:
            yield
        except QCompileError as error:
            if self._has_code:
                self._slowed.setdefault(what, f"the model's own code ran: {error}".rstrip("."))
            elif isinstance(error, NotCapturedError):
                remedy = f"Or give the code of {self._split_model.origin.name:.80} to qcompile.load, with model=."
                raise NotCapturedError(f"{error} {remedy}") from error
            else:
                raise

    @property
    def _limits(self) -> LanguageModel | None:
        """If the graph is a language model's."""
        return self._signature.language_model if ROOT in self._parts else None

    def can_generate(self) -> bool:
        if self._limits:
            return True
        return hasattr(self._own, "generate") and getattr(self._own, "can_generate", lambda: True)()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """qcompile's, if the graph serves the call, and otherwise the model's own, with all of its arguments."""
        is_served = False
        if self._has_graph() and self._limits:
            with self._or_own_code("qcompile's generate, for some calls"):
                is_served = bool(checked_request(self._limits, self._generation_defaults(), args, kwargs))
        if is_served:
            return super().generate(*args, **kwargs)
        if not self.can_generate():
            raise QCompileError(f"{self._split_model.origin.name:.80} has no generate. Call this model directly.")
        if hasattr(self._own, "generation_config"):
            self._own.generation_config = copy.deepcopy(self.generation_config)
        with self._running("cannot generate with these arguments"):
            return self._call(self._own.generate, args, kwargs)

    @contextmanager
    def _running(self, failure: str) -> Iterator[None]:
        try:
            with as_written(), torch.autocast(self.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError:
            raise
        except _OWN_ERRORS as error:
            raise QCompileError(f"The model {failure}: {error}. Pass what the original accepts.") from error
        finally:
            if self._lent:  # what the code notes as it runs is no change of the caller's
                self._lent = Attributes(self._own)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Where a tensor, a list or a dict had to be copied to be placed, what the code wrote to it is written back."""
        tensors: list[tuple[Tensor, Tensor, int]] = []

        def placed(x: Tensor) -> Tensor:
            is_cast = x.dtype == self.dtype != self._own_dtype  # the caller follows `to(dtype)`
            own = self._placement(x.to(self._own_dtype) if is_cast else x.clone() if x.is_inference() else x)
            if own is not x:
                tensors.append((x, own, own._version))
            return own

        copied: list[tuple[Any, Any]] = []
        args, kwargs = _mapped((args, kwargs), placed, copied)
        before = [Attributes(own) for _, own in copied]
        result = function(*args, **kwargs)
        for x, own, version in tensors:
            if own._version != version:
                with torch.inference_mode(x.is_inference()):
                    x.detach().copy_(own)
        for (given, own), state in zip(copied, before, strict=True):
            if not state.hold():
                given.clear()
                (given.update if isinstance(given, dict) else given.extend)(own)
        return result

    def _narrowed(self, value: Any) -> Any:
        wide = self._placement.dtype(self._own_dtype)
        return _mapped(value, lambda y: y.to(self.dtype) if y.dtype == wide and y.ndim else y, [])

    @contextmanager
    def _exporting(self, format: str) -> Iterator[Bound]:
        with one_graph(self._split_model, format) as program:
            yield replace(self._bound, program=replace(self._bound.program, report=program.report))

    def __getattr__(self, name: str) -> Any:
        """The rest of the original's interface, such as `get_encoder`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or hasattr(type(self), name) or not self._has_code:
                raise
        value = getattr(self._own, name)
        if not (isinstance(value, PLAIN) or self._lent) and self._has_graph():
            self._lent = Attributes(self._own)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        """What `__getattr__` would look for in the own code is set there."""
        is_ours = name in (*vars(self), *CompiledModel.__annotations__) or hasattr(type(self), name)
        if name.startswith("_") or is_ours or not self._has_code:
            return super().__setattr__(name, value)
        if ROOT in self._parts and hasattr(self._own, name) and getattr(self._own, name) is not value:
            self._leave_graph(f"{name} has been set")
        is_watched = self._has_graph() and self._lent
        setattr(self._own, name, value)
        if is_watched:
            self._lent = Attributes(self._own)
        self._assigned[name] = value

    @property
    def _has_code(self) -> bool:
        return "_split_model" in vars(self) and (self._code[0] is not None or bool(self._split_model.origin.attention))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = super().__deepcopy__(memo)
        vars(twin).pop("_own", None)  # its code may have a state
        twin._lent = None
        return twin


def _widened(placement: Placement, _: nn.Module, args: Any, kwargs: Any) -> Any:
    """A model within the model, such as an encoder, may be called by itself, in the original's dtype."""
    return _mapped((args, kwargs), placement, [])


def _mapped(value: Any, function: Callable[[Tensor], Tensor], copied: list[tuple[Any, Any]]) -> Any:
    """Over the tensors of plain containers and of transformers' results. Any other object, such as a cache, stays.

    So does a container in which nothing changes. Lists and dicts that are copied are noted, beside their copies.
    """
    if isinstance(value, Tensor):
        return function(value)
    if type(value) not in (tuple, list, dict) and not (isinstance(value, dict) and hasattr(value, "to_tuple")):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    if all(map(operator.is_, old, new := [_mapped(item, function, copied) for item in old])):
        return value
    items = dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
    if type(value) in (list, dict):
        copied.append((value, items))
    return items if type(value) is type(items) else type(value)(**items)


def _require_same(template: nn.Module, tensors: Mapping[str, Tensor], split_model: SplitModel) -> None:
    own, modules = tensors_of(template), dict(template.named_modules(remove_duplicate=False))
    names = [name for name, x in own.items() if name not in tensors or x.shape != tensors[name].shape]
    names += [name for name in tensors.keys() - own.keys() if name.rpartition(".")[0] not in modules]
    names += [name for use in split_model.weight_uses for name in use.names if name not in own]
    if names := names + [name for name in split_model.parts if name not in modules]:
        raise QCompileError(
            f"This {type(template).__name__} differs from the {split_model.origin.name:.80} that was compiled, in "
            f"{min(names):.200}. Pass model= with the same class and sizes, or use the transformers that saved it."
        )
