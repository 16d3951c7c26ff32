"""Both ways to write RoPE on the halves of a head become `qcompile::rope`."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from qcompile.ir.nodes import args_of, either_order, insert, is_call
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.rewriting import ADD, MUL


def _on_the_whole(node: Node) -> Node | None:
    """Match `x * cos + cat([-high, low]) * sin`, where `low` and `high` are the halves of `x`."""
    for straight, crossed in either_order(node, ADD):
        for x, cos in either_order(straight, MUL):
            for swapped, sin in either_order(crossed, MUL):
                if all(map(is_tensor, (x, cos, sin))) and shape_of(x) == shape_of(node) and _is_swapped(swapped, x):
                    return insert(node, qc.rope.default, x, cos, sin, type=type_of(node))
    return None


def _by_halves(node: Node) -> Node | None:
    """Match `cat([low * cos - high * sin, high * cos + low * sin])`."""
    if not (parts := _joined(node)) or not is_call(parts[0], aten.sub.Tensor) or args_of(parts[0])[2] != 1:
        return None
    sums = {(a, b) for x, y in either_order(parts[1], ADD) for a in either_order(x, MUL) for b in either_order(y, MUL)}
    for low, cos in either_order(parts[0].args[0], MUL):
        for high, sin in either_order(parts[0].args[1], MUL):
            if ((high, cos), (low, sin)) not in sums or not (x := _whole(low, high)) or type_of(x) != type_of(node):
                continue
            if all(is_tensor(angle) and shape_of(angle)[-1:] == shape_of(low)[-1:] for angle in (cos, sin)):
                return insert(node, qc.rope.default, x, _twice(node, cos), _twice(node, sin), type=type_of(node))
    return None


def _twice(before: Node, angle: Node) -> Node:
    """Repeat the last axis, ahead of any new axes, so that all layers can share the result."""
    *leading, width = shape_of(angle)
    doubled = replace(type_of(angle), shape=(*leading, 2 * width))
    if is_call(angle, aten.unsqueeze.default) and 0 <= args_of(angle)[1] < len(leading):
        return insert(before, angle.target, _twice(before, args_of(angle)[0]), args_of(angle)[1], type=doubled)
    return insert(before, aten.cat.default, [angle, angle], -1, type=doubled)


def _joined(node: object) -> list[Node] | None:
    """The two parts of a concatenation along the last axis."""
    if not is_call(node, aten.cat.default):
        return None
    parts, axis = args_of(node)
    return parts if len(parts) == 2 and axis in (-1, len(shape_of(node)) - 1) else None


def _whole(low: Any, high: Any) -> Node | None:
    """The tensor whose last axis has these halves."""
    if not (is_call(low, aten.slice.Tensor) and is_call(high, aten.slice.Tensor)):
        return None
    x = args_of(low)[0]
    if not isinstance(width := shape_of(x)[-1], int) or width % 2:
        return None
    last = len(shape_of(x)) - 1
    return x if (low.args, high.args) == ((x, last, 0, width // 2), (x, last, width // 2, width)) else None


def _is_swapped(node: Node, x: Node) -> bool:
    parts = _joined(node)
    return parts is not None and is_call(parts[0], aten.neg.default) and _whole(parts[1], parts[0].args[0]) is x


RULES = (_on_the_whole, _by_halves)
