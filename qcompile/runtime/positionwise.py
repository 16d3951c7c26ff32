"""Decide whether a node treats each position on its own, so that it gives the same values on any part of a text.

The dynamic sizes of the graph's inputs, such as batch and length, count tokens. Each axis of a tensor is a product of
*factors*, in the order in which they vary: `[B, L, 2, D]` flattened to two axes is `(B, L, 2), (D)`, and four copies
of `[B * L, D]` end to end are `(4, B, L), (D)`. An op is positionwise if its result has each token factor of its inputs
exactly once, and it works only along static axes. An op that this file does not list is not.
"""

import math
import operator
from collections.abc import Iterable, Sequence

from torch.fx import Node

from qcompile.ir.nodes import (
    args_of,
    arguments_of,
    cast,
    insert,
    is_pointwise,
    is_random,
    packet_of,
    replace_node,
    rewrite,
    tensor_inputs,
)
from qcompile.ir.ops import RESHAPES, add_terms, aten, qc
from qcompile.ir.program import Size, is_tensor, shape_of, type_of
from qcompile.ir.state import RECURRENCES

Factors = tuple[Size, ...]
"""One axis. A lone dynamic size that no input of the graph has is an axis along which all values are equal."""

FILLS = {
    *(aten.empty, aten.zeros, aten.ones, aten.full, aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.fill, aten.zero),
}
"""Ops that read the sizes of their tensors, but not the values, if the value to fill with is a number."""

_SIZES = ("size", "repeats")  # the arguments that may be dynamic sizes
_ELEMENTWISE = {
    *(aten.permute, aten.expand, aten.expand_as, aten.repeat, aten.stack, aten.copy, aten.masked_fill),
    *(aten.where, aten.polar, aten.complex, aten.view_as_real, aten.real, aten.imag, aten.floor_divide),
    *(aten.__and__, aten.__or__, aten.__xor__, aten.rsub, aten.log_sigmoid, aten.hardswish, aten.leaky_relu, aten.elu),
}
_ALONG_DIM = {
    *(aten.slice, aten.select, aten.cat, aten.flip, aten.roll, aten.slice_scatter, aten.select_scatter, aten.glu),
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.any, aten.all, aten.var, aten.std, aten.logsumexp),
    *(aten.linalg_vector_norm, aten.norm, aten.softmax, aten.log_softmax, aten.cumsum, aten.max, aten.min),
    *(aten.argmax, aten.argmin, aten.topk, aten.sort, aten.argsort, aten.scatter, aten.scatter_add),
}
_ALONG_ROWS = {
    *(aten.linear, aten.view_as_complex, qc.norm, qc.hadamard, qc.permute_channels, qc.round_activations),
    *(qc.round_cache, qc.rope),
}


def is_positionwise(node: Node) -> bool:
    """Whether the node treats each token of each sequence on its own."""
    inputs = tensor_inputs(node)
    if node.target is aten.sym_size.int or not (inputs or is_tensor(node)):
        return True  # a size. What matters is how a tensor op uses it
    if is_random(node) or any(_factors(x) is None for x in inputs):
        return False
    if is_tensor(node) and _factors(node) is None:
        return False
    if node.target in (*RESHAPES, operator.getitem):
        return True
    if _uses_a_size(node):
        return False
    return all(map(_is_static, filter(is_tensor, [node, *inputs]))) or _keeps_to_static_axes(node)


def token_shape(node: Node) -> tuple[int, ...]:
    """The shape of one token's share of a positionwise node."""
    axes = _factors(node) or [(size,) for size in shape_of(node)]
    return tuple(math.prod(x for x in axis if isinstance(x, int)) for axis in axes)


