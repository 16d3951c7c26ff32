"""Drop ops that change nothing, and give each cast, reshape, transposition and split one form."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from qcompile.ir.nodes import args_of, either_order, insert, is_call, packet_of, permuted, remove_dead
from qcompile.ir.ops import RESHAPES, aten
from qcompile.ir.program import Program, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.rewriting import ADD, DIV, MUL, is_number

_TO = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other)
_CASTS = (*_TO, aten.type_as.default, aten._to_copy.default)
_ALIASES = (aten.alias.default, aten.detach.default)
_COPIES = (*_ALIASES, aten.clone.default, aten.contiguous.default, aten.lift_fresh_copy.default)
_REVERSALS = (aten.t.default, aten.numpy_T.default)
_SPLITS = (
    *(aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default),
    aten.tensor_split.indices,
)
_SYNONYMS = {
    **{aten.multiply: aten.mul, aten.divide: aten.div, aten.true_divide: aten.div, aten.subtract: aten.sub},
    **{aten.negative: aten.neg, aten.absolute: aten.abs, aten.clip: aten.clamp, aten.not_equal: aten.ne},
    **{aten.greater: aten.gt, aten.greater_equal: aten.ge, aten.less: aten.lt, aten.less_equal: aten.le},
    **{aten.concat: aten.cat, aten.concatenate: aten.cat, aten.special_expit: aten.sigmoid},
}


def drop_assumptions(program: Program) -> None:
    for node in program.find(aten._assert_scalar.default):
        if node.meta.get("is_assumed"):
            program.graph.erase_node(node)
    remove_dead(program.graph)


def take_sizes_from_inputs(program: Program) -> None:
    """Read each dynamic size off the first input that has it, so that no value is kept alive for its shape alone."""
    axes = {size: (x, axis) for x in program.inputs[::-1] for axis, size in enumerate(shape_of(x))}
    for node in program.find(aten.sym_size.int):
        if node.meta["size"] in axes:
            node.args = axes[node.meta["size"]]


def transposed(before: Node, x: Node) -> Node:
    """Insert `x.mT`."""
    rank = len(shape_of(x))
    return permuted(before, x, [*range(rank - 2), rank - 1, rank - 2])


def _is_reshape(node: object) -> bool:
    """Whether it is a reshape. A squeeze of a dynamic axis is not, since it drops the axis only when that is 1."""
    if not is_call(node, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
        return is_call(node, *RESHAPES)
    x, *named = args_of(node)
    axes = range(len(shape_of(x))) if not named else named if isinstance(named[0], int) else named[0]
    return not shape_of(x) or all(isinstance(shape_of(x)[axis], int) for axis in axes)


def _identity(node: Node) -> Node | None:
    for operation, neutral in ((ADD, 0), (MUL, 1)):
        for x, other in either_order(node, operation):
            if is_number(other) and other == neutral and is_tensor(x) and type_of(x) == type_of(node):
                return x
    if not (node.args and is_tensor(node) and is_tensor(x := node.args[0]) and type_of(x) == type_of(node)):
        return None
    if _is_reshape(node) or node.target in (*_CASTS, *_COPIES, aten.expand.default, aten.slice.Tensor):
        return x
    if node.target is aten.dropout.default and not (node.args[1] and node.args[2]):
        return x
    if node.target is aten.permute.default and list(args_of(node)[1]) == list(range(len(shape_of(x)))):
        return x
    return x if node.target in DIV and node.args[1] == 1 else None


def _synonym(node: Node) -> Node | None:
    usual = _SYNONYMS.get(packet_of(node))
    if usual is None or (overload := str(node.target).rpartition(".")[2]) not in usual.overloads():
        return None
    return insert(node, getattr(usual, overload), *node.args, type=type_of(node), **node.kwargs)


def _cat(node: Node) -> Node | None:
    """Drop a `cat` in which all parts but one are empty."""
    if node.target is not aten.cat.default:
        return None
    return next((part for part in args_of(node)[0] if type_of(part) == type_of(node)), None)


def _cast(node: Node) -> Node | None:
    """Reduce every cast to a change of dtype, since a program has no devices."""
    if node.target not in _CASTS or (node.target is aten._to_copy.default and list(node.kwargs) == ["dtype"]):
        return None
    return insert(node, aten._to_copy.default, node.args[0], dtype=type_of(node).dtype, type=type_of(node))


def _reshape(node: Node) -> Node | None:
    if node.target is aten.view_as.default:  # the copy that made a view possible may be gone
        return insert(node, aten.reshape_as.default, *node.args, type=type_of(node))
    if not _is_reshape(node):
        return None
    x, *rest = args_of(node)
    source = x
    while _is_reshape(source):
        source = args_of(source)[0]
    if type_of(source) == type_of(node):
        return source
    if len(shape_of(node)) == 2 and shape_of(node)[-1:] == shape_of(x)[-1:]:
        source = x  # rows are being flattened, which `keep_leading_axes` can undo
    is_view = node.target in (aten.view.default, aten._unsafe_view.default)
    if is_view or (node.target is aten.reshape.default and source is not x):
        return insert(node, aten.reshape.default, source, *rest, type=type_of(node))
    return None


def _permute(node: Node) -> Node | None:
    if node.target not in (aten.permute.default, aten.transpose.int, aten.mT.default, *_REVERSALS):
        return None
    x, *rest = args_of(node)
    axes = list(range(len(shape_of(x))))
    if node.target is aten.permute.default:
        axes = [axes[axis] for axis in rest[0]]
        if is_call(x, aten.permute.default):
            inner, first = args_of(x)
            return permuted(node, inner, [first[axis] for axis in axes])
        return None if axes == list(rest[0]) else permuted(node, x, axes)
    if node.target in _REVERSALS or not axes:
        return permuted(node, x, axes[::-1])
    a, b = rest or (-2, -1)
    axes[a], axes[b] = axes[b], axes[a]
    return permuted(node, x, axes)


def _split_output(node: Node) -> Node | None:
    """Rewrite one result of a split as a slice."""
    if node.target is not operator.getitem or not is_call(whole := node.args[0], *_SPLITS, aten.unbind.int):
        return None
    index, (x, *rest) = args_of(node)[1], args_of(whole)
    axis = rest[-1] % len(shape_of(x))
    if whole.target is aten.unbind.int:
        return insert(node, aten.select.int, x, axis, index, type=type_of(node))
    if type_of(node) == type_of(x):  # the other parts are empty
        return x
    total, how = shape_of(x)[axis], rest[0]
    if not all(isinstance(size, int) for size in [total, *(how if isinstance(how, Sequence) else [how])]):
        return None
    if whole.target is aten.tensor_split.indices:
        start = slice([0, *how][index], None).indices(total)[0]
    elif isinstance(how, Sequence):
        start = [0, *itertools.accumulate(how)][index]
    else:
        start = index * (-(-total // how) if whole.target is aten.chunk.default else how)
    return insert(node, aten.slice.Tensor, x, axis, start, start + shape_of(node)[axis], type=type_of(node))


def _slice(node: Node) -> Node | None:
    """Give a slice along a static axis its axis and both bounds as plain non-negative numbers."""
    if node.target is not aten.slice.Tensor:
        return None
    x, axis, start, end, step = args_of(node)
    size = shape_of(x)[axis]
    if step != 1 or not all(isinstance(value, int | None) for value in (size, start, end)):
        return None
    start, end, _ = slice(start, end).indices(size)
    args = x, axis % len(shape_of(x)), start, end
    return None if args == node.args else insert(node, aten.slice.Tensor, *args, type=type_of(node))


def _complex_product(node: Node) -> Node | None:
    """Write out a product of pairs of channels with complex numbers, as some models write RoPE, in real arithmetic."""
    if node.target is not aten.view_as_real.default:
        return None
    for pairs, factor in either_order(args_of(node)[0], MUL):
        if is_call(pairs, aten.view_as_complex.default) and is_tensor(factor) and _fits(factor, pairs):
            parts = insert(node, node.target, factor, type=replace(type_of(node), shape=(*shape_of(factor), 2)))
            (a, b), (c, d) = _parts(node, args_of(pairs)[0]), _parts(node, parts)
            emit = functools.partial(insert, node, type=replace(type_of(node), shape=shape_of(node)[:-1]))
            real = emit(aten.sub.Tensor, emit(aten.mul.Tensor, a, c), emit(aten.mul.Tensor, b, d))
            imaginary = emit(aten.add.Tensor, emit(aten.mul.Tensor, a, d), emit(aten.mul.Tensor, b, c))
            return insert(node, aten.stack.default, [real, imaginary], -1, type=type_of(node))
    return None


def _fits(factor: Node, x: Node) -> bool:
    """Whether multiplying by `factor` keeps the type of `x`."""
    sizes = zip(shape_of(factor)[::-1], shape_of(x)[::-1], strict=False)
    is_narrower = len(shape_of(factor)) <= len(shape_of(x)) and all(a in (1, b) for a, b in sizes)
    return is_narrower and type_of(factor).dtype == type_of(x).dtype


def _parts(before: Node, x: Node) -> list[Node]:
    part = replace(type_of(x), shape=shape_of(x)[:-1])
    return [insert(before, aten.select.int, x, len(part.shape), index, type=part) for index in range(2)]


RULES = (_synonym, _identity, _cat, _cast, _reshape, _permute, _split_output, _slice, _complex_product)
