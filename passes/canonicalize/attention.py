"""Rotary positions and attention, fused or written out, become ops that state their scale, window and soft cap."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from qcompile.ir.nodes import args_of, insert, is_call
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Program, TensorType, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.linears import MATMULS
from qcompile.passes.canonicalize.masks import HIDDEN, Mask, MaskKind, Pattern, classify
from qcompile.passes.canonicalize.rewriting import ADD, DIV, MUL, either_order, is_number
from qcompile.passes.canonicalize.views import transposed

_SOFTMAX = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)


def rope(node: Node) -> Node | None:
    """Match `x * cos + cat([-high, low]) * sin`, where `low` and `high` are the halves of `x`."""
    for straight, crossed in either_order(node, ADD):
        for x, cos in either_order(straight, MUL):
            for swapped, sin in either_order(crossed, MUL):
                if all(map(is_tensor, (x, cos, sin))) and shape_of(x) == shape_of(node) and _is_swapped(swapped, x):
                    return insert(node, qc.rope.default, x, cos, sin, type=type_of(node))
    return None


def _is_swapped(node: Node, x: Node) -> bool:
    if not is_call(node, aten.cat.default) or not isinstance(width := shape_of(x)[-1], int) or width % 2:
        return False
    (parts, axis), last = args_of(node), len(shape_of(x)) - 1
    if len(parts) != 2 or axis not in (-1, last) or not is_call(parts[0], aten.neg.default):
        return False
    halves = [half.args if is_call(half, aten.slice.Tensor) else None for half in (parts[1], parts[0].args[0])]
    return halves == [(x, last, 0, width // 2), (x, last, width // 2, width)]


@dataclass
class _Match:
    q: Node
    k: Node
    v: Node
    scale: float
    masks: tuple[Mask, ...]
    causal: bool = False
    softcap: float = 0.0


@dataclass
class Matcher:
    """The rule for attention. It caches each mask's pattern, since layers share their masks."""

    program: Program
    patterns: dict[tuple[Mask, ...], Pattern | None] = field(default_factory=dict)

    def __call__(self, node: Node) -> Node | None:
        found = _fused(node) or _written_out(node)
        if found is None or not _has_heads(found):
            return None
        q, k, v = found.q, found.k, found.v
        pattern = self._pattern(found)
        mask = None if pattern else _explicit(node, found.masks)
        pattern = pattern or Pattern()
        flags = float(found.scale), found.causal or pattern.causal, pattern.window, float(found.softcap)
        return insert(node, qc.attention.default, q, k, v, pattern.padding, mask, *flags, type=type_of(node))

    def _pattern(self, found: _Match) -> Pattern | None:
        length = shape_of(found.q)[2]
        if not found.masks or length != shape_of(found.k)[2]:
            return None
        if found.masks not in self.patterns:
            self.patterns[found.masks] = classify(self.program, found.masks, length)
        return self.patterns[found.masks]


def _has_heads(found: _Match) -> bool:
    q, k, v = map(shape_of, (found.q, found.k, found.v))
    if not (len(q) == len(k) == len(v) == 4 and all(isinstance(size, int) for size in (q[1], k[1], q[3], v[3]))):
        return False
    same_dtype = type_of(found.q).dtype == type_of(found.k).dtype == type_of(found.v).dtype
    return same_dtype and q[0] == k[0] and k[:3] == v[:3] and q[1] % k[1] == 0


def _fused(node: Node) -> _Match | None:
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    q, k, v, mask, dropout, causal, scale, _ = args_of(node)
    # This op aligns a causal mask to the first key, and ours to the last.
    if dropout or (causal and shape_of(q)[-2] != shape_of(k)[-2]) or not isinstance(shape_of(q)[-1], int):
        return None
    masks = () if mask is None else (Mask(mask, MaskKind.SHOW if type_of(mask).dtype == torch.bool else MaskKind.ADD),)
    return _Match(q, k, v, shape_of(q)[-1] ** -0.5 if scale is None else scale, masks, causal)


