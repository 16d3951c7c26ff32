"""Turn options into a recipe: settle what the user left to "auto", by measuring it on this model.

The search starts from every step that usually helps, and changes one at a time. Each candidate is quantized on a small
part of the calibration data and scored on another. Its cost is that error times the price of its bytes and its time.
A trial takes a sixth as long as the real run, so only the steps that are in doubt get one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from qcompile.algorithms.gptq import ActOrder
from qcompile.algorithms.rtn import rtn
from qcompile.calibration.batch import Batch
from qcompile.calibration.split import split
from qcompile.calibration.teacher import Teacher
from qcompile.calibration.walk import input_moments
from qcompile.ir.nodes import layer_name
from qcompile.ir.program import SCALING, Program
from qcompile.passes.layer_grids import WeightPlan, plan_weights, tables_and_heads
from qcompile.passes.order import FLOAT_PASSES, ROUNDING_PASSES
from qcompile.passes.quantize_linears import quantize_linears
from qcompile.passes.recipe import Context, Method, Recipe, Rotation
from qcompile.pipeline.options import GROUP_ORDER, Options
from qcompile.report import Choice
from qcompile.scheme import FLOAT_BITS
from qcompile.system.progress import track

_ONLINE_PRICE = 1.02  # a step that runs with the model adds about this much to its time
_BIT_PRICE = 4.0  # one more bit a weight would cut the squared error to a quarter
_CHANCE = 1.2  # each trial's error is off by about a tenth, so two of them may differ by this much
_HOPELESS = 2.0  # a candidate whose price alone is this much higher is not tried
_FINE_BITS = 8  # from here up the error is too small to be worth a search
_DRIFT_BITS = 3  # up to here, the error is worth the second walk that correcting drift takes
_SMALL = 4_000_000  # weights. All the trials of such a model take a few seconds
_SAMPLED = 16  # weights that are looked at for a grid
_WIDE_BLOCK = 1024  # of an online rotation, where a whole token shares one step


@dataclass(frozen=True)
class _Step:
    """One thing that a recipe has or lacks."""

    name: str
    has: Callable[[Recipe], bool]
    toggled: Callable[[Recipe], Recipe]


def starting_recipe(options: Options, context: Context, *, calibrated: bool, has_cache: bool) -> Recipe:
    """The recipe that the search starts from, which is also the final one where nothing can be measured."""
    recipe = options.recipe(context)
    if not options.schemes:
        return recipe
    is_coarse, rounds_inputs = _is_coarse(options), options.activation_bits < FLOAT_BITS
    # A float's error is relative, so outliers do FP8 no harm, and evening them out does it no good.
    is_uneven = is_coarse and not _is_fp8(options)
    is_per_token = any(x.activation_bits < FLOAT_BITS and not x.activation_group_size for x in options.schemes)
    if is_per_token and Rotation.R4.value not in options.barred:  # an export's blocks must tile the width
        recipe = replace(recipe, hadamard_block=_WIDE_BLOCK)
    if options.method is None:
        solves = calibrated and (is_coarse or recipe.act_order is not ActOrder.NONE)
        recipe = replace(recipe, method=Method.GPTQ if solves else Method.RTN, clip=is_coarse)
        recipe = replace(recipe, scale=is_uneven and SCALING not in options.barred)
        wants_least = options.size or any(scheme.bits <= _DRIFT_BITS for scheme in options.schemes)
        is_exact = not rounds_inputs and options.kv_bits == FLOAT_BITS  # or else the float walk would round too
        recipe = replace(
            recipe, corrects_drift=bool(solves and wants_least and is_exact and not context.made_up_damping)
        )
    if options.act_order is None and recipe.method is Method.GPTQ:
        recipe = replace(recipe, act_order=ActOrder.STATIC)
    if options.rotations is None:
        usual = [Rotation.R2, Rotation.R4, Rotation.ONLINE] if is_uneven and (rounds_inputs or calibrated) else []
        usual += [Rotation.R3] * (options.kv_bits < FLOAT_BITS and has_cache)
        recipe = replace(recipe, rotations=frozenset(x for x in usual if x.value not in options.barred))
    return with_useful_scaling(options, recipe)


def with_useful_scaling(options: Options, recipe: Recipe) -> Recipe:
    """Scale no MXFP4 without R4. A channel that is scaled up keeps its one bit of mantissa, and coarsens its group."""
    is_mxfp4 = options.scheme and options.scheme.encoding == "mxfp4"
    is_harmful = is_mxfp4 and options.method is None and Rotation.R4 not in recipe.rotations
    return replace(recipe, scale=False) if is_harmful else recipe


def decide(program: Program, options: Options, context: Context) -> Recipe:
    """Choose the recipe for a program. What was chosen, and why, goes into its report."""
    has_cache = program.signature.language_model is not None
    recipe = starting_recipe(options, context, calibrated=bool(context.batches), has_cache=has_cache)
    recipe = with_moments(program, recipe)
    if recipe.corrects_drift:
        program.report.choices.append(Choice("drift correction", True, "few bits are worth its time"))
    if not options.schemes or not (steps := [x for x in _steps(options, recipe) if x.name not in options.barred]):
        return recipe
    if not _is_coarse(options):
        why = f"not measured, since the error at {_FINE_BITS} bits is small either way"
    elif not context.batches:
        why = "not measured, since there is no calibration data"
    elif [step.name for step in steps] == [GROUP_ORDER]:
        why = "not measured, since the rest of the recipe was given and a search would add half to its time"
    elif (parts := split(context.batches, program.signature)) is None:
        why = "not measured, since one calibration sample leaves none to hold out"
    else:
        why, doubtful = "not measured, since a trial rarely overturns it", _in_doubt(program, options, recipe, steps)
        recipe = _Search(program, recipe, *parts).through(doubtful) if doubtful else recipe
        steps = [step for step in steps if step not in doubtful]
    program.report.choices += [Choice(step.name, step.has(recipe), why) for step in steps]
    return recipe


def with_moments(program: Program, recipe: Recipe) -> Recipe:
    """Measure each linear's input on the calibration data, if scaling or rotation will need that."""
    context = recipe.context
    if not context.batches or context.moments or not (recipe.scale or recipe.rotations):
        return recipe
    # Means of squares settle on few tokens. Under AWQ they are all that the data is for, so it sees the whole.
    parts = None if recipe.method is Method.AWQ else split(context.batches, program.signature)
    found = input_moments(program, parts[0] if parts else context.batches, context.device, context.journal.ranks)
    uses = Counter(map(layer_name, found))  # a name with several uses has no one input
    return recipe.with_context(moments={layer_name(x): found[x] for x in found if uses[layer_name(x)] == 1})


