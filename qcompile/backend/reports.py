"""One report for a model, from those of its graphs."""

import copy
from dataclasses import dataclass, replace

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.errors import QCompileError
from qcompile.ir.program import Program
from qcompile.passes.totals import count_totals
from qcompile.report import Report
from qcompile.runtime.kernel_call import KernelCall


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
        own = copy.deepcopy(part.report)
        whole.layers += [
            replace(x, kernel=part.calls[x.name].kernel.name) if x.name in part.calls else x for x in own.layers
        ]
        whole.choices += [choice for choice in own.choices if choice not in whole.choices]
        whole.learned += [choice for choice in own.learned if choice not in whole.learned]
        whole.skipped += [skip for skip in own.skipped if skip not in whole.skipped]
        whole.calibration_tokens = max(whole.calibration_tokens, own.calibration_tokens)
        whole.scaled_spaces += own.scaled_spaces
        for total, counts in ((whole.rotations, own.rotations), (whole.permutations, own.permutations)):
            total.update({name: total[name] + count for name, count in counts.items()})
    if programs := [part.program for part in parts if part.program]:
        count_totals(replace(programs[0], report=whole), *programs[1:])
    return whole
