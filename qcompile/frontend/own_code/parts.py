"""Find the submodules that can stand as graphs inside code that cannot."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import Attributes, settings_of
from qcompile.frontend.capture import Captured, CaptureError, on_example
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.reach import outside_value
from qcompile.frontend.own_code.survey import Survey, is_matrix
from qcompile.frontend.own_code.units import Unit
from qcompile.frontend.proof import proved_module
from qcompile.frontend.state import evaluating, use_constants
from qcompile.ir.program import Constant
from qcompile.ir.signature import flatten
from qcompile.passes.order import Example, run_canonicalize
from qcompile.report import Report
from qcompile.system.torch_private import forward_hooks


def find_parts(
    model: nn.Module, found: Survey, constants: Mapping[str, Constant], failed: Sequence[nn.Module], report: Report
) -> Iterator[Unit]:
    """Yield the outermost modules with several matrices that are pure functions, and that can be captured."""
    hopeless = set(map(_outline, failed))  # each try takes seconds, and a model repeats its blocks

    def visit(name: str, module: nn.Module) -> Iterator[Unit]:
        inside = {x for key, x in constants.items() if key.startswith(f"{name}.") and is_matrix(x)}
        if name and len(inside) < 2:
            return
        is_shared = any(x in inside and not key.startswith(f"{name}.") for key, x in constants.items())
        is_changed = any(x in found.changed and key.startswith(f"{name}.") for key, x in constants.items())
        is_candidate = name and not is_shared and not is_changed and _outline(module) not in hopeless
        if is_candidate and (outside := outside_value(module)):
            report.skip(f"one graph for {name}", f"its code can read {outside}, which may change between calls")
        elif is_candidate and _is_pure(module, found.calls.get(name)):
            try:
                call = found.calls[name]
                yield _part(proved_module(module, call.args, call.kwargs, finds_gaps=False), constants, name)
                return
            except QCompileError as error:
                hopeless.update(map(_outline, [module, *(error.modules if isinstance(error, CaptureError) else ())]))
                report.skip(f"one graph for {name} and the modules like it", str(error).rstrip("."))
        for child, inner in module.named_children():
            yield from visit(f"{name}.{child}" if name else child, inner)

    return visit("", model)


def _part(captured: Captured, constants: Mapping[str, Constant], name: str) -> Unit:
    use_constants(program := captured.program, constants, f"{name}.")
    program.report.skipped.clear()  # a call of other sizes goes to the module's own code
    return Unit(program, run_canonicalize(program, Example(captured.inputs, captured.outputs)), name)


def _outline(module: nn.Module) -> Hashable:
    return tuple(map(type, module.modules()))


def settings_digest(module: nn.Module) -> str:
    """A hash of a module's settings. A part's graph is right only for the settings that it was captured with."""
    return hashlib.sha256(settings_of(module).encode()).hexdigest()[:16]


@torch.no_grad()
def _is_pure(module: nn.Module, call: Call | None) -> bool:
    """Whether the module only returns a result, as a graph does, and changes neither its arguments nor itself."""
    if call is None or any(map(forward_hooks, module.modules())):
        return False
    try:
        structure, tensors = flatten((call.args, call.kwargs))
        if not tensors or any(type(x) is not Tensor for x in tensors):
            return False
        given = structure.fill(x.clone() for x in tensors)
        with evaluating(module), on_example({}):
            before = Attributes(module, given)
            flatten(module(*given[0], **given[1]))
            return before.hold()
    except QCompileError:  # it takes or gives an object, such as a cache, or needs an attribute that its parent sets
        return False
