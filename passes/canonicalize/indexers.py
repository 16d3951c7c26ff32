"""Find the indexer of sparse attention: a mask that shows each query the keys with its highest scores.

    scores = weights @ relu(c * q @ k')        mask = scatter(hidden, topk(masked(scores)).indices, shown)

A factor `c > 0` passes through the ReLU, and so joins the weights.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from qcompile.ir.nodes import args_of, arguments_of, insert, is_call, packet_of
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Size, TensorType, shape_of, type_of
from qcompile.passes.canonicalize.masks import HIDDEN, Mask, MaskKind
from qcompile.passes.canonicalize.rewriting import MUL, is_number
from qcompile.passes.canonicalize.views import transposed

_FILLS = {aten.ones: 1, aten.new_ones: 1, aten.ones_like: 1, aten.zeros: 0, aten.new_zeros: 0, aten.zeros_like: 0}


def ranking(mask: Mask, batch: Size, length: Size) -> tuple[Node, int] | None:
    """The scores `[B, L, L]` and the count, if `mask` shows the keys with that many highest scores, and no others."""
    node, kind = mask.node, mask.kind
    if shape_of(node) != (batch, 1, length, length) or (kind is not MaskKind.ADD and mask.fill * mask.factor > HIDDEN):
        return None
    while True:
        if is_call(node, aten.bitwise_not.default, aten.logical_not.default) and kind is not MaskKind.ADD:
            kind = MaskKind.SHOW if kind is MaskKind.HIDE else MaskKind.HIDE
        elif not (is_call(node, aten.unsqueeze.default) and args_of(node)[1] in (1, -3)):
            break
        node = args_of(node)[0]
    if not is_call(node, aten.scatter.value) or shape_of(node) != (batch, length, length):
        return None
    blank, axis, indices, value = args_of(node)
    is_full = packet_of(blank) in (aten.full, aten.new_full, aten.full_like)
    rest: Any = arguments_of(blank)["fill_value"] if is_full else _FILLS.get(packet_of(blank))
    if axis not in (-1, 2) or not is_number(rest) or not is_number(value):
        return None
    hides_rest = rest * mask.factor <= HIDDEN if kind is MaskKind.ADD else bool(rest) == (kind is MaskKind.HIDE)
    if not hides_rest or bool(value) != (kind is MaskKind.SHOW):
        return None

    while is_call(indices, aten._to_copy.default) and type_of(indices).dtype in (torch.int32, torch.int64):
        indices = args_of(indices)[0]
    if not is_call(indices, operator.getitem) or indices.args[1] != 1:
        return None
    if not is_call(top := indices.args[0], aten.topk.default):
        return None
    scores, size, axis, is_largest, _ = args_of(top)
    count = _count(size, length)
    return (scores, count) if count and is_largest and axis in (-1, 2) and shape_of(scores) == shape_of(node) else None


def _count(size: Any, length: Size) -> int | None:
    """Match a number, or `min(number, length)`."""
    for number, other in (size.args, size.args[::-1]) if is_call(size, torch.sym_min) else ():
        if is_call(other, aten.sym_size.int) and shape_of(args_of(other)[0])[args_of(other)[1]] == length:
            size = number
    return size if isinstance(size, int) else None


def top_keys(before: Node, scores: Node, padding: Node | None, count: int) -> Node | None:
    """Insert the op, if the unmasked `scores [B, L, L]` are an indexer's."""
    total = scores.args[0] if is_call(scores, *RESHAPES) and len(shape_of(scores)) == 3 else None
    if not is_call(total, aten.matmul.default):
        return None
    (batch, length, _), (weights, active) = shape_of(scores), args_of(total)
    if not is_call(active, qc.activation.default) or active.args[1] != "relu":
        return None
    products, factor = args_of(active)[0], 1.0
    while is_call(products, *MUL) and is_number(number := args_of(products)[1]):
        products, factor = args_of(products)[0], factor * number
    if factor <= 0 or not is_call(products, aten.matmul.default) or len(shape_of(products)) != 4:
        return None
    q, keys = args_of(products)
    heads, width = shape_of(q)[-2:]
    shapes = (batch, length, heads, width), (batch, 1, width, length), (batch, length, 1, heads)
    if tuple(map(shape_of, (q, keys, weights))) != shapes or not all(isinstance(x, int) for x in (heads, width)):
        return None
    weights = insert(before, aten.squeeze.dim, weights, 2, type=replace(type_of(weights), shape=shape_of(q)[:3]))
    if factor != 1:
        weights = insert(before, aten.mul.Tensor, weights, factor, type=type_of(weights))
    kind = TensorType((batch, 1, length, length), torch.bool)
    return insert(before, qc.top_keys.default, q, transposed(before, keys), weights, padding, None, count, type=kind)


def for_all_heads(before: Node, mask: Mask) -> Mask:
    """Give a mask of the scores `[B, L, L]` the axis of the heads, which attention's masks have."""
    shape = shape_of(mask.node)
    if len(shape) != 3:
        return mask
    kind = replace(type_of(mask.node), shape=(shape[0], 1, *shape[1:]))
    known = (x for x in mask.node.users if x.target is aten.unsqueeze.default and type_of(x) == kind)
    return replace(mask, node=next(known, None) or insert(before, aten.unsqueeze.default, mask.node, 1, type=kind))
