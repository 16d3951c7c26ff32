"""Settle the decisions that the caller left to "auto", by measuring them on this model.

The search starts from every step that usually helps, and changes one at a time. Each candidate is quantized on a small
part of the calibration data and scored on another. Its cost is that error times the price of its bytes and its time.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qcompile.algorithms.gptq import ActOrder
from qcompile.calibration.batch import Batch
from qcompile.calibration.split import split
from qcompile.calibration.teacher import Teacher
from qcompile.calibration.walk import input_moments
from qcompile.ir.nodes import layer_name
from qcompile.ir.program import SCALING, Program
from qcompile.passes.layer_grids import plan_jobs, tables_and_heads
from qcompile.passes.order import FLOAT_PASSES, ROUNDING_PASSES
from qcompile.passes.quantize_linears import quantize_linears
from qcompile.passes.recipe import Decision, Method, Recipe, Rotation
from qcompile.report import Choice
from qcompile.scheme import FLOAT_BITS
from qcompile.system.progress import track

GROUP_ORDER = "group act-order"  # the other steps are named after their change of basis

_ONLINE_PRICE = 1.02  # a step that runs with the model adds about this much to its time
_BIT_PRICE = 4.0  # one more bit a weight would cut the squared error to a quarter
_CHANCE = 1.2  # each trial's error is off by about a tenth, so two of them may differ by this much
_HOPELESS = 2.0  # a candidate whose price alone is this much higher is not tried
_FINE_BITS = 8  # from here up the error is too small to be worth a search
_WIDE_BLOCK = 1024  # of an online rotation, where a whole token shares one step


@dataclass(frozen=True)
class _Step:
    """One thing that a recipe has or lacks."""

    name: str
    has: Callable[[Recipe], bool]
    toggled: Callable[[Recipe], Recipe]


def presume(program: Program, recipe: Recipe, calibrated: bool) -> Recipe:
    """Where the search starts, and all of it where there is no data to measure on."""
    if not recipe.schemes:
        return recipe
    undecided, is_coarse, rounds_inputs = recipe.undecided, _is_coarse(recipe), recipe.activation_bits < FLOAT_BITS
    is_per_token = any(x.activation_bits < FLOAT_BITS and not x.activation_group_size for x in recipe.schemes)
    if is_per_token and Rotation.R4.value not in recipe.barred:  # an export's blocks must tile the width
        recipe = replace(recipe, hadamard_block=_WIDE_BLOCK)
    if Decision.METHOD in undecided:
        solves = calibrated and (is_coarse or recipe.act_order is not ActOrder.NONE)
        recipe = replace(recipe, method=Method.GPTQ if solves else Method.RTN, clip=is_coarse)
        recipe = replace(recipe, scale=is_coarse and SCALING not in recipe.barred)
    if Decision.ACT_ORDER in undecided and recipe.method is Method.GPTQ:
        recipe = replace(recipe, act_order=ActOrder.STATIC)
    if Decision.ROTATE in undecided:
        usual = [Rotation.R2, Rotation.R4, Rotation.ONLINE] if rounds_inputs or (calibrated and is_coarse) else []
        usual += [Rotation.R3] * (recipe.kv_bits < FLOAT_BITS and bool(program.signature.language_model))
        recipe = replace(recipe, rotations=frozenset(x for x in usual if x.value not in recipe.barred))
    if recipe.method is Method.GPTQ and recipe.rotations:  # rotated weights are bell-shaped, where clipping pays
        recipe = replace(recipe, clip=True)
    return recipe


def decide(program: Program, recipe: Recipe) -> Recipe:
    """The recipe to run. What was chosen, and why, goes into the program's report."""
    recipe, choices = presume(program, recipe, bool(recipe.batches)), program.report.choices
    parts = split(recipe.batches, program.signature)
    if recipe.batches and (recipe.scale or recipe.rotations):
        # Means of squares settle on few tokens. Under AWQ they are all that the data is for, so it sees the whole.
        seen = parts[0] if parts and recipe.method is not Method.AWQ else recipe.batches
        found = input_moments(program, seen, recipe.device, recipe.journal.ranks)
        uses = Counter(map(layer_name, found))  # a name with several uses has no one input
        recipe = replace(recipe, moments={layer_name(x): found[x] for x in found if uses[layer_name(x)] == 1})
    if not recipe.schemes or not (steps := [step for step in _steps(recipe) if step.name not in recipe.barred]):
        return recipe
    if not _is_coarse(recipe):
        why = f"not measured, since the error at {_FINE_BITS} bits is small either way"
    elif not recipe.batches:
        why = "not measured, since there is no calibration data"
    elif [step.name for step in steps] == [GROUP_ORDER]:
        why = "not measured, since the rest of the recipe was given and a search would add half to its time"
    elif parts is None:
        why = "not measured, since one calibration sample leaves none to hold out"
    else:
        return _Search(program, recipe, *parts).through(steps)
    choices += [Choice(step.name, step.has(recipe), why) for step in steps]
    return recipe


