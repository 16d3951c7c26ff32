"""A shift by a few positions is a causal convolution with one tap, and a short grouped convolution is made of shifts.

In that form each has a state, so that a model that mixes a token with the ones just before it has a decode step.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qcompile.ir.nodes import args_of, insert, insert_constant, is_call, packet_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, constant_of, is_constant, shape_of, type_of
from qcompile.passes.canonicalize.recurrences import left_padding
from qcompile.passes.canonicalize.views import transposed

_MOST_TAPS = 4


def _delayed(before: Node, x: Node, count: int) -> Node:
    """Insert `x [B, L, C]`, moved `count` positions on, after zeros."""
    taps = F.one_hot(torch.zeros(shape_of(x)[2], dtype=torch.int64), count + 1).to(type_of(x).dtype)
    weight = insert_constant(before, "delay", Constant.of(taps))
    return insert(before, qc.causal_conv.default, x, weight, None, type=type_of(x))


def _is_zero(node: Node) -> bool:
    if node.target is aten.linear.default:
        return args_of(node)[2] is None and _is_zero(args_of(node)[0])
    return packet_of(node) in (aten.zeros, aten.new_zeros, aten.zeros_like)


def _shift(node: Node) -> Node | None:
    """Match `cat([zeros, x[:, :-n]], 1)`."""
    if node.target is not aten.cat.default or len(parts := args_of(node)[0]) != 2 or args_of(node)[1] not in (1, -2):
        return None
    if not (_is_zero(parts[0]) and is_call(parts[1], aten.slice.Tensor) and len(shape_of(node)) == 3):
        return None
    x, count = args_of(parts[1])[0], shape_of(parts[0])[1]
    is_shift = isinstance(count, int) and args_of(parts[1])[1:] in ((1, 0, -count, 1), (1, None, -count, 1))
    is_text = [isinstance(size, int) for size in shape_of(x)[1:]] == [False, True] and type_of(x) == type_of(node)
    fits = is_shift and is_text and type_of(x).dtype.is_floating_point and 0 < count < _MOST_TAPS
    return _delayed(node, x, count) if fits else None


def _plain_conv(node: object) -> tuple[Node, Node, Node | None, int] | None:
    """The input, weight, bias and groups of a batch's `conv1d` that has no padding, stride or dilation."""
    if not is_call(node, aten.conv1d.default) or len(shape_of(node)) != 3:
        return None
    x, weight, bias, *steps, groups = args_of(node)
    is_plain = list(map(list, steps)) == [[1], [0], [1]] and is_constant(weight) and (not bias or is_constant(bias))
    return (x, weight, bias, groups) if is_plain else None


def _grouped_conv(node: Node) -> Node | None:
    """Match a grouped `conv1d` of an input that is padded on the left, with perhaps a depthwise one between them."""
    if not (found := _plain_conv(node)) or found[3] == 1 or shape_of(found[1])[1] == 1:
        return None
    (x, weight, bias, groups), first = found, _plain_conv(found[0])
    outputs, inputs, taps = shape_of(weight)
    if first and shape_of(first[1])[:2] == (first[3], 1):
        x, taps = first[0], taps + shape_of(first[1])[2] - 1
    else:
        first = None
    if left_padding(x) != taps - 1 or taps > _MOST_TAPS:
        return None
    second = constant_of(weight)
    factors, shift = (constant_of(y) if y else None for y in (first[1:3] if first else (None, None)))

    def by_group(values: Tensor) -> Tensor:  # [C, ...] -> [outputs, inputs, ...], the channels that each output reads
        return values.unflatten(0, (groups, inputs)).repeat_interleave(outputs // groups, 0)

    def matrices() -> Tensor:  # two convolutions in a row are one, whose taps are the product of their polynomials
        value = second.float()
        if factors:
            terms = by_group(factors.float()[:, 0]).split(1, -1)
            value = torch.stack([F.pad(value * y, (i, len(terms) - 1 - i)) for i, y in enumerate(terms)]).sum(0)
        return value.mT.reshape(groups, -1, taps * inputs)

    rows = transposed(node, args_of(x)[0])
    kind, (*tokens, _) = type_of(rows), shape_of(rows)

    def call(target: object, *args: object, shape: tuple[int, ...]) -> Node:
        return insert(node, target, *args, type=replace(kind, shape=(*tokens, *shape)))

    shifted = [*(_delayed(node, rows, count) for count in range(taps - 1, 0, -1)), rows]
    parts = [call(aten.unflatten.int, y, 2, [groups, inputs], shape=(groups, inputs)) for y in shifted]
    stack = Constant(replace(second.type, shape=(groups, outputs // groups, taps * inputs)), matrices)
    operands = [call(aten.cat.default, parts, 3, shape=(groups, taps * inputs))]
    operands.append(insert_constant(node, weight.meta["name"], stack))
    y = call(aten.einsum.default, "blgi,goi->blgo", operands, shape=(groups, outputs // groups))
    y = call(aten.flatten.using_ints, y, 2, shape=(outputs,))
    if bias or shift:
        total = constant_of(bias).float() if bias else torch.zeros(outputs)
        total = total + (second.float().sum(2) * by_group(shift.float())).sum(1) if shift else total
        y = call(aten.add.Tensor, y, insert_constant(node, "bias", Constant.of(total, kind.dtype)), shape=(outputs,))
    return transposed(node, y)


RULES = (_shift, _grouped_conv)
