"""One report for a model, from those of its graphs."""

from dataclasses import dataclass, replace

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.backend.watch import Watch
from qcompile.errors import QCompileError
from qcompile.ir.program import Program
from qcompile.passes.totals import count_totals
from qcompile.report import Report
from qcompile.runtime.kernel_call import KernelCall
from qcompile.system.torch_private import WRAPPED_MODULE


@dataclass(frozen=True, eq=False)
class Part:
    """What became of one graph."""

    report: Report
    program: Program | None  # None where the graph runs as it came
    calls: dict[str, KernelCall]


_LATEST = WeakIdKeyDictionary()  # for each parameter, the part that was last made with it


def remember(weights: list[nn.Parameter], part: Part) -> None:
    for weight in weights:
        _LATEST[weight] = part


def report(model: nn.Module) -> Report:
    """What the backend has done to `model`, or to the module that it wraps, in the calls so far."""
    parts: list[Part] = list(dict.fromkeys(_LATEST[weight] for weight in model.parameters() if weight in _LATEST))
    if not parts:
        raise QCompileError("The backend has not seen this model's weights. Call the compiled model once first.")
    whole = Report()
    for part in parts:
        whole.add(part.report)
        whole.name_kernels({layer: call.kernel.name for layer, call in part.calls.items()})
    named = getattr(model, WRAPPED_MODULE, model).named_parameters()
    if exposed := [name for name, x in named if x in _LATEST and Watch.of(x).is_exposed()]:
        whole.skip(
            f"the quick check for changes to {len(exposed)} parameters, such as {exposed[0]}",
            "every call reads them whole, since an alias of each is alive, as in a state_dict, or they were made in "
            "inference mode",
        )
    if programs := [part.program for part in parts if part.program]:
        count_totals(replace(programs[0], report=whole), *programs[1:])
    return whole