def count_by_slots(node: Node, slots: Node) -> None:
    """If the node is `arange(start, start + length)` or `table[start : start + length]`, make it read `slots`."""
    (length,) = shape_of(slots)

    def from_(start: int) -> Node:
        return insert(node, aten.add.Tensor, slots, start, type=type_of(slots)) if start else slots

    if packet_of(node) is aten.arange and shape_of(node) == (length,):
        start, step = arguments_of(node).get("start", 0), arguments_of(node).get("step", 1)
        if isinstance(start, int) and step == 1:
            replace_node(node, cast(node, from_(start), type_of(node).dtype))
    elif node.target is aten.slice.Tensor:
        table, axis, start, _, step = args_of(node)
        is_cut = isinstance(shape_of(table)[axis], int) and shape_of(node)[axis] == length
        if is_cut and step == 1 and isinstance(start := start or 0, int) and start >= 0:
            rewrite(node, aten.index_select.default, table, axis, from_(start))


def _is_static(x: Node, axes: int | Iterable[int] | None = None) -> bool:
    """Whether those axes of `x` are static. No axes stand for all."""
    shape, chosen = shape_of(x), [axes] if isinstance(axes, int) else axes
    return not shape or all(isinstance(shape[axis], int) for axis in chosen or range(len(shape)))


def _uses_a_size(node: Node) -> bool:
    """Whether a dynamic size is used as a value or as a bound, and not only to give the result its shape."""
    values = (value for name, value in arguments_of(node).items() if name not in _SIZES)
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return any(isinstance(x, Node) and not is_tensor(x) for x in flat)


