"""`Job`: one run of the pipeline, from a request to a quantized model.

A job quantizes *units*. A model that is one graph is a single unit. One that keeps its own code has a unit for each
module that can be captured and for each weight outside those.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qcompile.calibration.batch import Batch
from qcompile.calibration.data import make_batches, read_samples
from qcompile.calibration.journal import Journal
from qcompile.calibration.samples import Sample
from qcompile.calibration.split import training_split
from qcompile.errors import QCompileError, first_line
from qcompile.formats.assets import Assets
from qcompile.formats.external.recover import Template
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.pretrained.carried import with_unused
from qcompile.frontend.attributes import settings_digest
from qcompile.frontend.calls import is_language_model, limits_of
from qcompile.frontend.capture import language_example
from qcompile.frontend.own_code.copies import meta_copy, origin_of, placement_for
from qcompile.frontend.own_code.splitting import fallback_units
from qcompile.frontend.own_code.units import Unit, example_of, weight_uses_of
from qcompile.frontend.state import float_type
from qcompile.ir.interpreter import Placement
from qcompile.ir.nodes import layer_name, layers_of
from qcompile.ir.program import Program
from qcompile.ir.split_model import ROOT, SplitModel, names_of
from qcompile.ir.weights import check_weight, check_weights, matrices_of
from qcompile.model import CompiledModel
from qcompile.passes.layer_grids import has_tied_table
from qcompile.passes.order import Example, check_canonical
from qcompile.passes.recipe import Context, Learn, Recipe, Rotation
from qcompile.passes.totals import count_totals, report_floats, report_nothing
from qcompile.pipeline import auto
from qcompile.pipeline.convolutions import names_in, unfold_units
from qcompile.pipeline.held_out import HeldOut, hold_out
from qcompile.pipeline.learned_rotations import learnable
from qcompile.pipeline.made_up import MADE_UP, MadeUp
from qcompile.pipeline.options import Options
from qcompile.pipeline.own_code.calibration import calibrate
from qcompile.pipeline.own_code.calls import calls_of, words_of
from qcompile.pipeline.own_code.options import self_contained
from qcompile.pipeline.partition import partition
from qcompile.pipeline.quantize import for_unreached, planned, quantize, without_data
from qcompile.pipeline.request import Request
from qcompile.pipeline.self_calibration import draft_for, with_answers, written_rows
from qcompile.pipeline.target import own_parameters
from qcompile.report import Choice, Report, some
from qcompile.system.progress import progress


class Job:
    """Captures the model when it is made. Then call `plan` for a dry run, or `check` and then `quantize`."""

    def __init__(self, request: Request) -> None:
        found = partition(request)
        self.units, self.report, self._captured = found.units, found.report, found.captured
        self.unproved, self._dtype = found.unproved, float_type(model := request.model)
        if found.captured:
            request = replace(request, assets=with_unused(request.assets, model, found.captured))
        else:
            self.units += fallback_units(self.units, request.constants, self._dtype)
            self._origin, self.template = origin_of(model, request.assets.config, self._dtype), meta_copy(model)
        self.request, self.held_out = request, HeldOut()
        self._class = None  # of a model that keeps its own code, if a format lets the passes change its parameters
        if request.target and found.beside_code:
            self._class = Template(Skeleton(request.assets.config(), self._dtype, captured=found.beside_code))
        self._fitted: list[Sample] | None = None
        has_cache = any(program.signature.language_model for program in self.programs)
        own, target = None if found.captured else request.constants, request.target.name if request.target else None
        options = self._options(has_cache)
        if request.target:
            self._leave_towers(options)
        self.units, options = unfold_units(self.units, options, self.report, own, target)
        context = Context(device=request.machine.device, foreign_tokens=functools.cache(request.assets.foreign_tokens))
        self._has_cache = has_cache
        self._begin(options, context)
        if Learn.ROTATIONS in options.learn:
            learnable(self.programs[0], options, options.recipe(context))

    def _begin(self, options: Options, context: Context) -> None:
        self.options, calibrated = options, self.request.is_calibrated
        self.start: Recipe = auto.starting_recipe(options, context, calibrated=calibrated, has_cache=self._has_cache)
        self._plain = self.start
        self._make_up(MadeUp.of(self.request, options, self.units, self.start))

    def with_options(self, options: Options) -> "Job":
        """A job for dry runs of the same units, with other options."""
        (other := copy.copy(self))._begin(options, self._plain.context)
        return other

    @property
    def programs(self) -> list[Program]:
        return [unit.program for unit in self.units]

    @property
    def placement(self) -> Placement:
        """Where the model's own code runs."""
        return placement_for(self._origin, self._dtype, self.request.machine.device)

    @property
    def plain(self) -> Recipe:
        """`start` as it would be with no made-up data."""
        bits = self.start if self.options.size else self._plain  # which a size keeps changing
        return replace(self._plain, exceptions=bits.exceptions, table_bits=bits.table_bits)

    def _make_up(self, made_up: MadeUp | None) -> None:
        """Choose how data is made up, if at all, and the recipe that goes with it."""
        self.made_up = made_up
        self.start = made_up.recipe(self.options, self.plain, has_cache=self._has_cache) if made_up else self.plain

    def save_memory(self) -> bool:
        """Take the lighter way to use made-up data, if this job has one left."""
        if not (self.made_up and self.made_up.solves):
            return False
        self._make_up(self.made_up.light())
        self._notes.skip(f"GPTQ on {MADE_UP}", "too little memory is free, so the data only scales and rotates")
        return True

    @property
    def _notes(self) -> Report:
        """The report that the result's will start from."""
        return self.programs[0].report if self._captured else self.report

    def _options(self, has_cache: bool) -> Options:
        request, options = self.request, self.request.options
        if not request.layers_only:  # the backend has matched the patterns itself
            options = options.for_layers(names_in(self.programs))
        if request.assets.tensors and is_language_model(request.model):  # see `formats.pretrained.carried`
            options = replace(options, barred=options.barred | {Rotation.R1.value})
        if options.size and any(map(has_tied_table, self.programs)):  # R1 would store it twice
            options = replace(options, barred=options.barred | {Rotation.R1.value})
        if request.fit:
            return request.fit.constrain(request.model, self.programs[0], request.assets, options)
        if self._captured:
            return options
        return options.without(Rotation.R1) if request.layers_only else self_contained(options, self.report, has_cache)

    def _leave_towers(self, options: Options) -> None:
        """Drop the units outside the graph, unless an override asks for them. Few readers take a quantized tower."""
        names = {unit: layer_name(unit.program.outputs[0]) for unit in self.units[1:]}
        if floats := {unit: name for unit, name in names.items() if not options.exceptions.get(name)}:
            self.units = [unit for unit in self.units if unit not in floats]
            self.report.skip(some("layer", list(floats.values())), "with a target, the towers stay in float")

    def check(self) -> int:
        """Refuse weights that are not finite, and compare the whole graph with the model. Return a checksum."""
        matrices = {y for program in self.programs for x in matrices_of(program) for y in (x, x.transposed)}
        named = {x: names[0] for x, names in names_of(self.request.constants).items()}
        if self.request.layers_only:  # the others stay in the caller's model
            named = {x: name for x, name in named.items() if x in matrices}
        sources, checksum = self._captured.constants() if self._captured else named, 0
        with progress("Checking the weights"):
            for constant, name in sources.items():
                if constant.numel:
                    checksum = check_weight(constant, name, checksum, is_matrix=constant in matrices)
            if self._captured:  # what canonicalize has derived
                check_weights(self.programs[0], known={*sources, *(x.transposed for x in sources.keys() & matrices)})
            for root in (unit for unit in self.units[:1] if unit.module == ROOT):
                example = root.example or Example(*language_example(self.request.model))
                self.units[0] = replace(root, example=check_canonical(root.program, example))
        if self.made_up:
            self._make_up(self.made_up.for_weights(self.programs, self._plain))
        return checksum

    def plan(self) -> Program | SplitModel:
        """The model with its final formats and sizes, with nothing calibrated or solved."""
        for root in (unit.program for unit in self.units if unit.module == ROOT and self.request.samples):
            batches = self.root_batches(root, [x for x in self.request.samples if not x.is_spare])
            if self.options.learn:
                training_split(batches, root.signature)
        return self.planned(self.start)

    def quantize(self, journal: Journal) -> Program | SplitModel:
        return self.assembled(*self.quantize_units(journal))

    def samples(self, journal: Journal) -> list[Sample]:
        """The samples to fit on. They are made once."""
        if self._fitted is None and self.made_up:
            context = replace(self.start.context, journal=journal)
            self._fitted, held = self.made_up.samples(self.request, self.units[0], self._draft, context, self._notes)
            self.held_out = HeldOut(held)
        if self._fitted is None:
            graph = next((unit.program.signature for unit in self.units if unit.module == ROOT), None)
            every = self._samples(replace(self.start.context, journal=journal))
            self._fitted, self.held_out = hold_out(every, is_language_model(self.request.model), graph)
        return self._fitted

    def quantize_units(self, journal: Journal) -> tuple[dict[Unit, Program], Report]:
        """Return each unit's quantized program, and the report of what belongs to no one unit."""
        request, context = self.request, replace(self.start.context, journal=journal)
        samples = self.samples(journal)
        richer, report = [x for x in request.with_more_than_text if x in samples], copy.deepcopy(self.report)
        done: dict[Unit, Program] = {}

        def finish(unit: Unit, batches: list[Batch]) -> Program:
            """Quantize a unit. Only the whole graph has an output that "auto" can score, so only it gets a search."""
            program, recipe = unit.program.copy(), None if unit.module == ROOT else self.start
            if unit.module == ROOT and samples:
                batches = self.root_batches(program, samples)
            own = replace(context, batches=batches)
            if unit.is_unreached:
                recipe = for_unreached(self.start)
            elif self.made_up:
                recipe, own = self._on_made_up(unit, own, program.report)
            elif request.is_calibrated and not batches:
                recipe = without_data(self.start)
                for layer in layers_of(program) if unit.is_calibrated else ():
                    if recipe.scheme_for(name := layer_name(layer)):
                        program.report.skip(f"calibrating {name}", "no sample reached it, so it is rounded to nearest")
            done[unit] = quantize(program, example_of(unit), self.options, own, request.extra_passes, recipe)
            if unit.module == ROOT and self.options.scheme:
                report_floats(done[unit])
            advance()
            return done[unit]

        with progress("Quantizing the model", len(self.units)) as advance:
            finished = {unit: finish(unit, []) for unit in self.units if unit.module == ROOT}
            if len(finished) < len(self.units) and (through_code := richer if finished else samples):
                calls = calls_of(request.model, through_code, report)
                try:
                    calibrate(self.template, request.constants, self.units, calls, self.placement, finished, finish)
                except QCompileError as error:
                    if not self.made_up:
                        raise
                    self._give_up(error, report)
                if self.made_up:
                    report.made_up_tokens, report.calibration_tokens = report.calibration_tokens, 0
            for unit in (unit for unit in self.units if unit not in done):
                finish(unit, [])
        if self.options.scheme and not self.units:
            report_nothing(report)
        self._note_recipe(done, report, self.start)
        return done, report

    def _on_made_up(self, unit: Unit, context: Context, report: Report) -> tuple[Recipe | None, Context]:
        """A unit's recipe and data. It gets those for no data at all if it has no made-up data, or fails on that."""
        assert self.made_up
        try:
            if found := self.made_up.for_unit(unit, context, self.options.seed, report):
                return self.made_up.for_inputs(self.start, self.plain, found, report), found
        except QCompileError as error:
            self._give_up(error, report)
        return None if unit.module == ROOT else self.plain, replace(context, batches=(), made_up_damping=0.0)

    def _give_up(self, error: QCompileError, report: Report) -> None:
        report.skip(MADE_UP, f"the model fails on it: {first_line(error):.200}")
        self.held_out = HeldOut()

    def _note_recipe(self, done: Mapping[Unit, Program], report: Report, recipe: Recipe) -> None:
        """Say once what holds for all units. A rotation is listed as skipped only if no unit has a place for it."""
        kinds, options = {rotation.value for rotation in Rotation}, self.options
        for part in (program.report for unit, program in done.items() if unit.module != ROOT):
            part.skipped = [skip for skip in part.skipped if skip.what not in kinds]
        unreached, safe = (layer_name(x.program.outputs[0]) for x in done if x.is_unreached), for_unreached(recipe)
        if (towers := [x for x in unreached if x not in recipe.exceptions]) and safe.scheme != recipe.scheme:
            why = f"no sample runs them, so they get {safe.scheme}. Calibrate with pictures or sound, or set overrides"
            report.skip(f"{recipe.scheme} for {some('layer', towers, 1)}", why)
        if any(unit.module == ROOT for unit in done):
            return
        for name in sorted(rotation.value for rotation in recipe.rotations):
            if not any(program.basis_changes[name] for unit, program in done.items() if not unit.is_fallback):
                report.skip(name, "no captured part has a place for it")
        if options.schemes and None in (options.method, options.rotations, options.act_order):
            report.choices.append(Choice("the starting recipe", True, "not measured, since there is no one graph"))

    def root_batches(self, root: Program, samples: Sequence[Sample]) -> list[Batch]:
        """Batch the samples for the whole graph. Where own code runs a sample's pictures, the graph gets its words."""
        richer = () if self._captured else self.request.with_more_than_text
        samples = [words_of(sample, self.request.model) if sample in richer else sample for sample in samples]
        return make_batches(samples, root.signature, root.report)

    def _samples(self, context: Context) -> list[Sample]:
        """The calibration samples, with whatever a draft of the model must write for them."""
        request, draft = self.request, self._draft
        if request.writes_text:
            return read_samples(written_rows(draft, limits_of(request.model), context, self.options.seed), None)
        has_decoder = request.call and "decoder_input_ids" in request.call.kwargs
        if has_decoder and hasattr(request.model, "generate") and not self._captured:
            return with_answers(draft, request.model, request.samples, context.journal)
        return request.samples

    def _draft(self) -> CompiledModel:
        request, weights = self.request, sum(x.numel() for x in self.request.model.parameters())
        # The generation config would narrow the text that a language model writes.
        config = {name: content for name, content in request.assets.files.items() if name == "config.json"}
        scheme, machine = draft_for(weights, request.machine, is_brief=bool(self.made_up))
        stored = self.planned(Recipe(scheme, self_contained=self.start.self_contained, context=self._plain.context))
        code = None if self._captured else self.template
        return CompiledModel(stored, request.assets if request.samples else Assets(config), machine, code)

    def planned(self, recipe: Recipe) -> Program | SplitModel:
        done = {x: planned(x.program.copy(), for_unreached(recipe) if x.is_unreached else recipe) for x in self.units}
        self._note_recipe(done, report := copy.deepcopy(self.report), recipe)
        return self.assembled(done, report)

    def assembled(self, done: Mapping[Unit, Program], report: Report) -> Program | SplitModel:
        if self._captured:
            return done[self.units[0]]
        model, constants = self.request.model, self.request.constants
        parts = {unit.module: done[unit] for unit in self.units if unit.module is not None}
        for unit in (unit for unit in self.units if not unit.is_fallback):
            report.add(done[unit].report)
        uses = weight_uses_of(done, names_of(constants))
        packed = {weight for weight, _ in uses}
        floats = {name: constant for name, constant in constants.items() if constant not in packed}
        if self._class:
            floats |= own_parameters(self._class, parts[ROOT], constants)
        settings = {name: settings_digest(self.template.get_submodule(name)) for name in parts if name != ROOT}
        limits = limits_of(model) if is_language_model(model) else None
        result = SplitModel(self._origin, parts, list(uses.values()), floats, self._dtype, limits, report, settings)
        count_totals(result)
        return result
