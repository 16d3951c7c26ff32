"""From a request to an split_model, for a model that keeps its own code."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from qcompile.calibration.batch import Batch
from qcompile.calibration.data import read_samples
from qcompile.calibration.journal import Journal
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError, QCompileWarning
from qcompile.formats.assets import Assets
from qcompile.frontend.capture import Captured, CaptureError, is_language_model, language_example, limits_of
from qcompile.frontend.own_code.copies import hollow, origin_of, placement_for
from qcompile.frontend.own_code.parts import part, settings_digest
from qcompile.frontend.own_code.pieces import names_of, spare_units, units_beside, units_within
from qcompile.frontend.own_code.units import Unit, checked, weight_uses_of
from qcompile.frontend.state import constants_of, float_type, use_constants
from qcompile.ir.language import LanguageModel
from qcompile.ir.nodes import layer_name, layers_of
from qcompile.ir.program import Constant, Program
from qcompile.ir.split_model import ROOT, Origin, SplitModel
from qcompile.ir.weights import check_weight, matrices_of
from qcompile.passes.layer_grids import ROUTER
from qcompile.passes.recipe import Learn, Method, Recipe, Rotation
from qcompile.passes.totals import count_totals, report_floats, report_nothing
from qcompile.pipeline import auto
from qcompile.pipeline.driver import Work, planned, quantize
from qcompile.pipeline.own_code.calibration import WeightUses, calibrate
from qcompile.pipeline.own_code.calls import calls_of, with_more_than_text, words_of
from qcompile.pipeline.request import Request
from qcompile.pipeline.self_calibration import draft_recipe, with_answers, written_rows
from qcompile.report import Choice, Report
from qcompile.runtime.own_code.engine import HostedModel
from qcompile.scheme import FLOAT_BITS
from qcompile.system.progress import progress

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
    """The proof's, and those that it does not try: weights that qcompile's own example missed, and `generate`."""
    model, gaps = request.model, list(captured.gaps)
    if request.call is None or request.call.is_made_up:
        constants = constants_of(model)
        used = {constants.get(name) for name in captured.program.constants().values()}
        matrices = (name for name, x in model.named_parameters() if sum(size > 1 for size in x.shape) > 1)
        gaps += [f"a call that needs {name} and the like" for name in matrices if constants.get(name) not in used][:1]
    if request.call and getattr(model, "can_generate", bool)() and (gaps or not is_language_model(model)):
        gaps.append("generate")
    return gaps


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
            units = units_within(request, constants, error.modules if error else (), report)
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
            units = [part(captured, constants, ROOT), *units_beside(request, constants, used, report)]
        return cls._of_units(request, constants, units, report)

    @classmethod
    def _of_units(cls, request: Request, constants: Mapping[str, Constant], units: list[Unit], report: Report) -> Self:
        model, dtype = request.model, float_type(request.model)
        units += spare_units(units, constants, dtype)
        layers = [layer_name(node) for unit in units for node in layers_of(unit.program)]
        recipe = _self_contained(
            request.recipe_for(layers), report, any(x.program.signature.language_model for x in units)
        )
        routers = {skip.what for skip in report.skipped if skip.why == ROUTER}
        recipe = replace(recipe, exceptions=dict.fromkeys(routers) | dict(recipe.exceptions))
        report.skipped = [x for x in report.skipped if x.why != ROUTER or recipe.exceptions[x.what] is None]
        return cls(
            request, origin_of(model, request.assets.config, dtype), hollow(model), constants, units, recipe, report
        )

    @property
    def programs(self) -> list[Program]:
        return [unit.program for unit in self.units]

    def check(self) -> int:
        """Read the weights, and give their checksum."""
        matrices, checksum = {x for program in self.programs for x in matrices_of(program)}, 0
        with progress("Checking the weights"):
            for constant, (name, *_) in names_of(self.constants).items():
                if constant.numel:
                    checksum = check_weight(constant, name, checksum, is_matrix=constant in matrices)
        return checksum

    def plan(self) -> SplitModel:
        return self._planned(self._presumed(self.recipe))

    def quantize(self, journal: Journal) -> SplitModel:
        request, recipe = self.request, replace(self.recipe, journal=journal)
        samples = graph_samples = self._samples(recipe)
        if any(unit.module == ROOT for unit in self.units):
            samples = with_more_than_text(request)
            graph_samples = [
                words_of(sample, request.model) if sample in samples else sample for sample in graph_samples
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

    def _planned(self, recipe: Recipe) -> SplitModel:
        return self._assembled(lambda unit, _: planned(unit.program.copy(), recipe), recipe, [])

    def _samples(self, recipe: Recipe) -> list[Sample]:
        request = self.request

        def writer() -> HostedModel:
            assets = request.assets if request.samples else Assets(_config(request.assets))
            return HostedModel(self._planned(draft_recipe(recipe)), assets, request.machine, self.template)

        if request.writes_text:
            return read_samples(written_rows(writer, _limits(request), recipe), None)
        if request.call and "decoder_input_ids" in request.call.kwargs and hasattr(request.model, "generate"):
            return with_answers(writer, request.model, request.samples, recipe)
        return request.samples

    def _assembled(
        self, work: Callable[[Unit, list[Batch]], Program], recipe: Recipe, samples: Sequence[Sample]
    ) -> SplitModel:
        names, dtype, report = names_of(self.constants), float_type(self.request.model), copy.deepcopy(self.report)
        done: dict[Unit, Program] = {}
        weight_uses: WeightUses = {}
        with progress("Quantizing the parts", len(self.units)) as advance:

            def settle(unit: Unit, batches: list[Batch]) -> None:
                done[unit] = work(unit, batches)
                for key, use in weight_uses_of(unit, done[unit], names).items():
                    weight_uses.setdefault(key, use)
                advance()

            if samples:
                placement = placement_for(self.origin, dtype, self.request.machine.device)
                calls = calls_of(self.request, samples, report)
                for unit in (unit for unit in self.units if unit.module == ROOT):
                    settle(unit, [])
                units = [unit for unit in self.units if unit not in done]
                calibrate(self.template, self.constants, units, calls, placement, settle, weight_uses)
            for unit in self.units:
                if unit not in done:
                    settle(unit, [])
        _merge(report, [(unit, done[unit].report) for unit in self.units if not unit.is_spare], recipe)
        if self.recipe.undecided and ROOT not in (unit.module for unit in self.units) and self.recipe.schemes:
            report.choices.append(Choice("the starting recipe", True, "not measured, since there is no one graph"))
        parts = {unit.module: done[unit] for unit in self.units if unit.module is not None}
        packed = {weight for weight, _ in weight_uses}
        floats = {name: constant for name, constant in self.constants.items() if constant not in packed}
        settings = {name: settings_digest(self.template.get_submodule(name)) for name in parts if name != ROOT}
        limits = _limits(self.request)
        split_model = SplitModel(
            self.origin, parts, list(weight_uses.values()), floats, dtype, limits, report, settings
        )
        count_totals(split_model)
        return split_model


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


def _limits(request: Request) -> LanguageModel | None:
    return limits_of(request.model) if is_language_model(request.model) else None


def _config(assets: Assets) -> dict[str, bytes]:
    """Without the generation config, whose settings would narrow what the model writes."""
    return {name: content for name, content in assets.files.items() if name == "config.json"}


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
