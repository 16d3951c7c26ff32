"""With no calibration data, "auto" calibrates on data that it makes up. This decides how much, and for which recipe.

The choice follows from the graph and the options alone, so that it is the same on every machine that has the memory.
"""

import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import torch
from torch.fx import Node

from qcompile.algorithms.gptq import ActOrder
from qcompile.calibration.data import read_samples
from qcompile.calibration.samples import Sample
from qcompile.calibration.synthetic import likely_tokens
from qcompile.calibration.walk import input_moments
from qcompile.errors import QCompileError, first_line
from qcompile.frontend.calls import has_custom_generate, is_language_model, limits_of
from qcompile.frontend.own_code.units import Unit, example_of
from qcompile.ir.nodes import is_layer, layer_name, reachable, tensor_inputs
from qcompile.ir.program import Program, is_tensor
from qcompile.ir.split_model import ROOT
from qcompile.passes.layer_grids import WeightPlan, plan_weights
from qcompile.passes.recipe import Context, Method, Recipe
from qcompile.pipeline import auto
from qcompile.pipeline.made_up_inputs import Inputs, Source, is_familiar, takes_pictures
from qcompile.pipeline.options import Options
from qcompile.pipeline.request import Request
from qcompile.pipeline.self_calibration import Writer, draft_bytes, written_rows
from qcompile.report import Choice, Report, some
from qcompile.scheme import PRESETS

MADE_UP = "made-up data"  # its name in the report

_TOKENS_A_CHANNEL = 4  # of the widest input
_FEWEST_TOKENS, _MOST_TOKENS = 256, 3072  # means of squares settle on the fewest
_MOST_WEIGHTS, _WIDEST = 2_000_000_000, 9216  # beyond these, GPTQ takes several times rounding's time and memory
_DRAFT_BYTES = 2_000_000_000
_FINE_BITS = 8
_ROWS, _LIKELY_LENGTH = 32, 64  # a step of decoding takes little longer for many rows than for one
_HEAD_SHARE = 0.01  # of all the weights
_OUTLIER = 6.0  # times the median channel's size
_SAMPLED = 5  # weights that are looked at
_ON_A_GRID, _EVEN, _HEAVY = 0.4, 0.8, 1.1  # their rounding error over a Gaussian's. That of uniform weights is 0.7
# Real inputs excite directions that made-up ones do not. These say how much of that to expect, as GPTQ's damping.
# Made-up pictures hold no objects, so in the later layers they say as little as noise does.
_DAMPING, _WARY_DAMPING = 0.02, 0.8
_QUIET = 0.15  # times the median channel's mean square is added to each one's, and more with the damping

_Samples = tuple[list[Sample], list[Sample]]  # to fit on, and to hold out


