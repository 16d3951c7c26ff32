"""R1: rotate a residual stream by one orthogonal `R`, folded into every layer that writes or reads the stream.

`rmsnorm(x R) = rmsnorm(x) R`, and `(x R) (W R)' = x W'`. The same holds for LayerNorm if `R` keeps the all-ones vector.
"""

import torch

from qcompile.algorithms.cayley import DenseRotation
from qcompile.algorithms.hadamard import RandomRotation
from qcompile.ir.nodes import args_of, describe, is_layer, is_pointwise, layer_name, weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, constant_of
from qcompile.passes.analysis import Change, Space, spaces
from qcompile.passes.basis import Transform, change_reader, change_writer
from qcompile.passes.recipe import Recipe, Rotation

_REPORTED = 3


def is_stream(space: Space) -> bool:
    """Whether a space is normalised, summed into or read at several depths, as a residual stream is."""
    depths = {port.node.args[0] for port in space.readers}
    is_gated = not space.writers and space.pinned_by is not None and is_pointwise(space.pinned_by)  # as Mamba's output
    is_shared = len(space.writers) > 1 or len(depths) > 1 or (bool(space.through) and not is_gated)
    return is_shared and not space.passes(qc.attention.default)


def rotate(program: Program, recipe: Recipe, space: Space, kind: Rotation, generator: torch.Generator) -> None:
    centred = any(args_of(norm)[4] for norm in space.passes(qc.norm.default))
    rotation: Transform = RandomRotation.of(space.width, generator, keep_ones=centred)
    if recipe.matrices is not None:
        if (key := (kind, program.basis_changes[kind.value])) not in recipe.matrices:
            recipe.matrices[key] = DenseRotation.of(rotation, space.width, keep_ones=centred)
        rotation = dense = recipe.matrices[key]
        if recipe.spaces is not None:
            recipe.spaces[dense] = space
    program.record(kind.value)
    for port in space.writers:
        change_writer(port, rotation)
    for port in space.readers:
        change_reader(port, rotation)


def obstacle(space: Space) -> str | None:
    """The reason that a space cannot be rotated, or `None` if it can."""
    if space.pinned_by:
        return f"it is pinned by {describe(space.pinned_by)}, which no rotation can pass"
    if space.width == 1:
        return "each of its channels is treated differently"
    gained = [norm for norm in space.passes(qc.norm.default) if any(args_of(norm)[1:3])]
    return f"{describe(gained[0])} still has its gain" if gained else None


def rotate_residual(program: Program, recipe: Recipe) -> None:
    if Rotation.R1 not in recipe.rotations:
        return
    generator, found = torch.Generator().manual_seed(recipe.seed), spaces(program, Change.ROTATION)
    streams = [space for space in found if is_stream(space)]
    for space in streams:
        if not obstacle(space):
            report_untying(program, space)
            rotate(program, recipe, space, Rotation.R1, generator)
    # Where each norm cuts the stream, as in a post-norm model, the pieces are what is left to report.
    pieces = [space for space in found if space.pinned_by and space.pinned_by.target is qc.norm.default]
    for space in [space for space in streams or pieces if obstacle(space)][:_REPORTED]:
        program.report.skip(f"R1 on the stream that {layer_name(space.readers[0].node)} reads", obstacle(space) or "")
    if not streams and not pieces:
        program.report.skip("R1", "the graph has no residual stream")


def report_untying(program: Program, space: Space) -> None:
    tables = {constant_of(weight_of(port.node)): port.node for port in space.writers if is_layer(port.node)}
    for port in space.readers:
        if table := tables.get(constant_of(weight_of(port.node))):
            tie = f"the tie between {layer_name(table)} and {layer_name(port.node)}"
            program.report.skip(tie, "R1 gives each a weight of its own; 'online' in its place would keep one")
