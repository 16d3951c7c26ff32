"""From a request to an assembly, for a model that keeps its own code."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from qcompile.calibration.batch import Batch
from qcompile.calibration.data import make_batches, read_samples
from qcompile.calibration.journal import Journal
from qcompile.calibration.samples import Sample
from qcompile.companions import Companions
from qcompile.driver import Work, planned, quantize
from qcompile.errors import QCompileError, QCompileWarning
from qcompile.example import Call, is_encoder_decoder
from qcompile.hosted.calibration import Stands, calibrate
from qcompile.hosted.copies import as_written, copy_around, hollow, origin_of, placement_for
from qcompile.hosted.model import HostedModel
from qcompile.hosted.parts import find_parts, part, settings_digest
from qcompile.hosted.survey import Survey, Use, is_matrix, survey
from qcompile.hosted.units import Unit, checked, lone, stands_of
from qcompile.ir.assembly import ROOT, Assembly, Origin
from qcompile.ir.capture import Captured, CaptureError, example_tokens, is_language_model, language_example, limits_of
from qcompile.ir.language import TOKEN_INPUTS, LanguageModel
from qcompile.ir.nodes import EMBEDDINGS, constant_of, is_layer, layer_name, shape_of, weight_of
from qcompile.ir.program import Constant, Program
from qcompile.ir.signature import Axis, Input, Kind, Signature, Structure
from qcompile.ir.state import constants_of, float_type, use_constants
from qcompile.ir.weights import check_weight, matrices_of
from qcompile.passes import auto
from qcompile.passes.layer_grids import ROUTER
from qcompile.passes.recipe import Learn, Method, Recipe, Rotation
from qcompile.passes.totals import NOTABLE, count_totals, report_floats, report_nothing
from qcompile.progress import progress
from qcompile.report import Choice, Report
from qcompile.request import Request
from qcompile.scheme import FLOAT_BITS
from qcompile.self_calibration import draft_recipe, with_answers, written_rows

_MOST_BATCHES = 512  # each has a thread
_RECURRENT = frozenset({"linear_attention", "mamba", "hybrid", "hybrid_sliding"})  # transformers' kinds of cache layer
_STATEFUL = "its generation has a state of its own, besides keys and values"


def is_stateful(request: Request) -> bool:
    """Whether it is a language model that only its own `generate` can serve, and so is not worth tracing."""
    model: Any = request.model
    if _needs_one_graph(request) or not is_language_model(model) or (request.call and request.recipe.learn):
        return False
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return not _RECURRENT.isdisjoint(kinds) or bool(getattr(model, "_is_stateful", False))  # as older versions say it


def needs_own_code(request: Request, captured: Captured) -> bool:
    """Whether the model does more than its graph. A request for what needs the graph alone gets that instead."""
    if _needs_one_graph(request) or not _gaps(request, captured):
        return False
    with suppress(QCompileError):  # then the calls in the gaps are refused, as the report says
        _refuse_torchscript(request.model, None)
        hollow(request.model)
        return True
    return False


def _needs_one_graph(request: Request) -> bool:
    return bool(request.target or request.extra_passes or Learn.ROTATIONS in request.recipe.learn)


def _gaps(request: Request, captured: Captured) -> list[str]:
    model: Any = request.model
    if not getattr(model, "can_generate", bool)():
        return list(captured.gaps)
    if request.call is not None:
        return [*captured.gaps, *["generate"] * (is_encoder_decoder(model) or bool(captured.gaps))]
    constants = constants_of(model)
    used = {constants.get(name) for name in captured.program.constants().values()}
    unused = [name for name, x in model.named_parameters() if x.ndim > 1 and constants.get(name) not in used]
    return [*captured.gaps, *(f"a call that needs {name} and the like" for name in unused[:1])]


@dataclass(eq=False)
class Split:
    request: Request
    origin: Origin
    template: nn.Module
    constants: Mapping[str, Constant]
    units: list[Unit]
    recipe: Recipe
    report: Report

    @classmethod
    def of(cls, request: Request, error: CaptureError | None = None) -> Self:
        """`error` is why the whole model could not be captured, if that has been tried."""
        _refuse_torchscript(request.model, error)
        constants, report = constants_of(request.model), Report()
        why = str(error).rstrip(".") if error else _STATEFUL
        _refuse_whole_model_steps(request, why)
        report.skip("one graph for the whole model", f"{why}, so it runs its own code on the quantized layers")
        with progress("Capturing the graph"):
            units = _pieces(request, constants, error.modules if error else (), report)
        if error:
            message = f"The model runs its own code, which is slower than one graph: {error} The report has the rest."
            warnings.warn(message, QCompileWarning, stacklevel=4)
        return cls._of_units(request, constants, units, report)

    @classmethod
    def around(cls, request: Request, captured: Captured) -> Self:
        """The model is one graph, and its own code serves the calls that the graph does not."""
        constants, report = constants_of(request.model), Report()
        for gap in _gaps(request, captured):
            report.skip(f"the graph, for {gap}", "the model's own code serves that, on the same weights")
        if request.call is None:
            captured = Captured(captured.program, *language_example(request.model))
        use_constants(captured.program, constants)
        used = set(captured.program.constants())
        with progress("Capturing the graph"):
            units = [part(captured, constants, ROOT), *_beside(request, constants, used, report)]
        return cls._of_units(request, constants, units, report)

    @classmethod
    def _of_units(cls, request: Request, constants: Mapping[str, Constant], units: list[Unit], report: Report) -> Self:
        model, dtype = request.model, float_type(request.model)
        units += _spares(units, constants, dtype)
        layers = [layer_name(node) for unit in units for node in unit.program.graph.nodes if is_layer(node)]
        recipe = _self_contained(
            request.recipe_for(layers), report, any(x.program.signature.language_model for x in units)
        )
        routers = {skip.what for skip in report.skipped if skip.why == ROUTER}
        recipe = replace(recipe, exceptions=dict.fromkeys(routers) | dict(recipe.exceptions))
        report.skipped = [x for x in report.skipped if x.why != ROUTER or recipe.exceptions[x.what] is None]
        return cls(
            request, origin_of(model, request.companions, dtype), hollow(model), constants, units, recipe, report
        )

    @property
    def programs(self) -> list[Program]:
        return [unit.program for unit in self.units]

    def check(self) -> int:
        """Read the weights, and give their checksum."""
        matrices, checksum = {x for program in self.programs for x in matrices_of(program)}, 0
        with progress("Checking the weights"):
            for constant, (name, *_) in _names(self.constants).items():
                if constant.numel:
                    checksum = check_weight(constant, name, checksum, is_matrix=constant in matrices)
        return checksum

    def plan(self) -> Assembly:
        return self._planned(self._presumed(self.recipe))

    def quantize(self, journal: Journal) -> Assembly:
        request, recipe = self.request, replace(self.recipe, journal=journal)
        samples = graph_samples = self._samples(recipe)
        if any(unit.module == ROOT for unit in self.units):
            samples = _with_more_than_text(request)
            graph_samples = [
                _words_of(sample, request.model) if sample in samples else sample for sample in graph_samples
            ]
        alike = self._presumed(recipe)

        def work(unit: Unit, batches: list[Batch]) -> Program:
            given = Work(unit.program.copy(), checked(unit).example, replace(alike, batches=batches), request.machine)
            if unit.module == ROOT:
                program = quantize(replace(given, recipe=recipe, samples=graph_samples))
                if recipe.scheme:
                    report_floats(program)
                return program
            if batches or not request.is_calibrated:
                return quantize(given)
            program = quantize(replace(given, recipe=replace(alike, method=Method.RTN, clip=True, learn=frozenset())))
            for layer in program.report.layers if unit.is_calibrated else ():
                program.report.skip(f"calibrating {layer.name}", "no sample reached it, so it is rounded to nearest")
            return program

        if recipe.scheme and not self.units:
            report_nothing(self.report)
        return self._assembled(work, alike, samples)

    def _presumed(self, recipe: Recipe) -> Recipe:
        """With no one graph there is no output to judge a trial by, so every unit gets the starting recipe."""
        if not self.units:
            return recipe
        return replace(auto.presume(self.units[0].program, recipe, self.request.is_calibrated), undecided=frozenset())

    def _planned(self, recipe: Recipe) -> Assembly:
        return self._assembled(lambda unit, _: planned(unit.program.copy(), recipe), recipe, [])

    def _samples(self, recipe: Recipe) -> list[Sample]:
        request = self.request

        def writer() -> HostedModel:
            companions = request.companions if request.samples else Companions(_config(request.companions))
            return HostedModel(self._planned(draft_recipe(recipe)), companions, request.machine, self.template)

        if request.writes_text:
            return read_samples(written_rows(writer, _limits(request), recipe), None)
        if request.call and "decoder_input_ids" in request.call.kwargs and hasattr(request.model, "generate"):
            return with_answers(writer, request.model, request.samples, recipe)
        return request.samples

    def _assembled(
        self, work: Callable[[Unit, list[Batch]], Program], recipe: Recipe, samples: Sequence[Sample]
    ) -> Assembly:
        names, dtype, report = _names(self.constants), float_type(self.request.model), copy.deepcopy(self.report)
        done: dict[Unit, Program] = {}
        stands: Stands = {}
        with progress("Quantizing the parts", len(self.units)) as advance:

            def settle(unit: Unit, batches: list[Batch]) -> None:
                done[unit] = work(unit, batches)
                for key, stand in stands_of(unit, done[unit], names).items():
                    stands.setdefault(key, stand)
                advance()

            if samples:
                placement = placement_for(self.origin, dtype, self.request.machine)
                calls = _calls(self.request, samples, report)
                for unit in (unit for unit in self.units if unit.module == ROOT):
                    settle(unit, [])
                units = [unit for unit in self.units if unit not in done]
                calibrate(self.template, self.constants, units, calls, placement, settle, stands)
            for unit in self.units:
                if unit not in done:
                    settle(unit, [])
        _merge(report, [(unit, done[unit].report) for unit in self.units if not unit.is_spare], recipe)
        if self.recipe.undecided and ROOT not in (unit.module for unit in self.units) and self.recipe.schemes:
            report.choices.append(Choice("the starting recipe", True, "not measured, since there is no one graph"))
        parts = {unit.module: done[unit] for unit in self.units if unit.module is not None}
        packed = {weight for weight, _ in stands}
        floats = {name: constant for name, constant in self.constants.items() if constant not in packed}
        settings = {name: settings_digest(self.template.get_submodule(name)) for name in parts if name != ROOT}
        limits = _limits(self.request)
        assembly = Assembly(self.origin, parts, list(stands.values()), floats, dtype, limits, report, settings)
        count_totals(assembly)
        return assembly


def _refuse_torchscript(model: nn.Module, error: CaptureError | None) -> None:
    for name in (name for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)):
        raise QCompileError(
            f"This model must run its own code, but {name} is TorchScript, whose weights cannot be replaced. Pass it "
            "as it was before torch.jit.script or trace."
        ) from error


def _refuse_whole_model_steps(request: Request, why: str) -> None:
    asked = {"target": request.target, "learn": request.recipe.learn, "extra_passes": request.extra_passes}
    for name in (name for name, value in asked.items() if value):
        raise QCompileError(f"{name} needs the whole model as one graph, but {why}. Leave {name} out.")


def _self_contained(recipe: Recipe, report: Report, has_step: bool) -> Recipe:
    """What reaches from one layer to another, or into the cache, cannot be done in code that no graph shows."""
    instead = "each layer turns, scales and permutes its own input as it runs"
    report.skip(
        "R1, and folding R2, scales and permutations", f"the model's own code must see its own values: {instead}"
    )
    rotations = recipe.rotations - {Rotation.R1} | ({Rotation.ONLINE} if Rotation.R1 in recipe.rotations else set())
    if has_step:  # so the cache is qcompile's
        return replace(recipe, rotations=rotations, self_contained=True)
    if Rotation.R3 in recipe.rotations or recipe.kv_bits < FLOAT_BITS:
        report.skip("kv_bits and R3", "the model keeps its own cache")
    if recipe.scheme and recipe.kv_bits < FLOAT_BITS:
        warnings.warn("kv_bits has no effect on a model that keeps its own cache.", QCompileWarning, stacklevel=5)
        recipe = replace(recipe, scheme=replace(recipe.scheme, kv_bits=FLOAT_BITS))
    return replace(recipe, rotations=rotations - {Rotation.R3}, self_contained=True)


def _names(constants: Mapping[str, Constant]) -> dict[Constant, tuple[str, ...]]:
    found: dict[Constant, tuple[str, ...]] = {}
    for name, constant in constants.items():
        found[constant] = (*found.get(constant, ()), name)
    return found


def _limits(request: Request) -> LanguageModel | None:
    return limits_of(request.model) if is_language_model(request.model) else None


def _config(companions: Companions) -> dict[str, bytes]:
    """Without the generation config, whose settings would narrow what the model writes."""
    return {name: content for name, content in companions.files.items() if name == "config.json"}


def _pieces(
    request: Request, constants: Mapping[str, Constant], failed: Sequence[nn.Module], report: Report
) -> list[Unit]:
    """The parts, and a unit for each other weight that is multiplied or looked up."""
    model, names, dtype = request.model, _names(constants), float_type(request.model)
    call = request.call or Call((), dict(zip(TOKEN_INPUTS[:2], example_tokens(model), strict=False), use_cache=True))
    for sample in _with_more_than_text(request)[:1]:
        call = Call(*sample.call_of(model))
    parameters = {constants[name] for name, _ in model.named_parameters() if name in constants}
    device = next(model.parameters(), torch.empty(0)).device
    found = survey(model, constants, set(filter(is_matrix, parameters)), call, device)
    unchanged = parameters - found.written.keys()
    with as_written():
        plain = copy_around(model, lambda name, x: x if constants[name] in unchanged else x.detach().clone())
    units = list(find_parts(plain, found, constants, failed, report))
    inside = tuple(f"{unit.module}." for unit in units)
    for weight, (name, *_) in names.items():
        if name.startswith(inside) or weight not in parameters or not is_matrix(weight):
            continue
        if weight in found.written:
            report.skip(name, f"it stays in float, since {found.written[weight]} writes to it")
        elif weight in found.products or weight in found.lookups:
            units.append(lone(weight, names[weight], found.products.get(weight), found.lookups.get(weight), dtype))
            if weight in found.routers:
                report.skip(layer_name(units[-1].program.outputs[0]), ROUTER)
        elif weight.numel >= NOTABLE:
            use = (
                f"{found.others[weight]} is no linear or lookup"
                if weight in found.others
                else "the example does not use it"
            )
            report.skip(name, f"it stays in float, since {use}")
    _mark_head(units, found)
    return units


def _beside(request: Request, constants: Mapping[str, Constant], used: set[Constant], report: Report) -> list[Unit]:
    """Of the weights that the graph does not use, such as a vision tower's, those that calibration samples reach."""
    model, names, dtype = request.model, _names(constants), float_type(request.model)
    others = {constants[name] for name, _ in model.named_parameters() if name in constants} - used
    found = Survey()
    for sample in _with_more_than_text(request)[:1]:
        device = next(model.parameters()).device
        found = survey(model, constants, set(filter(is_matrix, others)), Call(*sample.call_of(model)), device)
        report.skip("the pictures and sound, in calibrating the language model", "its graph takes only their words")
    reached = [x for x in found.products if x not in found.others and x not in found.written]
    if left := [x for x in names if x in others and x not in reached and x.numel >= NOTABLE]:
        what = f"{names[left[0]][0]} and {len(left) - 1} more" if left[1:] else names[left[0]][0]
        report.skip(what, "they stay in float, since neither the graph nor a calibration sample multiplies by them")
    return [lone(x, names[x], found.products[x], None, dtype) for x in reached]


