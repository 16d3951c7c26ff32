"""R3: rotate queries and keys by a Hadamard matrix `H`, to spread the keys' outliers before the cache is rounded.

`H` is orthogonal, so `(q H) (k H)' = q k'`. It comes after RoPE, so it cannot be folded into a weight.
"""

from torch.fx import Node

from qcompile.ir.nodes import args_of, describe, insert
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, shape_of, type_of
from qcompile.passes.absorb_latents import latent_of
from qcompile.passes.recipe import Recipe, Rotation


def rotate_keys(program: Program, recipe: Recipe) -> None:
    if Rotation.R3 not in recipe.rotations:
        return
    rotated: dict[Node, Node] = {}  # layers that share keys go on sharing them, and so share a cache
    for node in (attentions := program.find(qc.attention.default)):
        if latent_of(program, node):
            program.report.skip(f"R3 at {describe(node)}", "its cache holds a latent, and no keys")
            continue
        for position, x in enumerate(args_of(node)[:2]):
            if x not in rotated:
                block = 1 << shape_of(x)[-1].bit_length() - 1
                rotated[x] = insert(node, qc.hadamard.default, x, block, type=type_of(x))
            node.update_arg(position, rotated[x])
        program.record("R3")
    if not attentions:
        program.report.skip("R3", "the graph has no attention that qcompile recognises")
