"""R3, which prepares keys for a rounded cache: `(q H) (k H)' = q k'` for an orthogonal `H`."""

from qcompile.ir.nodes import args_of, insert, shape_of, type_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.passes.recipe import Recipe, Rotation


def rotate_keys(program: Program, recipe: Recipe) -> None:
    """R3 stands after RoPE, so no weight can take it in."""
    if Rotation.R3 not in recipe.rotations:
        return
    for node in (attentions := program.find(qc.attention.default)):
        for position, x in enumerate(args_of(node)[:2]):
            block = 1 << shape_of(x)[-1].bit_length() - 1
            node.update_arg(position, insert(node, qc.hadamard.default, x, block, type=type_of(x)))
        program.record("R3")
    if not attentions:
        program.report.skip("R3", "the graph has no attention that qcompile recognises")
