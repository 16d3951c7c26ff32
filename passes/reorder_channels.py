"""Remove the permutations that act-order left on linears' inputs: `(x W')[order] = x W[order]'`.

A permutation that is its space's only reader is folded into the rows of the space's writers. Any other becomes the
order in which the linears load their input, which `fuse` joins with the norm or Hadamard before them.
"""

from qcompile.ir.basis import BasisStep, Kind
from qcompile.ir.nodes import args_of, insert_constant, order_of, remove_dead, replace_node
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Program, constant_of, shape_of
from qcompile.passes.analysis import Change, Space, spaces
from qcompile.passes.basis import change_writer
from qcompile.passes.recipe import Recipe


def reorder_channels(program: Program, recipe: Recipe) -> None:
    if not program.find(qc.permute_channels.default):
        return
    counts = program.report.permutations
    for space in () if recipe.self_contained else filter(_folds, spaces(program, Change.PERMUTATION)):
        _fold(space)
        counts["folded"] += 1
    for node in program.find(qc.permute_channels.default):
        x, order = args_of(node)
        for user in [user for user in node.users if user.target is qc.linear.default and not order_of(user)]:
            user.update_arg(0, x)
            user.update_arg(3, insert_constant(user, order.meta["name"], constant_of(order)))
        # A linear's kernel takes in the rounding before it, and then the permutation before that.
        is_fused = all(user.target is qc.round_activations.default for user in node.users)
        counts["fused" if is_fused else "standalone"] += 1
    remove_dead(program.graph)


def _folds(space: Space) -> bool:
    node = space.readers[0].node
    if space.pinned_by or len(space.readers) != 1 or node.target is not qc.permute_channels.default:
        return False
    return space.width == shape_of(node)[-1] and all(p.node.target is not aten.embedding.default for p in space.writers)


def _fold(space: Space) -> None:
    (reader,) = space.readers
    x, order = args_of(reader.node)
    places = reader.index.flatten()
    sources = places.argsort()[constant_of(order).load()[places]]  # the channel whose values each channel takes
    for port in space.writers:
        change_writer(port, BasisStep(Kind.PERMUTE, sources))
    replace_node(reader.node, x)