def _written_out(node: Node) -> _Match | None:
    """Match `softmax(mask(b * tanh(a * q @ k'))) @ v`. The masks, the `tanh` and the factors may be missing."""
    if node.target not in MATMULS:
        return None
    weights, v = args_of(node)
    if not is_call(softmax := _uncast(weights), *_SOFTMAX) or softmax.args[1] not in (-1, 3):
        return None
    scores, masks = _uncast(args_of(softmax)[0]), []
    while peeled := _masked(scores):
        scores = _uncast(peeled[0])
        masks.append(peeled[1])
    scores, outer = _scaled(scores)
    inner, softcap = 1.0, 0.0
    if is_call(scores, aten.tanh.default):
        (scores, inner), softcap = _scaled(args_of(scores)[0]), outer
    if not is_call(scores, *MATMULS) or shape_of(scores) != shape_of(softmax) or len(shape_of(scores)) != 4:
        return None
    q, keys = args_of(scores)
    if len(shape_of(keys)) != 4 or outer * inner <= 0 or softcap < 0:
        return None
    return _Match(q, transposed(node, keys), v, outer * inner, tuple(masks), softcap=softcap)


def _uncast(node: Node) -> Node:
    while is_call(node, aten._to_copy.default) and type_of(args_of(node)[0]).dtype.is_floating_point:
        node = args_of(node)[0]
    return node


def _scaled(node: Node) -> tuple[Node, float]:
    """Strip scalar factors from `node`. Returns what is left, and their product."""
    factor = 1.0
    while is_call(node := _uncast(node), *MUL, *DIV) and is_number(value := args_of(node)[1]) and value:
        factor *= value if node.target in MUL else 1 / value
        node = args_of(node)[0]
    return node, factor


def _is_scores(node: Any) -> bool:
    while is_tensor(node) and (peeled := _masked(node := _scaled(node)[0])):
        node = peeled[0]
    return is_call(node, *MATMULS, aten.tanh.default)


def _masked(node: Node) -> tuple[Node, Mask] | None:
    for scores, mask in either_order(node, ADD):
        if is_tensor(mask) and _is_scores(scores):
            return scores, Mask(mask, MaskKind.ADD)
    if node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        (scores, condition, fill), kind = args_of(node), MaskKind.HIDE
    elif node.target in (aten.where.self, aten.where.ScalarOther):
        (condition, scores, fill), kind = args_of(node), MaskKind.SHOW
    else:
        return None
    if is_constant(fill) and constant_of(fill).numel == 1:
        fill = constant_of(fill).load().item()
    return (scores, Mask(condition, kind, fill)) if is_number(fill) and fill <= HIDDEN else None


def grouped_heads(node: Node) -> Node | None:
    """Drop an explicit repeat of key and value heads, since the attention op groups heads by itself."""
    if node.target is not qc.attention.default:
        return None
    q, k, v, *rest = args_of(node)
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys is k or shape_of(keys)[1] != shape_of(values)[1]:
        return None
    return insert(node, qc.attention.default, q, keys, values, *rest, type=type_of(node))


def _unrepeated(x: Node) -> Node:
    """The key or value heads of which `x` repeats each one in turn."""
    batch, _, length, width = shape_of(x)
    source = x
    if is_call(x, aten.repeat_interleave.self_int) and args_of(x)[2] in (1, -3):
        return args_of(x)[0]
    if is_call(x, *RESHAPES) and is_call(spread := x.args[0], aten.expand.default) and len(shape_of(spread)) == 5:
        single = args_of(spread)[0]
        if is_call(single, *RESHAPES) and shape_of(single) == (batch, shape_of(spread)[1], 1, length, width):
            source = args_of(single)[0]
            return source if shape_of(source) == (batch, shape_of(spread)[1], length, width) else x
    if is_call(x, aten.expand.default):
        source = args_of(x)[0]
    return source if shape_of(source) == (batch, 1, length, width) else x


def _explicit(before: Node, masks: tuple[Mask, ...]) -> Node | None:
    """Combine masks that follow no known pattern into one operand."""
    if len(masks) == 1 and masks[0].kind is MaskKind.SHOW and masks[0].fill == -torch.inf:
        return masks[0].node
    total = None
    for mask in masks:
        term = mask.node
        if mask.kind is not MaskKind.ADD:
            values = (0.0, mask.fill) if mask.kind is MaskKind.SHOW else (mask.fill, 0.0)
            term = insert(before, aten.where.Scalar, term, *values, type=TensorType(shape_of(term), torch.float32))
        if total is not None:
            rank = max(len(shape_of(term)), len(shape_of(total)))
            shapes = ((1,) * (rank - len(shape_of(x))) + shape_of(x) for x in (term, total))
            shape = tuple(b if a == 1 else a for a, b in zip(*shapes, strict=True))
            dtype = torch.promote_types(type_of(term).dtype, type_of(total).dtype)
            term = insert(before, aten.add.Tensor, total, term, type=TensorType(shape, dtype))
        total = term
    return total
