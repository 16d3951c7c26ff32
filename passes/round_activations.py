"""Round each quantized linear's input to a few bits as the model runs, so that its kernel multiplies integers.

This runs before the weights are solved, so they are fitted to the rounded inputs. The head's input stays in float.
"""

from qcompile.calibration.walk import float_linears
from qcompile.ir.layers import rounded
from qcompile.ir.nodes import args_of
from qcompile.ir.program import Program, shape_of
from qcompile.ir.rounding import Rounding
from qcompile.passes.layer_grids import plan_weights
from qcompile.passes.recipe import Recipe
from qcompile.scheme import FLOAT_BITS


def round_activations(program: Program, recipe: Recipe) -> None:
    if recipe.activation_bits == FLOAT_BITS:
        return
    schemes = {linear: plan.scheme for plan in plan_weights(program, recipe) for linear in plan.linears}
    for linear in float_linears(program):
        scheme, x = schemes.get(linear), args_of(linear)[0]
        if scheme and scheme.activation_bits < FLOAT_BITS:
            rounding = Rounding.of(scheme.activation_bits, scheme.activation_group_size, shape_of(x)[-1])
            linear.update_arg(0, rounded(linear, x, rounding))
