"""Change the basis of a space, by deriving new constants for its writers and its readers."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.adapter import LowRank
from qcompile.ir.basis import Basis, BasisStep, Kind
from qcompile.ir.nodes import args_of, bias_of, map_operand, set_operand, weight_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, constant_of, is_constant, shape_of
from qcompile.passes.analysis import Port

Transform = Callable[[Tensor], Tensor]
"""Maps `[..., blocks, copies, width]` to the same shape. Adapters can follow one that has `steps`, like `BasisStep`."""

_CHUNK = 1 << 20  # elements that are changed at a time, so that a large weight has no large temporaries


def along(axis: int, index: Tensor, transform: Transform) -> Transform:
    """Make a function that applies `transform` to the channels of a tensor that lie at `index` along `axis`."""
    is_whole = torch.equal(index.flatten(), torch.arange(index.numel()))

    def on_rows(rows: Tensor) -> Tensor:
        if is_whole and index.numel() == rows.shape[-1]:
            return transform(rows.unflatten(-1, index.shape)).flatten(-3)
        result = rows.clone()
        result[..., index] = transform(rows[..., index])
        return result

    def apply(value: Tensor) -> Tensor:
        rows = value.movedim(axis, -1)
        if value.ndim != 2 or value.numel() <= _CHUNK or torch.is_grad_enabled():
            return on_rows(rows).movedim(-1, axis).contiguous()
        result, step = value.new_empty(value.shape), -(-_CHUNK // rows.shape[1])
        for chunk, place in zip(rows.split(step), result.movedim(axis, -1).split(step), strict=True):
            place.copy_(on_rows(chunk))
        return result

    return apply


def change_reader(port: Port, transform: Transform) -> None:
    map_operand(port.node, 1, along(1, port.index, transform), _extended(port, transform, "inputs"))


def change_inputs(layer: Node, step: BasisStep) -> None:
    """Apply `step` to each whole row of a layer's weight."""
    basis = constant_of(weight_of(layer)).basis
    map_operand(layer, 1, step, basis and basis.then(inputs=(step,)))


def change_writer(port: Port, transform: Transform) -> None:
    node, first, last = port.node, along(0, port.index, transform), along(-1, port.index, transform)
    if is_constant(node):
        node.meta["constant"] = constant_of(node).map(last)
    elif node.target is aten.embedding.default:
        map_operand(node, 0, last)
    elif node.target is qc.norm.default:
        _, gain, shift, *_ = args_of(node)  # float32 from here on: rounding a gain again would undo part of the change
        gains = constant_of(gain).float() if gain else torch.ones(shape_of(node)[-1])
        set_operand(node, 1, Constant.of(first(gains)), f"{node.name}.gain")
        set_operand(node, 2, shift and Constant.of(first(constant_of(shift).float())))
    else:
        weight, basis = constant_of(args_of(node)[1]), _extended(port, transform, "outputs")
        if weight.format:  # only a permutation reaches a packed weight
            rows = first(torch.arange(weight.format.rows))
            set_operand(node, 1, replace(weight, load=lambda: weight.load()[rows], basis=basis))
        else:
            map_operand(node, 1, first, basis)
        if bias_of(node):
            map_operand(node, 2, first)


def _extended(port: Port, transform: Transform, side: str) -> Basis | None:
    """The basis that a layer's weight has once `transform` has changed that `side` of it."""
    basis, steps = constant_of(weight_of(port.node)).basis, getattr(transform, "steps", None)
    return basis.then(**{side: tuple(replace(x, index=port.index) for x in steps)}) if basis and steps else None


def moved(update: LowRank, basis: Basis) -> LowRank:
    """Take an update of the source's weight into `basis`: `P (W + B A) Q = P W Q + (P B) (A Q)`."""

    def applied(step: BasisStep, rows: Tensor) -> Tensor:
        return step(rows) if step.index is None else along(-1, step.index, step)(rows)

    down, up, offset = update.down, update.up.T, update.offset
    for step in basis.inputs:
        offset = offset + down @ step.operand if step.kind is Kind.SHIFT else offset
        down = applied(step, down)
    for step in basis.outputs:
        up = applied(step, up)
    return LowRank(down, up.T, offset)
