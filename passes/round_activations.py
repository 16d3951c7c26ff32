"""Round each quantized linear's input as the model runs: to FP8 where its weight is FP8, and otherwise to integers.

This runs before the weights are solved, so they are fitted to the rounded inputs. The head's input stays in float.
"""

from qcompile.calibration.walk import float_linears
from qcompile.ir.layers import rounded
from qcompile.ir.nodes import args_of
from qcompile.ir.program import Program, shape_of
from qcompile.ir.rounding import Rounding
from qcompile.passes.layer_grids import plan_weights
from qcompile.passes.recipe import Recipe
from qcompile.scheme import FLOAT_BITS, Scheme


def round_activations(program: Program, recipe: Recipe) -> None:
    if recipe.activation_bits == FLOAT_BITS:
        return
    schemes = {linear: plan.scheme for plan in plan_weights(program, recipe) for linear in plan.linears}
    for linear in float_linears(program):
        scheme, x = schemes.get(linear), args_of(linear)[0]
        if scheme and scheme.activation_bits < FLOAT_BITS:
            linear.update_arg(0, rounded(linear, x, rounding_of(scheme, shape_of(x)[-1])))


def rounding_of(scheme: Scheme, width: int) -> Rounding:
    """The rounding of inputs of `width` channels, under a scheme that has one."""
    if scheme.encoding == "fp8":
        return Rounding.fp8(scheme.activation_group_size, width)
    return Rounding.of(scheme.activation_bits, scheme.activation_group_size, width)
