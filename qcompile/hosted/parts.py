"""Find the submodules that can stand as graphs inside code that cannot."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import is_
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.example import Call
from qcompile.hosted.survey import Survey, is_matrix
from qcompile.hosted.units import Unit
from qcompile.hosted.weights import StandIn
from qcompile.ir.capture import Captured, CaptureError, capture_module
from qcompile.ir.program import Constant
from qcompile.ir.signature import flatten
from qcompile.ir.state import use_constants
from qcompile.passes.pipeline import Example, run_canonicalize
from qcompile.report import Report

_DEPTH = 4  # of containers within an attribute


def find_parts(
    model: nn.Module, found: Survey, constants: Mapping[str, Constant], failed: Sequence[nn.Module], report: Report
) -> Iterator[Unit]:
    """The outermost modules with several matrices that are pure functions, and that can be captured."""
    hopeless = set(map(_outline, failed))  # each try takes seconds, and a model repeats its blocks

    def visit(name: str, module: nn.Module) -> Iterator[Unit]:
        inside = {x for key, x in constants.items() if key.startswith(f"{name}.") and is_matrix(x)}
        if name and len(inside) < 2:
            return
        is_shared = any(x in inside and not key.startswith(f"{name}.") for key, x in constants.items())
        if name and not is_shared and _outline(module) not in hopeless and _is_pure(module, found.calls.get(name)):
            try:
                yield part(capture_module(module, found.calls[name].args, found.calls[name].kwargs), constants, name)
                return
            except QCompileError as error:
                hopeless.update(map(_outline, [module, *(error.modules if isinstance(error, CaptureError) else ())]))
                report.skip(f"one graph for {name} and the modules like it", str(error).rstrip("."))
        for child, inner in module.named_children():
            yield from visit(f"{name}.{child}" if name else child, inner)

    return visit("", model)


def part(captured: Captured, constants: Mapping[str, Constant], name: str) -> Unit:
    use_constants(program := captured.program, constants, f"{name}." if name else "")
    if name:
        program.report.skipped.clear()  # a call of other sizes goes to the module's own code
    return Unit(program, run_canonicalize(program, Example(captured.inputs, captured.outputs)), name)


def _outline(module: nn.Module) -> Hashable:
    return tuple(map(type, module.modules()))


class Attributes:
    """All that a module's code may depend on besides its arguments, as it was at one time."""

    def __init__(self, *roots: object) -> None:
        self._holders: list[Any] = []
        self._tensors: list[Tensor] = []
        seen, pending = set[int](), [(root, 0) for root in roots]
        while pending:
            value, depth = pending.pop()
            if id(value) in seen or depth > _DEPTH:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self._tensors += [] if isinstance(value, StandIn) or value.is_inference() else [value]
            elif isinstance(value, nn.Module):
                pending.append((vars(value), 0))
            elif isinstance(value, dict | list | tuple):
                self._holders.append(items := value.values() if isinstance(value, dict) else value)
                pending += ((item, depth + 1) for item in items)
            elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType):
                pending.append((vars(value), depth))  # such as a config
        self._values, self._versions = self._now()

    def _now(self) -> tuple[list[object], list[int]]:
        return list(itertools.chain.from_iterable(self._holders)), [x._version for x in self._tensors]

    def hold(self) -> bool:
        values, versions = self._now()
        return versions == self._versions and len(values) == len(self._values) and all(map(is_, values, self._values))


@torch.no_grad()
def _is_pure(module: nn.Module, call: Call | None) -> bool:
    """A graph does nothing but give its result, so the module may leave no trace in its arguments or in itself."""
    if call is None or module._forward_hooks or module._forward_pre_hooks:  # which would then run twice
        return False
    try:
        structure, tensors = flatten((call.args, call.kwargs))
        if not tensors or any(type(x) is not Tensor for x in tensors):
            return False
        given = structure.fill(x.clone() for x in tensors)
        before = Attributes(module, given)
        flatten(module(*given[0], **given[1]))
    except QCompileError:  # it takes or gives an object, such as a cache
        return False
    return before.hold()
