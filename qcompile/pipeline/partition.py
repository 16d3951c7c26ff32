"""Get a request's programs from the frontend: one graph where that will do, and otherwise several units."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from qcompile.errors import QCompileError, warn
from qcompile.frontend.calls import is_language_model
from qcompile.frontend.capture import Captured, CaptureError
from qcompile.frontend.example import capture_and_prove
from qcompile.frontend.media import takes_media
from qcompile.frontend.own_code.copies import meta_copy
from qcompile.frontend.own_code.splitting import split_into_units, units_outside_graph
from qcompile.frontend.own_code.units import Unit
from qcompile.frontend.state import use_constants
from qcompile.ir.program import Program
from qcompile.ir.split_model import ROOT
from qcompile.passes.order import Example, make_canonical
from qcompile.passes.recipe import Learn
from qcompile.pipeline.request import Request
from qcompile.report import Report
from qcompile.runtime.step import why_no_step
from qcompile.system.libraries import is_diffusers_model
from qcompile.system.progress import progress

_HALVES = "pipelines call its encode and its decode apart"
_NEEDS = "a call that needs"
_TOWER = (
    "the graph, for a prompt with pictures or sound",
    "they vary in size, so the model's own code runs it, on the same weights. generate then goes on with the graph",
)


@dataclass(frozen=True)
class Partition:
    """The units to quantize. The graph of the whole model, if there is one, is the first."""

    units: list[Unit]
    captured: Program | None = None  # that graph as it was captured, if the model's own code is not kept beside it
    report: Report = field(default_factory=Report)
    beside_code: Program | None = None  # that graph as it was captured, if the own code is kept
    unproved: float = 0.0  # see `Captured`


def partition(request: Request) -> Partition:
    if _is_autoencoder(request):
        return _split(request, why=_HALVES)
    with progress("Capturing the graph"):
        try:
            captured = capture_and_prove(request.model, request.call, is_dry=request.is_dry)
        except CaptureError as error:
            failure = error
        else:
            return replace(_with_graph(request, captured), unproved=captured.unproved)
    return _split(request, failure)


def _with_graph(request: Request, captured: Captured) -> Partition:
    """Keep the model's own code too, if the model does more than its graph."""
    root = _root(request, captured)
    gaps = [] if _wants_one_graph(request) else _gaps(request, captured, root.program)
    if gaps and _can_keep_code(request.model):
        return _beside_own_code(request, captured, gaps)
    for gap in () if request.layers_only else captured.gaps:
        root.program.report.skip(gap, "the graph has no answer for it, and the model's own code is not kept")
    return Partition([root], captured.program)


def _root(request: Request, captured: Captured) -> Unit:
    """Make the whole graph's unit. A language model gets its example later, so that a dry run reads no matrix."""
    make_canonical(program := captured.program.copy())
    return Unit(program, Example(captured.inputs, captured.outputs) if request.call else None, ROOT)


def _beside_own_code(request: Request, captured: Captured, gaps: list[str]) -> Partition:
    """Keep the whole graph, and the model's own code for the calls that the graph does not serve."""
    report = Report()
    has_tower = request.call is None and takes_media(request.model)
    for gap in (gap for gap in gaps if not (has_tower and gap.startswith(_NEEDS))):
        report.skip(f"the graph, for {gap}", "the model's own code serves that, on the same weights")
    if has_tower:
        report.skip(*_TOWER)
    use_constants(captured.program, request.constants)
    used, samples = set(captured.program.constants()), request.with_more_than_text
    quantizes = bool(request.options.scheme or request.options.overrides)
    others = units_outside_graph(request.model, samples, request.constants, used, report) if quantizes else []
    return Partition([_root(request, captured), *others], report=report, beside_code=captured.program)


def _split(request: Request, error: CaptureError | None = None, why: str = "") -> Partition:
    """Split a model that is not one graph. `error` is why capture failed, or else `why` it was not tried."""
    report, why = Report(), str(error).rstrip(".") if error else why
    if request.layers_only:
        report.skip("calibrating the model as a whole", why)
    else:
        _refuse_torchscript(request.model, error)
        asked = {"target": request.target, "learn": request.options.learn, "extra_passes": request.extra_passes}
        for name in (name for name, value in asked.items() if value):
            raise QCompileError(f"{name} needs the whole model as one graph, but {why}. Leave {name} out.")
        report.skip("one graph for the whole model", f"{why}, so it runs its own code on the quantized layers")
    samples, failed = request.samples if request.call else request.with_more_than_text, error.modules if error else ()
    notes = Report() if request.layers_only else report  # the backend makes its own graphs, and reports on those
    with progress("Capturing the graph"):
        units = split_into_units(request.model, request.call, samples, request.constants, failed, notes)
    if error and not request.layers_only:
        warn(f"The model runs its own code, which is slower than one graph: {error} The report has the rest.")
    return Partition(units, report=report)


def _is_autoencoder(request: Request) -> bool:
    """Whether diffusers uses it through two methods, so that a graph of `forward` would never run."""
    has_halves = is_diffusers_model(model := request.model) and hasattr(model, "encode") and hasattr(model, "decode")
    return has_halves and not (_wants_one_graph(request) or request.options.learn)


def _can_keep_code(model: nn.Module) -> bool:
    with suppress(QCompileError):  # then the calls in the gaps are refused, as the report says
        _refuse_torchscript(model, None)
        meta_copy(model)
        return True
    return False


def _wants_one_graph(request: Request) -> bool:
    learns_rotations = Learn.ROTATIONS in request.options.learn
    is_text_target = request.target and not takes_media(request.model)
    return bool(is_text_target or request.extra_passes or learns_rotations or request.layers_only)


def _gaps(request: Request, captured: Captured, canonical: Program) -> list[str]:
    """The calls that the graph cannot serve: those that the proof found, those that need other weights, `generate`."""
    model, constants, gaps = request.model, request.constants, list(captured.gaps)
    if request.call is None or request.call.is_made_up:
        used = {constants.get(name) for name in captured.program.constants().values()}
        matrices = (name for name, x in model.named_parameters() if sum(size > 1 for size in x.shape) > 1)
        gaps += [f"{_NEEDS} {name} and the like" for name in matrices if constants.get(name) not in used][:1]
    if request.call and getattr(model, "can_generate", bool)() and (gaps or not is_language_model(model)):
        gaps.append("beam search" if canonical.signature.encoder_decoder else "generate")
    elif canonical.signature.language_model and "generate" not in gaps and (why := why_no_step(canonical)):
        gaps.append(f"generate, since {why}")
    if is_diffusers_model(model) and not request.layers_only:
        gaps.append("the other methods and attributes that a pipeline uses")
    return gaps


def _refuse_torchscript(model: nn.Module, error: CaptureError | None) -> None:
    for name in (name for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)):
        raise QCompileError(
            f"This model must run its own code, but {name} is TorchScript, whose weights cannot be replaced. Pass it "
            "as it was before torch.jit.script or trace."
        ) from error
