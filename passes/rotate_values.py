"""R2: rotate each head's values by one orthogonal `R`, folded into the value and output projections.

Attention mixes positions and not channels, so `softmax(s) (v R) = (softmax(s) v) R`.
"""

import torch

from qcompile.ir.nodes import describe
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.passes.analysis import Change, spaces
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.passes.rotate_residual import obstacle, rotate


def rotate_values(program: Program, recipe: Recipe) -> None:
    if Rotation.R2 not in recipe.rotations or recipe.self_contained:
        return
    generator = torch.Generator().manual_seed(recipe.seed + 1)
    unread = dict.fromkeys(program.find(qc.attention.default), "no linear reads its result as it is")
    if not unread:
        program.report.skip("R2", "the graph has no attention that qcompile recognises")
    for space in spaces(program, Change.ROTATION):
        if not (attentions := space.passes(qc.attention.default)):
            continue
        if why := obstacle(space):
            unread |= dict.fromkeys(attentions, why)
            continue
        rotate(program, recipe, space, Rotation.R2, generator)
        unread = {node: why for node, why in unread.items() if node not in attentions}
    for node, why in unread.items():
        program.report.skip(f"R2 at {describe(node)}", why)
