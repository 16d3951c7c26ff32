"""Move each norm's gain and shift into the linears that read it: `(n g + s) W' = n (W g)' + W s`.

Only a norm without them commutes with a rotation, so this runs for the streams that R1 will rotate, and no others.
"""

from torch.fx import Node

from qcompile.ir.basis import BasisStep, Kind
from qcompile.ir.nodes import args_of, layer_name, set_operand, weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Constant, Program, TensorType, constant_of, shape_of, type_of
from qcompile.passes.analysis import Change, linears_behind, spaces
from qcompile.passes.basis import change_inputs
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.passes.rotate_residual import is_stream, report_untying


def fold_norms(program: Program, recipe: Recipe) -> None:
    if Rotation.R1 not in recipe.rotations:
        return
    streams = [space for space in spaces(program, Change.ROTATION) if is_stream(space) and not space.pinned_by]
    for space in streams:
        report_untying(program, space)
    for norm in dict.fromkeys(norm for space in streams for norm in space.passes(qc.norm.default)):
        _, gain, shift, *_ = args_of(norm)
        parts = (Kind.SHIFT, shift), (Kind.MULTIPLY, gain)  # copied, since a basis outlives the source model
        steps = [BasisStep(kind, constant_of(part).float().clone()) for kind, part in parts if part]
        for linear in linears_behind(norm) or ():
            if shift:
                _add_to_bias(linear, constant_of(shift))
            for step in steps:
                change_inputs(linear, step)
        set_operand(norm, 1, None)
        set_operand(norm, 2, None)


def _add_to_bias(linear: Node, shift: Constant) -> None:
    weight, bias = constant_of(weight_of(linear)), args_of(linear)[2]
    old = bias and constant_of(bias)
    result = TensorType(shape_of(linear)[-1:], type_of(linear).dtype)
    new = Constant(result, lambda: weight.float() @ shift.float() + (old.float() if old else 0))
    set_operand(linear, 2, new, f"{layer_name(linear)}.bias")
