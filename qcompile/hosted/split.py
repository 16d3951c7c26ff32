"""From a request to an assembly, for a model that keeps its own code."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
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
from qcompile.example import Call, capture_call, is_encoder_decoder
from qcompile.hosted.calibration import Stands, calibrate
from qcompile.hosted.copies import as_written, copy_around, hollow, origin_of, placement_for
from qcompile.hosted.model import HostedModel
from qcompile.hosted.parts import find_parts, part, settings_digest
from qcompile.hosted.survey import Survey, Use, is_matrix, survey
from qcompile.hosted.units import Unit, checked, lone, stands_of
from qcompile.ir.assembly import ROOT, Assembly, Origin
from qcompile.ir.capture import TOKEN_INPUTS, CaptureError, example_tokens, is_language_model, limits_of
from qcompile.ir.nodes import EMBEDDINGS, constant_of, is_layer, layer_name, shape_of, weight_of
from qcompile.ir.program import Constant, Program
from qcompile.ir.signature import Axis, Input, Kind, LanguageModel, Signature, Structure
from qcompile.ir.state import constants_of, float_type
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


def needs_own_code(request: Request) -> bool:
    """Whether only the model's own `generate` can serve it. A request for what needs one graph gets that instead."""
    model: Any = request.model
    if request.target or request.extra_passes or Learn.ROTATIONS in request.recipe.learn:
        return False
    if is_encoder_decoder(model):
        return hasattr(model, "can_generate") and model.can_generate()
    if request.call is not None and (not is_language_model(model) or request.recipe.learn):
        return False
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return not _RECURRENT.isdisjoint(kinds) or bool(getattr(model, "_is_stateful", False))  # as older versions say it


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
        model, report, units = request.model, Report(), list[Unit]()
        _refuse_torchscript(model, error)
        constants, dtype = constants_of(model), float_type(model)
        with progress("Capturing the graph"):
            if error is None and request.call is not None and is_encoder_decoder(model):
                try:
                    units = [part(capture_call(model, request.call), constants, ROOT)]
                except CaptureError as found:
                    error = found
            if not units:
                why = str(error).rstrip(".") if error else _STATEFUL
                _refuse_whole_model_steps(request, why)
                report.skip("one graph for the whole model", f"{why}, so it runs its own code on the quantized layers")
                units = _pieces(request, constants, error.modules if error else (), report)
        if error:
            message = f"The model runs its own code, which is slower than one graph: {error} The report has the rest."
            warnings.warn(message, QCompileWarning, stacklevel=4)
        units += _spares(units, constants, dtype)
        layers = [layer_name(node) for unit in units for node in unit.program.graph.nodes if is_layer(node)]
        recipe = _self_contained(request.recipe_for(layers), report)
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
        samples, is_whole = self._samples(recipe), any(unit.module == ROOT for unit in self.units)
        alike = self._presumed(recipe)

        def work(unit: Unit, batches: list[Batch]) -> Program:
            given = Work(unit.program.copy(), checked(unit).example, replace(alike, batches=batches), request.machine)
            if unit.module == ROOT:
                program = quantize(replace(given, recipe=recipe, samples=samples))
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
        return self._assembled(work, alike, [] if is_whole else samples)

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
                calibrate(self.template, self.constants, self.units, calls, placement, settle, stands)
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


def _self_contained(recipe: Recipe, report: Report) -> Recipe:
    """What reaches from one layer to another, or into the cache, cannot be done in code that no graph shows."""
    instead = "each layer turns, scales and permutes its own input as it runs"
    report.skip(
        "R1, and folding R2, scales and permutations", f"the model's own code must see its own values: {instead}"
    )
    rotations = recipe.rotations - {Rotation.R1, Rotation.R3}
    rotations |= {Rotation.ONLINE} if Rotation.R1 in recipe.rotations else set()
    if Rotation.R3 in recipe.rotations or recipe.kv_bits < FLOAT_BITS:
        report.skip("kv_bits and R3", "the model keeps its own cache")
    if recipe.scheme and recipe.kv_bits < FLOAT_BITS:
        warnings.warn("kv_bits has no effect on a model that keeps its own cache.", QCompileWarning, stacklevel=5)
        recipe = replace(recipe, scheme=replace(recipe.scheme, kv_bits=FLOAT_BITS))
    return replace(recipe, rotations=rotations, self_contained=True)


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
    if limits := _limits(request):
        inputs = tuple(Input(name, (Axis("batch"), Axis("length")), torch.int64) for name in TOKEN_INPUTS)
        signature = Signature(TOKEN_INPUTS, Structure(Kind.DICT), inputs, Structure(Kind.TENSOR), limits)
        rows = (batch.inputs[:2] for batch in make_batches(samples, signature, report))
        calls = [Call((), {"input_ids": ids, "attention_mask": mask, "use_cache": False}) for ids, mask in rows]
    else:
        calls = [Call(*sample.call_of(request.model)) for sample in samples]
        report.calibration_tokens = sum(sample.count() for sample in samples)
        for sample in (sample for sample in samples if sample.left_out):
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
