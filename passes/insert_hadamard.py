"""Rotate a linear's input at run time, where no rotation can be folded: `x W' = (x H) (W H)'` for a Hadamard `H`.

R4 is for an input that comes from a nonlinearity. "online" is for the other inputs that neither R1 nor R2 reaches,
which in most models are the norms' outputs.
"""

from torch.fx import Node

from qcompile.calibration.walk import float_linears, siblings
from qcompile.ir.basis import BasisStep, Kind
from qcompile.ir.nodes import insert, is_pointwise, layer_name
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, shape_of, type_of
from qcompile.passes.analysis import Change, Space, spaces
from qcompile.passes.basis import change_inputs
from qcompile.passes.layer_grids import untransformed
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.passes.rotate_residual import is_stream

_PLACES = {
    Rotation.R2: "reads an attention that qcompile recognises",
    Rotation.R4: "follows a nonlinearity",
    Rotation.ONLINE: "is left that another rotation does not cover",
}


def insert_hadamard(program: Program, recipe: Recipe) -> None:
    wanted = recipe.rotations & {Rotation.R4, Rotation.ONLINE, *([Rotation.R2] if recipe.self_contained else [])}
    if not wanted:
        return
    kinds = {port.node: _kind(space, program) for space in spaces(program, Change.ROTATION) for port in space.readers}
    heads = untransformed(program, recipe)
    for x, linears in siblings(node for node in float_linears(program) if node not in heads).items():
        linears = [linear for linear in linears if kinds.get(linear) in wanted]
        is_ignored = all(recipe.scheme and not recipe.scheme_for(layer_name(linear)) for linear in linears)
        if not is_ignored and shape_of(x)[-1] > 1:
            kind = (kinds[linears[0]] or Rotation.ONLINE).value
            _insert(x, linears, recipe.hadamard_block).meta["rotation"] = kind
            program.record(kind)
    for rotation in sorted(wanted, key=lambda rotation: rotation.value):
        if not program.basis_changes[rotation.value]:
            program.report.skip(rotation.value, f"no linear to be quantized {_PLACES[rotation]}")


def _kind(space: Space, program: Program) -> Rotation | None:
    if space.passes(qc.attention.default):
        return Rotation.R2
    if not space.pinned_by:
        return None if is_stream(space) and program.basis_changes["R1"] else Rotation.ONLINE
    return Rotation.R4 if is_pointwise(space.pinned_by) and not is_stream(space) else Rotation.ONLINE


def _insert(x: Node, linears: list[Node], block: int) -> Node:
    rotated = insert(linears[0], qc.hadamard.default, x, block, type=type_of(x))
    for linear in linears:
        linear.update_arg(0, rotated)
        change_inputs(linear, BasisStep(Kind.HADAMARD, block))
    return rotated
