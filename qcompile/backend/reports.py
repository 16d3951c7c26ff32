"""Merge the reports of a model's graphs into one."""

from dataclasses import dataclass, replace

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.backend.watch import Watch
from qcompile.errors import QCompileError
from qcompile.ir.program import Program
from qcompile.passes.totals import count_totals
from qcompile.report import OUTPUT_ERROR, Report
from qcompile.runtime.kernel_call import KernelCall
from qcompile.system.torch_private import WRAPPED_MODULE


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    """The result of compiling one of Dynamo's graphs."""

    report: Report
    program: Program | None  # None where the graph runs as it came
    calls: dict[str, KernelCall]
    slowed: dict[str, str]  # the fast paths that it has left since, and why


_LATEST = WeakIdKeyDictionary()  # for each parameter, the graph that was last compiled with it


def remember(weights: list[nn.Parameter], graph: CompiledGraph) -> None:
    for weight in weights:
        _LATEST[weight] = graph


def report(model: nn.Module) -> Report:
    """Report what the backend has done to `model`, or to the module that it wraps, in the calls so far."""
    graphs: list[CompiledGraph] = list(
        dict.fromkeys(_LATEST[weight] for weight in model.parameters() if weight in _LATEST)
    )
    if not graphs:
        raise QCompileError("The backend has not seen this model's weights. Call the compiled model once first.")
    whole = Report()
    for graph in graphs:
        whole.add(graph.report)
        whole.name_kernels({layer: call.kernel.name for layer, call in graph.calls.items()})
        for what, why in graph.slowed.items():
            whole.skip(what, why)
    named = getattr(model, WRAPPED_MODULE, model).named_parameters()
    if exposed := [name for name, x in named if x in _LATEST and Watch.of(x).is_exposed()]:
        whole.skip(
            f"the quick check for changes to {len(exposed)} parameters, such as {exposed[0]}",
            "every call reads them whole, since an alias of each is alive, as in a state_dict, or they were made in "
            "inference mode",
        )
    if whole.output_error is None:
        why = "without calibration, the backend sees only pieces of the model. qcompile.metrics.compare measures it"
        whole.skip(OUTPUT_ERROR, why)
    if programs := [graph.program for graph in graphs if graph.program]:
        count_totals(replace(programs[0], report=whole), *programs[1:])
    return whole
