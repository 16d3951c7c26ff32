"""Round each quantized linear's input to a few bits as the model runs, so that its products are those of integers.

This comes before the weights are solved, which then see the inputs that they will get. Tables and the head keep theirs.
"""

from torch.fx import Node

from qcompile.calibration.walk import float_linears
from qcompile.ir.nodes import args_of, insert, is_call, shape_of, type_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.ir.rounding import Rounding
from qcompile.passes.layer_grids import plan_jobs
from qcompile.passes.recipe import Recipe
from qcompile.scheme import FLOAT_BITS


def round_activations(program: Program, recipe: Recipe) -> None:
    if recipe.activation_bits == FLOAT_BITS:
        return
    schemes = {linear: job.scheme for job in plan_jobs(program, recipe) for linear in job.linears}
    for linear in float_linears(program):
        scheme, x = schemes.get(linear), args_of(linear)[0]
        if scheme and scheme.activation_bits < FLOAT_BITS:
            rounding = Rounding.of(scheme.activation_bits, scheme.activation_group_size, shape_of(x)[-1])
            linear.update_arg(0, rounded(linear, x, rounding))


def rounded(before: Node, x: Node, rounding: Rounding | None) -> Node:
    """`x` under `rounding`. Siblings share one node, if they ask in the graph's order."""
    if rounding is None:
        return x
    twin = next((user for user in x.users if unrounded(user) == (x, rounding) and user < before), None)
    return twin or insert(before, qc.round_activations.default, x, *rounding, type=type_of(x))


def unrounded(x: Node) -> tuple[Node, Rounding | None]:
    """The inverse of `rounded`."""
    if not is_call(x, qc.round_activations.default):
        return x, None
    source, *settings = args_of(x)
    return source, Rounding(*settings)