@dataclass(frozen=True)
class MadeUp:
    """How a model is calibrated on made-up data."""

    tokens: int  # or rows of features, or patches
    is_language: bool
    is_familiar: bool  # its inputs are text, pictures or speech, whose statistics are known
    damping: float
    writes: bool  # a draft of the model samples the text
    rotates: bool  # where there are outliers
    must_rotate: bool  # even where the inputs have none: the weights have heavy tails, or get trellis codes
    task_head: tuple[str, ...] = ()  # the layers that get 8 bits
    solves: bool = True  # by GPTQ. Otherwise the data gives only each channel's size, for scaling and rotation

    @classmethod
    def of(cls, request: Request, options: Options, units: Sequence[Unit], plain: Recipe) -> Self | None:
        """`None` where the user has data or named the recipe, or where nothing would be gained."""
        if request.is_calibrated or not is_open(options):
            return None
        is_language = is_language_model(request.model) and request.call is None
        reached = [unit for unit in units if _reaches(unit, is_language)]
        plans = [plan for unit in reached for plan in plan_weights(unit.program.copy(), plain)]
        widths = [x.format.columns for x in plans if x.linears and not x.is_table and x.grid.bits < _FINE_BITS]
        if not widths:
            return None
        familiar = is_language or (reached[0].module == ROOT and is_familiar(reached[0].program, request))
        weights = sum(plan.weight.numel for plan in plans)
        tokens = min(max(_TOKENS_A_CHANNEL * max(widths), _FEWEST_TOKENS), _MOST_TOKENS)
        writes = is_language and not has_custom_generate(request.model)
        writes = writes and draft_bytes(weights, request.machine) <= _DRAFT_BYTES
        # A rotation hurts where the scales before it are wrong, and no export format holds one that runs online.
        rotates = familiar and not (_is_preset(options) or request.target)
        is_wary = not familiar or (not is_language and takes_pictures(reached[0].program))
        damping = _WARY_DAMPING if is_wary else _DAMPING
        found = cls(tokens, is_language, familiar, damping, writes, rotates, must_rotate=bool(options.size))
        if rotates and not (is_language or options.size):
            found = replace(found, task_head=_task_head(plans, options))
        return found if weights <= _MOST_WEIGHTS and max(widths) <= _WIDEST else found.light()

    def light(self) -> Self:
        """The way that takes no more memory than rounding does: no draft, and no Hessian."""
        return replace(self, tokens=_FEWEST_TOKENS, solves=False, writes=False)

    def for_weights(self, programs: Sequence[Program], plain: Recipe) -> Self | None:
        """Look at some weights. Those that round well as they are must not be rotated, nor moved off their grid."""
        plans = [x for program in programs for x in plan_weights(program.copy(), plain) if not x.is_table]
        error = statistics.median(map(auto.rounding_error, plans[:: -(-len(plans) // _SAMPLED)]))
        must_rotate = self.must_rotate or error > _HEAVY or any(plan.grid.trellis for plan in plans)
        found = replace(self, rotates=self.rotates and (error > _EVEN or must_rotate), must_rotate=must_rotate)
        return None if error < _ON_A_GRID else found

    def samples(self, request: Request, first: Unit, draft: Writer, context: Context, report: Report) -> _Samples:
        """The samples of a model with familiar inputs, and some more to hold out where nothing better is at hand."""
        if self.is_language:
            return self._text(request, draft, context, report)
        if not (self.is_familiar and request.call):
            return [], []
        if self.task_head:
            why = (
                f"they get {_FINE_BITS}, since the whole output passes through them. An entry in overrides sets theirs"
            )
            report.skip(f"few bits for {some('layer', self.task_head)}", why)
        inputs = Inputs(first.program, example_of(first).inputs, request.options.seed, Source.of(request, report))
        try:
            fitted = list(map(inputs.as_sample, inputs.batches(self.tokens)))
            held = islice(inputs.batches(_FEWEST_TOKENS), int(request.call.is_made_up))
            return fitted, list(map(inputs.as_sample, held))
        except Exception as error:  # noqa: BLE001  (a feature extractor may raise anything)
            report.skip(MADE_UP, f"the model does not take it: {first_line(error):.200}")
            return [], []

    def _text(self, request: Request, draft: Writer, context: Context, report: Report) -> _Samples:
        limits, seed, spare = limits_of(request.model), request.options.seed, _ROWS // 8
        length = min(self.tokens // _ROWS, limits.context or self.tokens)
        if self.writes:
            try:
                with warnings.catch_warnings(action="ignore"):  # the compiled model gives those that hold for it
                    rows = read_samples(written_rows(draft, limits, context, seed, (_ROWS + spare, length)), None)
                return rows[:_ROWS], rows[_ROWS:]
            except Exception as error:  # noqa: BLE001  (the model's own generate may raise anything)
                report.skip("sampling text", f"random tokens stand in, since it fails: {first_line(error):.200}")
        length = min(max(length, _LIKELY_LENGTH), limits.context or self.tokens)
        source = limits.vocabulary, Source.of(request, report).tokenizer, torch.Generator().manual_seed(seed)
        return read_samples(list(likely_tokens(self.tokens // length, length, *source).split(1)), None), []

    def recipe(self, options: Options, plain: Recipe, *, has_cache: bool) -> Recipe:
        """The recipe for the layers that the data reaches. `plain` is the one for no data at all."""
        context = replace(plain.context, made_up_damping=self.damping)
        recipe = auto.starting_recipe(options, context, calibrated=True, has_cache=has_cache)
        fine = dict.fromkeys(self.task_head, plain.scheme and plain.scheme.as_int8())
        recipe = replace(recipe, exceptions={**plain.exceptions, **fine}, table_bits=plain.table_bits)
        if not self.rotates:
            recipe = auto.with_useful_scaling(options, replace(recipe, rotations=plain.rotations))
        if recipe.scheme and recipe.scheme.head_bits == "auto" and (_is_preset(options) or not self.writes):
            # Only the model's own text shows which rows of the head are likely.
            recipe = replace(recipe, scheme=replace(recipe.scheme, head_bits=_FINE_BITS))
        return recipe if self.solves else replace(recipe, method=Method.RTN, act_order=ActOrder.NONE)

    def for_unit(self, unit: Unit, context: Context, seed: int, report: Report) -> Context | None:
        """`context` with one unit's data and statistics, if it has any. Raises `QCompileError` if its graph fails."""
        tokens, report.calibration_tokens = report.calibration_tokens, 0
        if not self.is_familiar and _reaches(unit, self.is_language):  # then each graph varies its own example
            inputs = Inputs(unit.program, example_of(unit).inputs, seed)
            context = replace(context, batches=list(inputs.batches(self.tokens)))
            tokens = sum(inputs.as_sample(batch).count() for batch in context.batches)
        if not context.batches:
            return None
        context, report.made_up_tokens = self._measured(unit.program, context), tokens
        return context

    def for_inputs(self, recipe: Recipe, plain: Recipe, context: Context, report: Report) -> Recipe:
        """Drop the rotations where there is no outlier to spread, since they take time and rule out most exports."""
        has_outliers = any(x.max() > _OUTLIER**2 * x.median() for x in context.moments.values())
        if recipe.rotations == plain.rotations or has_outliers or self.must_rotate:
            return recipe
        report.choices.append(Choice("rotations", False, "neither the weights nor the made-up inputs have outliers"))
        return replace(recipe, rotations=plain.rotations)

    def _measured(self, program: Program, context: Context) -> Context:
        """Add the size of each linear's input channels to `context`. Raises `QCompileError` if the graph fails."""
        try:
            found = input_moments(program, context.batches, context.device)
        except (RuntimeError, IndexError, AssertionError) as error:  # an op, or one of the model's own checks
            raise QCompileError(first_line(error)) from error
        if not all(x.isfinite().all() for x in found.values()):
            raise QCompileError("its activations are not finite")
        uses = Counter(map(layer_name, found))  # a name with several uses has no one input
        floor = _QUIET + 4 * self.damping
        floored = {layer_name(x): y + floor * y.median() for x, y in found.items()}
        moments = {name: x for name, x in floored.items() if uses[name] == 1}
        return replace(context, moments=moments, batches=context.batches if self.solves else ())


def is_open(options: Options) -> bool:
    """Whether the recipe is left to "auto", for weights that are coarse enough to gain from data."""
    return options.method is None and options.rotations is None and any(x.bits < _FINE_BITS for x in options.schemes)


def _reaches(unit: Unit, is_language: bool) -> bool:
    """Only a language model's own code is run on made-up data. Of any other model, only the graphs are."""
    return unit.is_calibrated and (is_language or unit.module is not None)


def _task_head(plans: Sequence[WeightPlan], options: Options) -> tuple[str, ...]:
    """The small last linears that nothing bypasses, such as a classifier. One can err as much as several blocks."""

    def sources(node: Node) -> list[Node]:
        return tensor_inputs(node) if is_tensor(node) else []

    def is_on_the_only_path(linear: Node) -> bool:
        earlier = set(filter(is_layer, reachable([linear], sources))) - {linear}
        outputs = linear.graph.output_node().all_input_nodes
        around = (reachable([y], lambda node: () if node is linear else sources(node)) for y in outputs)
        return bool(earlier) and any(linear in nodes and earlier.isdisjoint(nodes) for nodes in around)

    room, found = _HEAD_SHARE * sum(plan.weight.numel for plan in plans), list[str]()
    for plan in reversed([x for x in plans if x.linears and not x.is_table and x.grid.bits < _FINE_BITS]):
        if (room := room - plan.weight.numel) < 0 or not all(map(is_on_the_only_path, plan.layers)):
            break
        found += [name for name in map(layer_name, plan.layers) if name not in options.exceptions]
    return tuple(found) if options.scheme and options.scheme.head_bits == "auto" else ()


def _is_preset(options: Options) -> bool:
    """A preset is named for what other tools run, so its result must export as it is."""
    return options.scheme in PRESETS.values()