def _with_more_than_text(request: Request) -> list[Sample]:
    """The samples of a language model that only its own code can run."""
    return [x for x in request.samples if not x.is_text] if request.call is None else []


def _words_of(sample: Sample, model: Any) -> Sample:
    """The tokens that only hold the place of a picture or of sound are masked."""
    ids = sample.kwargs["input_ids"]
    places = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    is_word = ~torch.isin(ids, ids.new_tensor([place for place in places if isinstance(place, int)]))
    mask = is_word & (sample.kwargs.get("attention_mask", is_word) != 0)
    return Sample(sample.origin, kwargs={"input_ids": ids, "attention_mask": mask}, left_out=sample.left_out)


def _mark_head(units: Sequence[Unit], found: Survey) -> None:
    lengths = {shape_of(weight_of(node))[0] for unit in units for node in unit.program.find(*EMBEDDINGS)}
    for unit in units:
        if found.last and {found.last, found.last.transposed} & matrices_of(unit.program):
            unit.program.inputs[0].meta["table_lengths"] = lengths


def _spares(units: Sequence[Unit], constants: Mapping[str, Constant], dtype: torch.dtype) -> list[Unit]:
    """Where a part quantizes only pieces of a parameter, the model's own code gets the whole of it, quantized again."""
    names = _names(constants)
    layers = [node for unit in units for node in unit.program.graph.nodes if is_layer(node)]
    whole = {x for node in layers for x in (constant_of(weight_of(node)), constant_of(weight_of(node)).transposed)}
    cut = dict.fromkeys(constants.get(weight_of(node).meta["name"]) for node in layers)
    return [
        replace(lone(x, names[x], Use("", torch.ones(2, x.type.shape[1])), None, dtype), is_spare=True)
        for x in cut
        if x and x not in whole and len(x.type.shape) == 2
    ]


