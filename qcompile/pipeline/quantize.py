"""Quantize one canonical program. `compile`, the backend and own-code models all come here with theirs."""

from collections.abc import Sequence
from dataclasses import replace

from qcompile.calibration.distillation import Distillation
from qcompile.errors import warn
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.passes.order import (
    FLOAT_PASSES,
    PLANNING_PASSES,
    QUANTIZING_PASSES,
    Example,
    Pass,
    Stage,
    passes_of,
    run_checked,
    run_passes,
)
from qcompile.passes.recipe import Context, Learn, Method, Recipe
from qcompile.passes.totals import count_totals
from qcompile.pipeline import auto
from qcompile.pipeline.learned_rotations import learn_rotations
from qcompile.pipeline.options import Options
from qcompile.scheme import FLOAT_BITS

_SAFE_BITS = 8


def quantize(
    program: Program,
    example: Example,
    options: Options,
    context: Context,
    extra_passes: Sequence[Pass] = (),
    recipe: Recipe | None = None,
) -> Program:
    """Choose a recipe, unless one is given, and run every pass that comes before a device is known."""
    distillation = None
    if (recipe or options).learn:
        resources = context.batches, context.device, options.seed, context.journal
        distillation = Distillation.of(program.copy(), example.inputs, *resources)
        context = replace(context, distillation=distillation)
    if recipe is None:
        recipe = auto.decide(program, options, context)
    else:
        recipe = auto.with_moments(program, replace(recipe, context=context))

    def quantized(program: Program, recipe: Recipe) -> Program:
        run_checked(program, recipe, (*FLOAT_PASSES, *extra_passes), example)
        run_passes(program, recipe, QUANTIZING_PASSES)
        return program

    if distillation and Learn.ROTATIONS in recipe.learn:
        program = learn_rotations(program, options, recipe, distillation, quantized)
    else:
        program = quantized(program, recipe)
    run_passes(program, recipe, passes_of(Stage.TUNING))
    count_totals(program)
    if program.signature.language_model and recipe.kv_bits < FLOAT_BITS and not program.find(qc.round_cache.default):
        warn(f"kv_bits={recipe.kv_bits} has no effect on this model. The report says why.")
    return program


def without_data(recipe: Recipe) -> Recipe:
    """The recipe for layers that no calibration sample reached: round to nearest, with a clip search."""
    return replace(recipe, method=Method.RTN, clip=True, learn=frozenset())


def for_unreached(recipe: Recipe) -> Recipe:
    """The recipe for a tower that no sample runs. Nothing can show what fewer bits would cost it, so it gets 8."""
    scheme = recipe.scheme and recipe.scheme.as_int8()
    return Recipe(scheme, recipe.exceptions, self_contained=True, context=recipe.context)


def planned(program: Program, recipe: Recipe) -> Program:
    """Give a program its final formats, with no matrix read until it is asked for. Scaling changes no size."""
    run_passes(program, replace(recipe, scale=False), PLANNING_PASSES)
    count_totals(program)
    return program
