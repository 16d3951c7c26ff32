"""Writes into slices of a tensor become a concatenation, which the analysis and the kernels can see through."""

import torch
from torch.fx import Node

from qcompile.ir.nodes import args_of, insert, is_call
from qcompile.ir.ops import aten
from qcompile.ir.program import TensorType, shape_of, type_of


def _copy(node: Node) -> Node | None:
    """A copy into a tensor of the same type is the source itself."""
    source = args_of(node)[1] if node.target is aten.copy.default else None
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
    """`x[mask] = value` is a `where`, if it writes one number. Models put another token in a picture's places so."""
    if node.target is not aten.index_put.default:
        return None
    x, (mask, *others), value, accumulate = args_of(node)
    if others or accumulate or not mask or type_of(mask) != TensorType(shape_of(x), torch.bool):
        return None
    is_number = type_of(value) == TensorType((), type_of(x).dtype)
    return insert(node, aten.where.self, mask, value, x, type=type_of(node)) if is_number else None


RULES = (_copy, _filled, _masked)
