"""Find the submodules that can stand as graphs inside code that cannot."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.example import Call
from qcompile.hosted.survey import Survey, is_matrix
from qcompile.hosted.units import Unit
from qcompile.ir.capture import Captured, CaptureError, capture_module
from qcompile.ir.program import Constant
from qcompile.ir.signature import flatten
from qcompile.ir.state import use_constants
from qcompile.passes.pipeline import Example, run_canonicalize
from qcompile.report import Report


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


def attributes(module: nn.Module) -> list[Any]:
    """All that its code may branch on, besides its arguments."""
    return [value for inner in module.modules() for value in vars(inner).values()]


@torch.no_grad()
def _is_pure(module: nn.Module, call: Call | None) -> bool:
    """A graph does nothing but give its result, so the module may leave no trace in its arguments or in itself."""
    if call is None or module._forward_hooks or module._forward_pre_hooks:  # which would then run twice
        return False
    try:
        structure, tensors = flatten((call.args, call.kwargs))
        if not tensors or any(type(x) is not Tensor for x in tensors):
            return False
        given = structure.fill(iter(copies := [x.clone() for x in tensors]))

        def state() -> list[Any]:
            values = [*attributes(module), *module.buffers(), *copies]
            marks = (x._version if type(x) is Tensor else len(x) if isinstance(x, list | dict) else 0 for x in values)
            return [values, list(map(id, values)), list(marks), flatten(given)[0]]

        before = state()
        flatten(module(*given[0], **given[1]))
    except QCompileError:  # it takes or gives an object, such as a cache
        return False
    return state()[1:] == before[1:]