def trials(program: Program, options: Options, start: Recipe) -> int:
    """About how many candidates `decide` will quantize, given data. It reads no weight."""
    steps = [x for x in _steps(options, start) if x.name not in options.barred and x.name != GROUP_ORDER]
    if not options.schemes or not _is_coarse(options) or not steps:
        return 0
    count = len(_in_doubt(program, options, start, steps, reads=False))
    return count and count + 1


def _in_doubt(
    program: Program, options: Options, start: Recipe, steps: list[_Step], *, reads: bool = True
) -> list[_Step]:
    """The steps that are worth a trial.

    Where only weights are rounded, and they are bell-shaped, the starting recipe all but always wins. What is open is
    then only what may stand in for the online rotation, if the recipe lacks it.
    """
    plans = [plan for plan in plan_weights(program.copy(), start) if not plan.is_table]
    is_small = sum(plan.weight.numel for plan in plans) <= _SMALL
    if _is_fp8(options) and not is_small:
        return []
    rounds_more = min(options.activation_bits, options.kv_bits) < FLOAT_BITS
    if is_small or rounds_more or (reads and any(map(_lies_on_a_grid, plans[:: -(-len(plans) // _SAMPLED)]))):
        return steps
    return [] if Rotation.ONLINE in start.rotations else [x for x in steps if x.name in ("R1", GROUP_ORDER)]


def _lies_on_a_grid(plan: WeightPlan) -> bool:
    """Whether plain rounding does far better than on a Gaussian, as after training for it. Rotation spoils that."""
    return rounding_error(plan) < 0.7


def rounding_error(plan: WeightPlan) -> float:
    """The error of plain rounding on some of a weight's rows, over that on a Gaussian."""
    rows = plan.weight.float().flatten(0, -2)
    rows = rows[:: -(-len(rows) // 64)]
    noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(rows)
    grid = replace(plan.grid, trellis=False, scale_dtype=None)
    own, usual = ((rtn(x, grid).dequantize() - x).norm() / x.norm() for x in (rows, noise))
    return float(own / usual)


def _is_coarse(options: Options) -> bool:
    """Whether the error is large enough to work on. Activations have outliers, so for them even 8 bits are coarse."""
    narrowest = min(options.kv_bits, *(scheme.bits for scheme in options.schemes))
    has_fp8 = any(scheme.encoding == "fp8" for scheme in options.schemes)  # which is as fine as 5 or 6 bits
    return narrowest < _FINE_BITS or options.activation_bits < FLOAT_BITS or has_fp8


def _is_fp8(options: Options) -> bool:
    return options.kv_bits == FLOAT_BITS and all(scheme.encoding == "fp8" for scheme in options.schemes)


def _rotation(rotation: Rotation, instead: frozenset[Rotation] = frozenset()) -> _Step:
    return _Step(
        rotation.value,
        lambda recipe: rotation in recipe.rotations,
        lambda recipe: replace(recipe, rotations=(recipe.rotations - instead) ^ {rotation}),
    )


def _steps(options: Options, start: Recipe) -> Iterator[_Step]:
    if options.method is None:
        yield _Step(SCALING, lambda now: now.scale, lambda now: replace(now, scale=not now.scale))
    if options.rotations is None:
        yield from map(_rotation, (Rotation.ONLINE, Rotation.R4, Rotation.R2))
        if options.kv_bits < FLOAT_BITS:
            yield _rotation(Rotation.R3)
        if not options.self_contained:
            yield _rotation(Rotation.R1, instead=frozenset({Rotation.ONLINE}))
    if options.method is None and options.act_order in (None, ActOrder.NONE):
        yield _Step("gptq", lambda now: now.method is Method.GPTQ, lambda now: replace(now, method=Method.RTN))
    if options.act_order is None and start.method is Method.GPTQ:
        yield _Step(
            GROUP_ORDER,
            lambda now: now.act_order is ActOrder.GROUP,
            lambda now: replace(now, act_order=ActOrder.GROUP) if now.method is Method.GPTQ else now,
        )


@dataclass(frozen=True, eq=False)
class _Candidate:
    recipe: Recipe
    program: Program  # after the float passes
    price: float

    @property
    def effect(self) -> tuple[Any, ...]:
        """What the recipe does to this graph. Two candidates with the same effect are the same model."""
        return self.program.basis_changes, self.recipe.method, self.recipe.act_order

    @property
    def adds_launches(self) -> bool:
        """Whether a GPU would permute the result of a Hadamard transform, which then cannot join the matmul."""
        is_rotated = any(self.program.basis_changes[name] for name in ("R4", "online"))
        return is_rotated and self.recipe.act_order is ActOrder.GROUP


class _Search:
    def __init__(self, program: Program, recipe: Recipe, fitted: list[Batch], held: list[Batch]) -> None:
        self._program, self._recipe, self._fitted = program, recipe, fitted
        self._teacher = Teacher(program, held, recipe.context.device)
        self._weights = sum(plan.weight.numel for plan in plan_weights(program.copy(), recipe) if not plan.is_table)
        self._bytes = _stored_bytes(program, recipe)

    def through(self, steps: Sequence[_Step]) -> Recipe:
        if not self._weights:
            return self._recipe
        best = self._candidate(self._recipe)
        error, choices = self._error(best), self._program.report.choices
        for step in track(steps, "Choosing the recipe"):
            other, had = self._candidate(step.toggled(best.recipe)), step.has(best.recipe)
            is_idle = other.effect == best.effect or (step.name == "R1" and not other.program.basis_changes["R1"])
            if is_idle:
                choices.append(Choice(step.name, False, "it has no place in this graph"))
                best = other if had else best
                continue
            if other.price > _HOPELESS * best.price:
                extra = (_stored_bytes(other.program, other.recipe) - self._bytes) / 1e6
                choices.append(Choice(step.name, had, f"its {extra:.3g} MB would buy more as bits for the weights"))
                continue
            if other.adds_launches and not best.adds_launches:
                choices.append(Choice(step.name, False, "after a Hadamard transform, it adds launches on a GPU"))
                continue
            other_error = self._error(other)
            without, with_it = (other_error, error) if had else (error, other_error)
            margin = _CHANCE if step.name == SCALING and had else 1.0
            if margin * other_error * other.price < error * best.price:
                best, error = other, other_error
            taken = step.has(best.recipe)
            why = "it lowers the held-out error" if with_it < without else "it does not lower the held-out error"
            if taken and margin > 1 and with_it >= without:
                why = "it is free and usually helps, and trials differ by this much by chance"
            elif taken != (with_it < without):
                why += ", but saves bytes or time" if taken else ", but by less than its bytes and time cost"
            choices.append(Choice(step.name, taken, why, without, with_it))
        if Rotation.R1 in best.recipe.rotations:
            choices[:] = [
                replace(c, taken=False, why="R1 took its place") if c.step == "online" else c for c in choices
            ]
        return best.recipe

    def _candidate(self, recipe: Recipe) -> _Candidate:
        program = self._program.copy()
        for step in FLOAT_PASSES:
            step(program, recipe.with_context(batches=self._fitted))
        online = sum(bool(program.basis_changes[name]) for name in ("R3", "R4", "online"))
        online += recipe.act_order is ActOrder.GROUP
        extra_bits = 8 * (_stored_bytes(program, recipe) - self._bytes) / self._weights
        return _Candidate(recipe, program, _ONLINE_PRICE**online * _BIT_PRICE ** min(extra_bits, 16))

    def _error(self, candidate: _Candidate) -> float:
        return self._recipe.context.journal.keep(lambda: (self._measured(candidate), [])).data

    def _measured(self, candidate: _Candidate) -> float:
        """Quantize and score a candidate, without the tables and the drift, which are slow and alike for all."""
        program = candidate.program.copy()
        recipe = candidate.recipe.with_context(batches=self._fitted, journal=self._recipe.context.journal.scratch())
        in_float = dict.fromkeys([*map(layer_name, tables_and_heads(program)), *recipe.safe_convolutions])
        exceptions = {**recipe.exceptions, **in_float}
        for step in (*ROUNDING_PASSES, quantize_linears):
            step(program, replace(recipe, exceptions=exceptions, corrects_drift=False))
        return self._teacher.error(program)


def _stored_bytes(program: Program, recipe: Recipe) -> int:
    plans = plan_weights(program.copy(), recipe)
    floats = program.constants().keys() - {plan.weight for plan in plans}
    return sum(plan.format.nbytes for plan in plans) + sum(x.nbytes for x in floats)