def _keeps_to_static_axes(node: Node) -> bool:
    packet, named, inputs = packet_of(node), arguments_of(node), tensor_inputs(node)
    if packet is aten.one_hot:  # by default the largest index of all sets its width
        return named["num_classes"] >= 0
    if is_pointwise(node) or (packet in FILLS | _ELEMENTWISE and node.target is not aten.where.default):
        return True
    if packet in _ALONG_ROWS or node.target is add_terms:
        return all(_is_static(x, -1) for x in inputs)
    if packet in (aten.matmul, aten.bmm, aten.mm):
        return _is_static(args_of(node)[0], -1)
    if packet in (aten.embedding, aten.index_select):
        return _is_static(args_of(node)[0], named.get("dim", 0))
    if packet in (aten.pad, aten.constant_pad_nd):
        return all(_is_static(inputs[0], -1 - index // 2) for index, count in enumerate(named["pad"]) if count)
    if node.target is aten.repeat_interleave.self_int:
        return named["dim"] is not None
    if node.target is aten.index.Tensor:
        picked = {axis: x for axis, x in enumerate(named["indices"]) if x}
        return _is_static(named["self"], picked) and all(type_of(x).dtype.itemsize > 1 for x in picked.values())
    if packet in (aten.gather, aten.scatter, aten.scatter_add):  # an index may be shorter than its tensor on any axis
        columns, axis = zip(*map(shape_of, inputs), strict=False), named["dim"] % max(1, len(shape_of(node)))
        if any(len(set(x)) > 1 and not all(isinstance(y, int) for y in x) for i, x in enumerate(columns) if i != axis):
            return False
    if packet in (aten.gather, aten.select_scatter):  # whose other tensor need not have that axis
        return _is_static(named["self"], named["dim"])
    return packet in _ALONG_DIM and all(_is_static(x, named.get("dim", named.get("dims"))) for x in inputs)


def _factors(node: Node) -> list[Factors] | None:
    """Each axis of a tensor, or `None` if it does not have its inputs' tokens, once each and in a known order."""
    if "factors" not in node.meta or node.meta["factors"][0] != shape_of(node):
        node.meta["factors"] = shape_of(node), _find_factors(node)
    return node.meta["factors"][1]


def _find_factors(node: Node) -> list[Factors] | None:
    shape, tokens = shape_of(node), _token_sizes(node)
    is_plain = all(isinstance(size, int) or size in tokens for size in shape)
    is_op = node.target is operator.getitem or (packet_of(node) and node.target not in RECURRENCES)
    if is_plain and (not is_op or packet_of(node) in FILLS):
        return [(size,) for size in shape]
    sources = tensor_inputs(args_of(node)[0] if node.target is operator.getitem else node)
    if node.target in RESHAPES:
        sources = sources[:1]
    known = [axes for x in sources if (axes := _factors(x)) is not None]
    if len(known) < len(sources):
        return None
    if node.target in RESHAPES:
        found = _reshaped(known[0], shape, tokens)
    elif packet_of(node) in (aten.repeat, aten.repeat_interleave) and len(known) == 1:
        found = _repeated(node, known[0])
    else:
        found = _inherited(node, sources, known)
    counted = [x for axis in found or () for x in axis if x in tokens]
    needed = {x for axes in known for axis in axes for x in axis if x in tokens}
    return found if len(counted) == len(set(counted)) and needed <= set(counted) else None


def _token_sizes(node: Node) -> set[Size]:
    inputs = filter(is_tensor, node.graph.find_nodes(op="placeholder"))
    return {size for x in inputs for size in shape_of(x) if not isinstance(size, int)}


def _inherited(node: Node, sources: list[Node], known: list[list[Factors]]) -> list[Factors] | None:
    """Give each axis the factors that the inputs' axes of its size have, which must agree."""
    pairs = [pair for x, axes in zip(sources, known, strict=True) for pair in zip(shape_of(x), axes, strict=True)]
    found = []
    for size in shape_of(node):
        orders = {axis for other, axis in pairs if other == size and not isinstance(size, int)}
        uneven = orders - {(size,)}
        is_broadcast = orders != uneven and any(isinstance(x, int) for axis in uneven for x in axis)
        if len(uneven) > 1 or (is_broadcast and not is_pointwise(node)):
            return None
        found.append(uneven.pop() if uneven else (size,))
    return found


def _repeated(node: Node, axes: list[Factors]) -> list[Factors] | None:
    shape, counts = shape_of(node), args_of(node)[1]
    axes = [(1,)] * (len(shape) - len(axes)) + axes
    if len(axes) != len(shape) or isinstance(counts, Node):
        return None
    if is_interleaved := isinstance(counts, int):
        counts = [counts if axis == (args_of(node)[2] or 0) % len(axes) else 1 for axis in range(len(axes))]
    found = []
    for size, axis, count in zip(shape, axes, counts, strict=True):
        if isinstance(size, int) or axis == (1,):
            found.append((size,))
        elif isinstance(count, int) and (count == 1 or set(axis) <= _token_sizes(node)):
            found.append(_merged((*axis, count) if is_interleaved else (count, *axis)))
        else:
            return None
    return found


def _reshaped(axes: list[Factors], shape: Sequence[Size], tokens: set[Size]) -> list[Factors] | None:
    """Deal the factors out to the new axes from both ends. One axis may take all that is then left."""
    left, sizes = list(_merged(x for axis in axes for x in axis)), list(shape)
    ends: tuple[list[Factors], list[Factors]] = [], []
    for end, dealt in zip((0, -1), ends, strict=True):
        while sizes:
            size, factor = sizes[end], left[end] if left else None
            if size == factor:
                left.pop(end)
            elif isinstance(size, int) and isinstance(factor, int) and size and factor % size == 0:
                left[end] = factor // size
            elif size != 1:
                break
            dealt.append((sizes.pop(end),))
    if not sizes and not left:
        return ends[0] + ends[1][::-1]
    takes_the_rest = len(sizes) == 1 and not isinstance(sizes[0], int) and sizes[0] not in tokens
    is_known = len(left) > 1 and all(isinstance(x, int) or x in tokens for x in left)
    return [*ends[0], tuple(left), *ends[1][::-1]] if takes_the_rest and is_known else None


def _merged(factors: Iterable[Size]) -> Factors:
    """Multiply out the static factors that are neighbours, and drop ones."""
    found: list[Size] = []
    for factor in factors:
        if found and isinstance(found[-1], int) and isinstance(factor, int):
            found[-1] *= factor
        elif factor != 1:
            found.append(factor)
    return tuple(found)
