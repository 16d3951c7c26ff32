"""Picking from equal copies of a tensor gives that tensor.

RoPE with several axes takes each frequency from the time, the row or the column of a token. A text has one position
for all of them, so these rules leave plain RoPE.
"""

from dataclasses import replace

from torch.fx import Node

from qcompile.ir.nodes import args_of, insert, is_call, is_pointwise, is_random, tensor_inputs
from qcompile.ir.ops import RESHAPES, aten
from qcompile.ir.program import shape_of, type_of

_MOST_NODES = 16  # between making the copies and picking one


def _holds_copies(x: Node, axis: int, depth: int = _MOST_NODES) -> bool:
    """Whether the entries along `axis`, which counts from the end, are all equal, or `x` has no such axis."""
    shape = shape_of(x)
    if -axis > len(shape) or shape[axis] == 1:
        return True
    if not depth or x.op != "call_function" or is_random(x) or not (sources := tensor_inputs(x)):
        return False
    if x.target in RESHAPES:
        old, count = shape_of(sources[0]), len(shape) + axis + 1
        return old[:count] == shape[:count] and _holds_copies(sources[0], count - 1 - len(old), depth - 1)
    if x.target is aten.permute.default:
        return _holds_copies(sources[0], args_of(x)[1][axis] % len(shape) - len(shape), depth - 1)
    keeps_axis = (
        is_pointwise(x)
        or x.target in (aten.expand.default, aten.slice.Tensor, aten._to_copy.default)
        or (x.target is aten.cat.default and (args_of(x)[1] - axis) % len(shape) != 0)
        or (x.target is aten.matmul.default and axis < -2 and all(len(shape_of(y)) > 1 for y in sources))
    )
    return keeps_axis and all(_holds_copies(y, axis, depth - 1) for y in sources)


def _first_copy(node: Node) -> Node | None:
    """Pick the first of equal copies, and pick it before any slicing, so that all the picks are one node."""
    if node.target is not aten.select.int:
        return None
    x, axis, index = args_of(node)
    axis, rank = axis % len(shape_of(x)), len(shape_of(x))
    if not (isinstance(count := shape_of(x)[axis], int) and count > 1 and _holds_copies(x, axis - rank)):
        return None
    if is_call(x, aten.slice.Tensor) and (along := args_of(x)[1] % rank) != axis:
        whole, _, *bounds = args_of(x)
        one = replace(type_of(whole), shape=shape_of(whole)[:axis] + shape_of(whole)[axis + 1 :])
        picked = insert(node, node.target, whole, axis, 0, type=one)
        return insert(node, x.target, picked, along - (along > axis), *bounds, type=type_of(node))
    return None if index == 0 else insert(node, node.target, x, axis, 0, type=type_of(node))


def _written_back(node: Node) -> Node | None:
    """Writing a part of a tensor to where it came from changes nothing."""
    reads = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
    if node.target not in reads:
        return None
    x, part, *place = args_of(node)
    return x if is_call(part, reads[node.target]) and args_of(part) == (x, *place) else None


def _joined_again(node: Node) -> Node | None:
    """A concatenation of a tensor's consecutive slices is that tensor."""
    parts, axis = args_of(node) if node.target is aten.cat.default else ((), 0)
    if not parts or not all(is_call(part, aten.slice.Tensor) for part in parts):
        return None
    x, axis, start = args_of(parts[0])[0], axis % len(shape_of(node)), 0
    for part in parts:
        if args_of(part) != (x, axis, start, start := start + shape_of(part)[axis], 1):
            return None
    return x if type_of(x) == type_of(node) else None


RULES = (_first_copy, _written_back, _joined_again)
