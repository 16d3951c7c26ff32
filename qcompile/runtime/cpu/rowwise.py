"""Translate the ATen ops of a step, each of which works within one token's row, to native instructions."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from qcompile.ir.nodes import args_of, arguments_of, packet_of, tensor_inputs
from qcompile.ir.ops import RESHAPES, add_terms, aten, qc
from qcompile.ir.program import is_tensor, type_of
from qcompile.runtime.cpu.assembler import Assembler
from qcompile.runtime.cpu.formulas import (
    LARGEST,
    ON_BOOLEANS,
    ON_INTEGERS,
    POINTWISE,
    REDUCTIONS,
    NoInstructionError,
    Value,
    truncated,
)
from qcompile.runtime.cpu.instructions import Code, Function, Operand
from qcompile.runtime.positionwise import token_shape

_EXPANSIONS = (aten.expand.default, aten.expand_as.default)
VIEWS = {*RESHAPES, *_EXPANSIONS, aten.permute.default, aten.transpose.int, aten.slice.Tensor, aten.select.int}
_MOVES = {
    *(aten.permute, aten.transpose, aten.slice, aten.select, aten.clone, aten.alias, aten.cat, aten.stack, aten.flip),
    *(aten.roll, aten.repeat, aten.slice_scatter, aten.select_scatter, aten.repeat_interleave.self_int),
}
_FEW_TERMS = 8  # up to which a matrix product is a sum of scaled rows
_MOST_TERMS = 256  # of a running sum, each of which is an instruction
_NO_INSTRUCTION = "has no native instruction for these arguments"


def translate(code: Assembler, node: Node, argument: Callable[[Node], Any]) -> Any:
    """Emit the instructions of a node, given its inputs' places. Gives the place of its result, or of each result."""
    if node.target is operator.getitem:
        return argument(args_of(node)[0])[args_of(node)[1]].reshape(token_shape(node))
    if node.target in (*RESHAPES, *_EXPANSIONS):
        x = argument(args_of(node)[0])
        return x.reshape(token_shape(node)) if node.target in RESHAPES else x.expand(token_shape(node))
    if not _MOVES.isdisjoint((node.target, packet_of(node))):  # applied to places, these move no value
        args, kwargs = map_arg((node.args, node.kwargs), argument)
        return node.target(*args, **kwargs)  # type: ignore[operator]
    if is_tensor(node) and 0 in token_shape(node):
        return torch.zeros(token_shape(node), dtype=torch.int64, device="cpu")
    if any(0 in token_shape(x) for x in tensor_inputs(node)):
        raise NoInstructionError("has no native instruction for an empty tensor")
    rule = _rule_for(node)

    def value(x: Node) -> Any:
        return Value(code, argument(x)) if is_tensor(x) else argument(x)

    first, *rest = map_arg(args_of(node), value)
    result = rule(first if isinstance(first, Value) else Value(code, code.constant(first)), *rest)
    if isinstance(result, tuple):
        return tuple(x.place for x in result)
    shape = token_shape(node)
    return result.place.reshape(shape) if result.place.numel() == math.prod(shape) else result.place.expand(shape)


def largest_integer(node: Node, known: Mapping[Node, float]) -> float:
    """A bound on the size of an integer node's values, given those of its integer inputs."""
    if type_of(node).dtype == torch.bool:
        return 1
    source = args_of(node)[0] if node.target is operator.getitem else node
    packet, inputs = packet_of(source), tensor_inputs(source)
    numbers = [abs(x) for x in args_of(source) if isinstance(x, int | float)]
    if packet in (aten.slice, aten.slice_scatter):
        numbers = []  # an open end is a huge number
    sizes = [known.get(x, math.inf) for x in args_of(source) if is_tensor(x)] or [known.get(x, 0) for x in inputs]
    if packet in (aten.topk, aten.sort, aten.argsort, aten.max, aten.min, aten.argmax, aten.argmin):
        return max(*token_shape(inputs[0]), 1, *(known.get(x, 0) for x in inputs))
    if packet in (aten.add, aten.sub, aten.rsub):
        return sum(sizes + numbers) * max(1, abs(arguments_of(source)["alpha"]))
    if packet is aten.mul:
        return math.prod(sizes + numbers)
    if packet in (aten.sum, aten.cumsum, aten.scatter_add):
        return sum(sizes) * max(math.prod(token_shape(x)) for x in inputs)
    if packet in (aten.pow, aten.square, aten.prod, aten.addcmul, aten.matmul, aten.mm, aten.bmm, aten.linear):
        return math.inf
    return max([1, *sizes, *numbers, *(known.get(x, 0) for x in inputs)])