def searches(recipe: Recipe) -> bool:
    """Whether `decide` may run trials, given data."""
    return bool(recipe.schemes) and _is_coarse(recipe) and any(step.name != GROUP_ORDER for step in _steps(recipe))


def _is_coarse(recipe: Recipe) -> bool:
    """Activations have outliers that weights lack, so for them 8 bits are not fine."""
    narrowest = min(recipe.kv_bits, *(scheme.bits for scheme in recipe.schemes))
    return narrowest < _FINE_BITS or recipe.activation_bits < FLOAT_BITS


def _rotation(rotation: Rotation, instead: frozenset[Rotation] = frozenset()) -> _Step:
    return _Step(
        rotation.value,
        lambda recipe: rotation in recipe.rotations,
        lambda recipe: replace(recipe, rotations=(recipe.rotations - instead) ^ {rotation}),
    )


def _steps(recipe: Recipe) -> Iterator[_Step]:
    if Decision.METHOD in recipe.undecided:
        yield _Step(SCALING, lambda now: now.scale, lambda now: replace(now, scale=not now.scale))
    if Decision.ROTATE in recipe.undecided:
        yield from map(_rotation, (Rotation.ONLINE, Rotation.R4, Rotation.R2))
    if Decision.ROTATE in recipe.undecided and recipe.kv_bits < FLOAT_BITS:
        yield _rotation(Rotation.R3)
    if Decision.ROTATE in recipe.undecided and not recipe.self_contained:
        yield _rotation(Rotation.R1, instead=frozenset({Rotation.ONLINE}))
    is_ordered_by_caller = Decision.ACT_ORDER not in recipe.undecided and recipe.act_order is not ActOrder.NONE
    if Decision.METHOD in recipe.undecided and not is_ordered_by_caller:
        yield _Step("gptq", lambda now: now.method is Method.GPTQ, lambda now: replace(now, method=Method.RTN))
    if Decision.ACT_ORDER in recipe.undecided and recipe.method is Method.GPTQ:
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
        """Two candidates with the same effect are the same model."""
        return self.program.basis_changes, self.recipe.method, self.recipe.act_order


class _Search:
    def __init__(self, program: Program, recipe: Recipe, fitted: list[Batch], held: list[Batch]) -> None:
        self._program, self._recipe, self._fitted = program, recipe, fitted
        self._teacher = Teacher(program, held, recipe.device)
        self._weights = sum(job.weight.numel for job in plan_jobs(program.copy(), recipe) if not job.is_table)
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
            step(program, replace(recipe, batches=self._fitted))
        online = sum(bool(program.basis_changes[name]) for name in ("R3", "R4", "online"))
        online += recipe.act_order is ActOrder.GROUP
        extra_bits = 8 * (_stored_bytes(program, recipe) - self._bytes) / self._weights
        return _Candidate(recipe, program, _ONLINE_PRICE**online * _BIT_PRICE ** min(extra_bits, 16))

    def _error(self, candidate: _Candidate) -> float:
        return self._recipe.journal.keep(lambda: (self._measured(candidate), [])).data

    def _measured(self, candidate: _Candidate) -> float:
        """Tables stay in float and GPTQ skips its clip search: both cost much, and gain alike for every candidate."""
        program = candidate.program.copy()
        recipe = replace(candidate.recipe, journal=candidate.recipe.journal.scratch())
        in_float = dict.fromkeys(map(layer_name, tables_and_heads(program)))
        exceptions = {**recipe.exceptions, **in_float}
        for step in (*ROUNDING_PASSES, quantize_linears):
            step(program, replace(recipe, batches=self._fitted, exceptions=exceptions, clip=False))
        return self._teacher.error(program)


def _stored_bytes(program: Program, recipe: Recipe) -> int:
    jobs = plan_jobs(program.copy(), recipe)
    floats = program.constants().keys() - {job.weight for job in jobs}
    return sum(job.format.nbytes for job in jobs) + sum(x.nbytes for x in floats)
