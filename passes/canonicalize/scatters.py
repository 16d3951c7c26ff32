"""Writes into slices of a tensor become a concatenation, which the analysis and the kernels can see through."""

import torch
from torch.fx import Node

from qcompile.ir.nodes import args_of, insert, insert_constant, is_call
from qcompile.ir.ops import aten
from qcompile.ir.program import Constant, TensorType, constant_of, is_constant, shape_of, type_of


def _copy(node: Node) -> Node | None:
    """A copy into the whole of a tensor of the same type is the source itself."""
    source = args_of(node)[1] if node.target in (aten.copy.default, aten.slice_scatter.default) else None
    return source if source and type_of(source) == type_of(node) else None


def _filled(node: Node) -> Node | None:
    """Match writes to slices of one axis that together replace all of it."""
    if node.target is not aten.slice_scatter.default or not isinstance(size := shape_of(node)[args_of(node)[2]], int):
        return None
    axis, parts, written = args_of(node)[2], dict[int, Node](), node
    while is_call(written, aten.slice_scatter.default):
        written, part, along, start, _, step = args_of(written)
        if along != axis or step != 1 or isinstance(start, Node) or not isinstance(shape_of(part)[axis], int):
            return None
        if type_of(part).dtype != type_of(node).dtype or (start := slice(start, None).indices(size)[0]) in parts:
            return None
        parts[start] = part
    ends = [start + shape_of(part)[axis] for start, part in sorted(parts.items())]
    if [*sorted(parts), size] != [0, *ends]:
        return None
    return insert(node, aten.cat.default, [parts[start] for start in sorted(parts)], axis, type=type_of(node))


def _masked(node: Node) -> Node | None:
    """`x[mask] = number` and `x[..., constant] = number` are a `where`. So models hide a picture's tokens."""
    if node.target is not aten.index_put.default:
        return None
    x, (*whole, index), value, accumulate = args_of(node)
    if any(whole) or accumulate or not index or type_of(value) != TensorType((), type_of(x).dtype):
        return None
    if is_constant(index) and type_of(index).dtype == torch.int64 and len(whole) == len(shape_of(x)) - 1:
        if not isinstance(width := shape_of(x)[-1], int):
            return None
        chosen = torch.zeros(width, dtype=torch.bool, device="cpu")
        chosen[constant_of(index).load()] = True
        index = insert_constant(node, index.meta["name"], Constant.of(chosen))
    elif whole or type_of(index) != TensorType(shape_of(x), torch.bool):
        return None
    return insert(node, aten.where.self, index, value, x, type=type_of(node))


RULES = (_copy, _filled, _masked)