def _rule_for(node: Node) -> Callable[..., Any]:
    """A function of the op's arguments, with a `Value` for each tensor."""
    packet, named = packet_of(node), arguments_of(node)
    dtype = type_of(node).dtype if is_tensor(node) else torch.float32
    if packet in (aten._to_copy, aten.copy):
        source = type_of(named.get("src", named["self"])).dtype
        return lambda x, *rest: _cast(rest[0] if packet is aten.copy else x, source, dtype)
    if named.get("dtype") not in (None, torch.float32) or (named.get("rounding_mode") and dtype.is_floating_point):
        raise NoInstructionError(_NO_INSTRUCTION)
    if reduction := REDUCTIONS.get(packet):
        others = {name: x for name, x in named.items() if name != "self"}
        return lambda x, *_: reduction(x, named.get("dim"), **others)
    if packet in (aten.max, aten.min, aten.argmax, aten.argmin, aten.sort, aten.argsort) and "other" not in named:
        return functools.partial(_ranked, node)
    special = ON_BOOLEANS if dtype == torch.bool else {} if dtype.is_floating_point else ON_INTEGERS
    for table in (special, POINTWISE, _RULES):
        if rule := table.get(node.target) or table.get(packet):
            return rule
    raise NoInstructionError("has no native instruction")


def _cast(x: Value, source: torch.dtype, dtype: torch.dtype) -> Value:
    if dtype == torch.bool and source != torch.bool:
        return x.is_true()
    return truncated(x) if source.is_floating_point and not dtype.is_floating_point else x


def _along(code: Code, axis: int, operands: list[Value], width: int, **fields: Any) -> Value:
    """Emit an instruction whose pieces are the operands' rows along `axis`, and whose results are `width` long."""
    x, rows = operands[0], [torch.atleast_1d(y.place).movedim(axis, -1) for y in operands]
    inputs = [x.code.operand(y, y.shape[-1]) for y in rows]
    return x.at(x.code.compute(code, inputs, (*rows[0].shape[:-1], width), width, **fields).movedim(-1, axis))


def _top_k(x: Value, count: int, axis: int, largest: bool, *_: Any) -> tuple[Value, Value]:
    """Torch leaves open the order of equal values, and of all with `sorted=False`. Here it is a stable sort's."""
    if not largest:  # NaN still counts as the largest value
        order = x.apply(Function.UNEQUAL, x).where(-math.inf, (-x).apply(Function.MAXIMUM, -LARGEST))
        indices = _top_k(order, count, axis, True)[1]
        return _gather(x, axis, indices), indices
    both = _along(Code.TOP_K, axis, [x], 2 * count, size=torch.atleast_1d(x.place).shape[axis])
    values, indices = map(x.at, both.place.chunk(2, axis))
    return values, indices


def _ranked(node: Node, x: Value, *_: Any) -> Any:
    """Sorts, and the extremes with their places. Both extremes of a row are its first NaN, if it has one."""
    packet, named = packet_of(node), arguments_of(node)
    if (axis := named.get("dim")) is None:
        x, axis = x.at(x.place.flatten()), 0
    if packet in (aten.sort, aten.argsort):
        values, indices = _top_k(x, torch.atleast_1d(x.place).shape[axis], axis, named["descending"])
    else:
        sign = 1 if packet in (aten.max, aten.argmax) else -1
        values, indices = _top_k(x * sign, 1, axis, True)
        values = values * sign
    return (values if packet in (aten.max, aten.min) else indices) if is_tensor(node) else (values, indices)


def _cut_to(x: Value, index: Value, axis: int | None) -> Value:
    """The corner of `x` that an index covers, with all of `axis`."""
    whole = None if axis is None else axis % max(1, x.place.ndim)
    return x.at(x.place[tuple(slice(None if i == whole else size) for i, size in enumerate(index.place.shape))])


def _gather(x: Value, axis: int, index: Value, *_: Any) -> Value:
    size, count = (torch.atleast_1d(y.place).shape[axis] for y in (x, index))
    return _along(Code.PICK, axis, [_cut_to(x, index, axis), index], count, size=size, depth=1)


def _scatter(function: Function, x: Value, axis: int, index: Value, source: Value | float) -> Value:
    if _cut_to(x, index, axis).place.shape != x.place.shape or not x.place.ndim:
        raise NoInstructionError(_NO_INSTRUCTION)
    values = _cut_to(source, index, None) if isinstance(source, Value) else x.like(source)
    operands = [x, index, x.at(values.place.expand(index.place.shape))]
    return _along(Code.SCATTER, axis, operands, x.place.shape[axis], function=function, size=index.place.shape[axis])


def _add_terms(y: Value, values: Value, shift: Value, places: Value) -> Value:
    return _scatter(Function.ADD, y, -1, y.at(places.place.expand(values.place.shape)), values) + shift


