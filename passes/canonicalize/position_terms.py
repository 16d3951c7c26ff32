"""Recognise the terms that a causal attention adds to its scores for each key's position: ALiBi, and T5's biases.

As with masks, the nodes that build a term are run, and the result is compared with each meaning. Only ops that behave
alike at every length may be among them.
"""

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.interpreter import Placement, evaluate
from qcompile.ir.nodes import (
    args_of,
    insert,
    insert_constant,
    is_call,
    is_pointwise,
    permuted,
    reachable,
    tensor_inputs,
)
from qcompile.ir.ops import RESHAPES, aten
from qcompile.ir.program import Constant, Program, Size, TensorType, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.masks import probe_inputs, probe_padding

_VIEWS = (*RESHAPES, aten.permute.default, aten.expand.default)
_LINEAR = (aten.cumsum.default, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default)
_FILLS = (aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
_LENGTHS = (2048, 48)  # for a term of the keys alone
_SIDE = 256  # for a term of queries and keys, whose square has room for 65,536 distances


def slopes_of(program: Program, term: Node, padding: Node | None, heads: int, length: Size) -> Tensor | None:
    """The `slopes`, if `term` is ALiBi: for each head, a multiple of the count of real tokens up to the key."""
    mask = padding if program.signature.language_model else None  # no other input holds only ones and zeros
    nodes = [x for x in reachable([term], tensor_inputs) if not is_constant(x) and x is not mask]
    allowed = (*_VIEWS, *_LINEAR, aten._to_copy.default, aten.arange.default)
    if shape_of(term)[-2:] != (1, length) or any(x.target not in allowed for x in nodes):
        return None
    slopes = None  # those at the first length, which must hold at the other
    for size in [length] if isinstance(length, int) else _LENGTHS:
        real = probe_padding(size, padding)
        try:
            value = evaluate(term, probe_inputs(program, {length: size}, padding, real), Placement.in_float32(program))
            value = value.expand(2, heads, 1, size)[:, :, 0].double()
        except (RuntimeError, IndexError):
            return None  # some size is not free
        slopes = (value[0, :, -1] - value[0, :, 0]) / max(1, size - 1) if slopes is None else slopes
        rest = value - slopes[:, None] * real.cumsum(1)[:, None]  # softmax ignores whatever all keys have in common
        error = (rest - rest[..., -1:]).where(real[:, None], 0).abs()
        if not (error <= 1e-6 * value.abs().amax(-1, keepdim=True)).all():
            return None
    return None if slopes is None else slopes.float()


def biases_of(program: Program, term: Node, heads: int, length: Size, before: Node) -> Node | None:
    """Insert the `biases`, if `term` comes from a table, and is a function of the head and the distance alone."""
    if (ramp := _ramp(program, term, heads, length)) is not None:
        return insert_constant(before, "biases", Constant.of((ramp - ramp[:, -1:]).flip(1)))
    lookup = term
    while is_call(lookup, *RESHAPES):
        lookup = args_of(lookup)[0]
    is_by_head = is_call(lookup, aten.permute.default) and list(args_of(lookup)[1]) == [2, 0, 1]
    if not is_by_head or not is_call(lookup := args_of(lookup)[0], aten.embedding.default):
        return None
    if shape_of(term)[-3:] != (heads, length, length) or shape_of(lookup) != (length, length, heads):
        return None
    table, buckets = args_of(lookup)[:2]
    if isinstance(length, int) or (rows := _by_distance(program, buckets, length)) is None:
        return None
    indices = insert_constant(before, "buckets", Constant.of(rows))
    kind = TensorType((len(rows), heads), type_of(lookup).dtype)
    return permuted(before, insert(before, aten.embedding.default, table, indices, type=kind), [1, 0])


def _ramp(program: Program, term: Node, heads: int, length: Size) -> Tensor | None:
    """The table `[H, N]` whose last entries `term` takes, if each row is a straight line: ALiBi that counts padding."""
    table = term
    while is_call(table, aten.slice.Tensor):
        table = args_of(table)[0]
    shape = shape_of(table)
    if (
        table is term
        or shape[:-1] not in ((heads, 1), (1, heads, 1))
        or not reachable([table]).isdisjoint(program.inputs)
    ):
        return None
    sizes, placement = (shape[-1], shape[-1] // 2 + 1), Placement.in_float32(program)
    whole, parts = evaluate(table, {}, placement), [probe_inputs(program, {length: size}) for size in sizes]
    if not all(torch.equal(evaluate(term, x, placement), whole[..., -n:]) for x, n in zip(parts, sizes, strict=True)):
        return None
    ramp = whole.reshape(heads, -1).float()
    line = torch.lerp(ramp[:, :1], ramp[:, -1:], torch.linspace(0, 1, shape[-1]))
    return ramp if ((ramp - line).abs() <= 1e-6 * ramp.abs().amax(1, keepdim=True)).all() else None


def _by_distance(program: Program, buckets: Node, length: Size) -> Tensor | None:
    """The value of `buckets [L, L]` at distances 0, 1, ..., up to the one from which it no longer changes."""

    def is_elementwise(x: Node) -> bool:
        is_alone = all(map(is_tensor, x.all_input_nodes)) and all(shape_of(y) == shape_of(x) for y in tensor_inputs(x))
        return is_alone and (is_pointwise(x) or x.target in (*_FILLS, aten.min.other, aten.max.other))

    nodes = reachable([buckets], lambda x: x.all_input_nodes if is_elementwise(x) else ())
    sources = [x for x in nodes if not is_elementwise(x)]
    if len(sources) != 1 or not is_call(source := sources[0], aten.sub.Tensor):
        return None
    if any(x.target not in (*RESHAPES, aten.arange.default) for x in reachable(source.all_input_nodes, tensor_inputs)):
        return None
    placement, distances = Placement.in_float32(program), torch.arange(_SIDE)[:, None] - torch.arange(_SIDE)
    value = evaluate(source, probe_inputs(program, {length: _SIDE}), placement)
    sign = next((sign for sign in (1, -1) if torch.equal(value, sign * distances)), None)
    if sign is None:
        return None
    rows = evaluate(buckets, {source: sign * torch.arange(_SIDE**2).view(_SIDE, _SIDE)}, placement).flatten()
    changes = (rows != rows[-1]).nonzero()
    count = int(changes[-1]) + 2 if len(changes) else 1
    return rows[:count].clone() if count < len(rows) // 16 else None
