"""Scale each linear's input channels so that its weight quantizes better, as AWQ does.

`x W' = (x / s) (W s)'` for any positive `s`. The division is folded into the layers that write `x`.
"""

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.algorithms.awq import Reader, balanced_scales, searched_scales, solver_scales
from qcompile.algorithms.grid import Grid
from qcompile.calibration.walk import float_linears, input_moments, siblings
from qcompile.ir.basis import BasisStep, Kind
from qcompile.ir.nodes import args_of, describe, insert, insert_constant, is_call, layer_name, weight_of
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import SCALING, Constant, Program, constant_of, shape_of, type_of
from qcompile.passes.analysis import Change, Port, Space, spaces
from qcompile.passes.basis import change_reader, change_writer
from qcompile.passes.layer_grids import untransformed
from qcompile.passes.recipe import Method, Recipe, Rotation


def scale_channels(program: Program, recipe: Recipe) -> None:
    if not recipe.scale:
        return
    heads = untransformed(program, recipe)
    moments = {linear: recipe.context.moments.get(layer_name(linear)) for linear in float_linears(program)}
    if recipe.context.batches and (program.basis_changes["R1"] or not recipe.context.moments):
        moments |= input_moments(program, recipe.context.batches, recipe.context.device, recipe.context.journal.ranks)
    if recipe.self_contained:
        for x, linears in siblings(node for node in moments if node not in heads).items():
            if any(recipe.scheme_for(layer_name(linear)) for linear in linears) or not recipe.scheme:
                _scale_input(x, linears, moments, recipe)
                program.record(SCALING)
        return
    blocked: dict[object, list[tuple[str, Node]]] = {}  # by the op that pins them, for one line of the report each
    # Go from the last space to the first, so that a layer's rows are scaled before its columns' scales are chosen.
    for space in reversed(spaces(program, Change.SCALE)):
        names = [layer_name(port.node) for port in space.readers if port.node not in heads]
        if not any(map(recipe.scheme_for, names)) and (recipe.scheme or not names):
            continue
        if space.pinned_by:
            blocked.setdefault(space.pinned_by.target, []).append((names[0], space.pinned_by))
            continue
        if Rotation.R2 in recipe.rotations and space.passes(qc.attention.default) and _has_bare_norm(space):
            program.report.skip(f"scaling the input of {names[0]}", "a gain on the values' norm would keep R2 out")
            continue
        if not recipe.adds_gains and _has_bare_norm(space):
            program.report.skip(f"scaling the input of {names[0]}", "the target has no parameter for its norm's gain")
            continue
        _scale(space, _scales(space, moments, recipe).view(space.blocks, 1, space.width))
        program.record(SCALING)
    for *others, (name, pin) in blocked.values():
        more = f" and {len(others)} like it" if others else ""
        program.report.skip(f"scaling the input of {name}{more}", f"no scale folds into {describe(pin)}")


def _has_bare_norm(space: Space) -> bool:
    return any(is_call(port.node, qc.norm.default) and not any(args_of(port.node)[1:3]) for port in space.writers)


def _scale(space: Space, scales: Tensor) -> None:
    for port in space.writers:
        change_writer(port, BasisStep(Kind.DIVIDE, scales))
    for port in space.readers:
        change_reader(port, BasisStep(Kind.MULTIPLY, scales))


def _scale_input(x: Node, linears: list[Node], moments: dict[Node, Tensor | None], recipe: Recipe) -> None:
    width = shape_of(x)[-1]
    space = Space(1, width, readers=[Port(linear, torch.arange(width).view(1, 1, -1)) for linear in linears])
    inverse = _scales(space, moments, recipe).reciprocal().to(type_of(x).dtype)
    _scale(space, inverse.float().reciprocal())
    factors = insert_constant(linears[0], "scales", Constant.of(inverse))
    scaled = insert(linears[0], aten.mul.Tensor, x, factors, type=type_of(x))
    scaled.meta["is_scaling"] = True
    for linear in linears:
        linear.update_arg(0, scaled)


def _scales(space: Space, moments: dict[Node, Tensor | None], recipe: Recipe) -> Tensor:
    if recipe.context.is_dry:
        return torch.linspace(0.5, 2, space.blocks * space.width)
    readers = [_reader(port, moments.get(port.node)) for port in space.readers]
    scheme = recipe.scheme_for(layer_name(space.readers[0].node))
    if recipe.method is Method.AWQ and scheme and not recipe.rotations:
        return searched_scales(readers, Grid(scheme.bits, scheme.group_size, scheme.symmetric, integer_zeros=True))
    is_rotated = Rotation.ONLINE in recipe.rotations and Rotation.R1 not in recipe.rotations  # R1 comes before scales
    # Activations with as few bits as the weights need their own outliers scaled down, which `balanced_scales` does.
    if recipe.method is Method.GPTQ and is_rotated and scheme and scheme.activation_bits > scheme.bits:
        return solver_scales(readers)
    return balanced_scales(readers)


def _reader(port: Port, moments: Tensor | None) -> Reader:
    blocks, copies, width = port.index.shape
    columns, order = port.index.flatten().sort()
    channels = torch.arange(blocks * width).view(blocks, 1, width).expand(-1, copies, -1).flatten()[order]
    moments = _presumed_moments(args_of(port.node)[0]) if moments is None else moments
    return Reader(constant_of(weight_of(port.node)).float().flatten(0, -2)[:, columns], moments[columns], channels)


def _presumed_moments(x: Node) -> Tensor:
    """Estimate `E[x^2]` without data, from the gain and shift of the norm that made `x`, or else as all ones."""
    while is_call(x, *RESHAPES) and shape_of(args_of(x)[0])[-1:] == shape_of(x)[-1:]:
        x = args_of(x)[0]
    gain, shift = args_of(x)[1:3] if is_call(x, qc.norm.default) else (None, None)
    moments = constant_of(gain).float().square() if gain else torch.ones(shape_of(x)[-1])
    return moments + constant_of(shift).float().square() if shift else moments