def _index_select(x: Value, axis: int, index: Value) -> Value:
    """`x[..., index, ...]` at `axis`, for an index of any shape."""
    shape, axis, count = x.place.shape, axis % x.place.ndim, index.place.numel()
    depth, indices = math.prod(shape[axis + 1 :]), x.code.operand(index.place, count)
    inputs = [x.code.operand(x.place, shape[axis] * depth), Operand(indices.buffer, indices.offset, 0)]
    result = (*shape[:axis], *index.place.shape, *shape[axis + 1 :])
    return x.at(x.code.compute(Code.PICK, inputs, result, count * depth, size=shape[axis], depth=depth))


def _index(x: Value, indices: list[Value | None]) -> Value:
    axes = [axis for axis, index in enumerate(indices) if index]
    if axes != list(range(axes[0], axes[-1] + 1)):
        raise NoInstructionError(_NO_INSTRUCTION)
    flat = None
    for index, size in zip(filter(None, indices), x.place.shape[axes[0] :], strict=False):
        index = (index < 0).where(index + size, index)
        flat = index if flat is None else flat * size + ((index < 0) + (index > size - 1)).where(math.nan, index)
    assert flat
    return _index_select(x.at(x.place.flatten(axes[0], axes[-1])), axes[0], flat)


def _one_hot(x: Value, count: int) -> Value:
    if count < 0:
        raise NoInstructionError(_NO_INSTRUCTION)
    zeros = x.code.constant(torch.zeros(*x.place.shape, count, device="cpu"))
    return _scatter(Function.SECOND, x.at(zeros), -1, x.at(x.place[..., None]), 1)


def _pad(x: Value, counts: list[int], *rest: Any) -> Value:
    *mode, value = rest
    if mode not in ([], ["constant"]):
        raise NoInstructionError(_NO_INSTRUCTION)
    return x.at(torch.constant_pad_nd(x.place, counts, int(x.like(value or 0).place)))


def _running_sum(x: Value, axis: int, *_: Any) -> Value:
    if len(terms := torch.atleast_1d(x.place).unbind(axis)) > _MOST_TERMS:
        raise NoInstructionError("has no native instruction for so long a running sum")
    return x.at(torch.stack([y.place for y in itertools.accumulate(map(x.at, terms))], axis))


def _matmul(x: Value, y: Value) -> Value:
    left, right = torch.atleast_2d(x.place), y.place if y.place.ndim > 1 else y.place[:, None]
    if (size := left.shape[-1]) <= _FEW_TERMS:
        pairs = zip(left.split(1, -1), right.split(1, -2), strict=True)
        return functools.reduce(operator.add, (x.at(a) * x.at(b) for a, b in pairs))
    batch, width = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), right.shape[-1]
    left, columns = (x.code.contiguous(z).expand(*batch, -1, -1).reshape(-1, *z.shape[-2:]) for z in (left, right.mT))
    results = []
    for rows, matrix in zip(left, columns, strict=True):
        found = x.code.operand(matrix, size)
        inputs = [x.code.operand(rows, size), Operand(found.buffer, found.offset, 0, size)]
        results.append(x.code.compute(Code.DOT, inputs, (len(rows), width), width, size=size))
    return x.at(torch.stack(results).view(*batch, -1, width))


def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    y = _matmul(x, x.at(weight.place.t()))
    return y if bias is None else y + bias


def _rope(x: Value, *angles: Value) -> Value:
    return _along(Code.ROPE, -1, [x, *(x.at(y.place.expand(x.place.shape)) for y in angles)], x.place.shape[-1])


def _glu(x: Value, axis: int) -> Value:
    value, gate = map(x.at, x.place.chunk(2, axis))
    return value * gate.apply(Function.SIGMOID)


_RULES: dict[object, Callable[..., Any]] = {
    aten.softmax: lambda x, axis, *_: _along(Code.SOFTMAX, axis, [x], torch.atleast_1d(x.place).shape[axis]),
    aten.topk: _top_k,
    aten.cumsum: _running_sum,
    aten.gather: _gather,
    **dict.fromkeys((aten.scatter.src, aten.scatter.value), functools.partial(_scatter, Function.SECOND)),
    aten.scatter_add: functools.partial(_scatter, Function.ADD),
    aten.index_select: _index_select,
    aten.index.Tensor: _index,
    aten.embedding: lambda table, index, *_: _index_select(table, 0, index),
    aten.one_hot: _one_hot,
    aten.fill.Tensor: lambda _, value: value,
    **dict.fromkeys((aten.pad, aten.constant_pad_nd), _pad),
    **dict.fromkeys((aten.matmul, aten.mm, aten.bmm), _matmul),
    aten.linear: _linear,
    aten.glu: _glu,
    qc.rope: _rope,
    add_terms: _add_terms,
}