def _calls(request: Request, samples: Sequence[Sample], report: Report) -> list[Call]:
    limits, calls = _limits(request), list[Call]()
    texts, others = ([x for x in samples if bool(limits and x.is_text) == is_text] for is_text in (True, False))
    report.calibration_tokens = 0
    if texts:
        inputs = tuple(Input(name, (Axis("batch"), Axis("length")), torch.int64) for name in TOKEN_INPUTS)
        signature = Signature(TOKEN_INPUTS, Structure(Kind.DICT), inputs, Structure(Kind.TENSOR), limits)
        rows = (batch.inputs[:2] for batch in make_batches(texts, signature, report))
        calls = [Call((), {"input_ids": ids, "attention_mask": mask, "use_cache": False}) for ids, mask in rows]
    calls += [Call(*sample.call_of(request.model)) for sample in others]
    report.calibration_tokens += sum(sample.count() for sample in others)
    for sample in (sample for sample in others if sample.left_out):
        report.skip("part of the calibration data", sample.left_out)
    if (count := len(calls)) > _MOST_BATCHES:
        report.skip("part of the calibration data", f"{_MOST_BATCHES} evenly spaced batches of {count:,} were run")
        calls = [calls[index * count // _MOST_BATCHES] for index in range(_MOST_BATCHES)]
    return calls


def _merge(report: Report, pieces: Sequence[tuple[Unit, Report]], recipe: Recipe) -> None:
    """That a rotation has no place in one piece is no news. That it has none in any is."""
    kinds = {rotation.value for rotation in Rotation}
    routers = {skip.what for skip in report.skipped if skip.why == ROUTER}
    for unit, piece in pieces:
        idle = routers if unit.module == ROOT else routers | kinds
        report.add(replace(piece, skipped=[skip for skip in piece.skipped if skip.what not in idle]))
    if all(unit.module != ROOT for unit, _ in pieces):
        for name in sorted(rotation.value for rotation in recipe.rotations if not report.rotations[rotation.value]):
            report.skip(name, "no captured part has a place for it")
