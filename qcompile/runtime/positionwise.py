"""Decide whether a node treats each position on its own, so that it gives the same values on any part of a text."""

import math
import operator

from torch.fx import Node

from qcompile.ir.nodes import args_of, is_pointwise, tensor_inputs
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Size, is_tensor, shape_of

_ON_ROWS = (
    *(aten.linear.default, aten.embedding.default, qc.norm.default, qc.hadamard.default, qc.rope.default),
    qc.round_cache.default,
)
_MOVES = (aten.permute.default, aten.expand.default, aten.new_empty.default, aten.new_zeros.default)
_ALONG_AN_AXIS = {  # the position of the axis, or axes, among the arguments
    **dict.fromkeys((aten.slice.Tensor, aten.select.int, aten.cat.default, aten.softmax.int), 1),
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim, aten.flip.default), 1),
    **dict.fromkeys((aten.gather.default, aten.scatter.src, aten.scatter.value, aten.argmax.default, aten.max.dim), 1),
    **dict.fromkeys((aten.repeat_interleave.self_int, aten.topk.default, aten.slice_scatter.default), 2),
}


def is_positionwise(node: Node, length: Size) -> bool:
    """Whether the node treats each position on its own."""
    if not is_tensor(node) and node.target not in _ALONG_AN_AXIS:
        return not tensor_inputs(node) or node.target is aten.sym_size.int
    inputs = tensor_inputs(node)
    if node.target in RESHAPES:
        return _is_flattened(node) or _around_tokens(shape_of(node)) == _around_tokens(shape_of(_unflattened(node)))
    if any(map(_is_flattened, inputs)):
        return is_pointwise(node) and len(node.all_input_nodes) == 1
    if node.target in (operator.getitem, aten.zeros_like.default, aten.masked_fill.Scalar):
        return True
    if node.target in _MOVES:
        return shape_of(node).count(length) == 1 or length not in shape_of(node)
    if len(inputs) < len(node.all_input_nodes):
        return False  # a size used as a value, or as a bound
    if node.target in (*_ON_ROWS, aten.copy.default) or is_pointwise(node):
        return shape_of(node).count(length) <= 1 and (node.target not in _ON_ROWS or shape_of(node)[-1] != length)
    if node.target is aten.stack.default or (node.target is aten.index.Tensor and inputs[0].op == "get_attr"):
        return True
    if node.target not in _ALONG_AN_AXIS or (axes := args_of(node)[_ALONG_AN_AXIS[node.target]]) in (None, []):
        return False
    return all(
        isinstance(shape_of(x)[axis], int) for x in inputs for axis in ([axes] if isinstance(axes, int) else axes)
    )


def _is_flattened(node: Node) -> bool:
    """Whether an axis has several entries for each token, in an order that its size does not show."""
    return any(not isinstance(size, int) and size.as_coeff_Mul()[0] != 1 for size in shape_of(node))


def _unflattened(node: Node) -> Node:
    """The latest value before `node` whose shape shows where its tokens are."""
    x = tensor_inputs(node)[0]
    return _unflattened(x) if _is_flattened(x) and tensor_inputs(x) else x


def _around_tokens(shape: tuple[Size, ...]) -> list[int]:
    """The number of elements that the static axes make before, between and after the dynamic ones."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if isinstance(size, int):
            runs[-1].append(size)
        else:
            runs.append([])
    return [math.prod(runs[0]), math.prod(size for run in runs[1:-1] for size in run), math.prod(runs[-1])]
