"""Every product with matrices that are picked from a constant stack becomes `float_experts(x, weight, chosen)`."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from qcompile.ir.interpreter import CPU
from qcompile.ir.nodes import (
    args_of,
    cast,
    chosen_of,
    insert,
    insert_constant,
    is_call,
    is_pointwise,
    reachable,
    tensor_inputs,
)
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Constant, Size, TensorType, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.linears import MATMULS
from qcompile.passes.canonicalize.rewriting import einsum_terms
from qcompile.passes.canonicalize.views import transposed

RANKINGS = (aten.topk.default, aten.sort.default, aten.max.dim)


def _is_stack(value: Node) -> bool:
    return is_constant(value) and len(shape_of(value)) == 3 and type_of(value).dtype.is_floating_point


def _shaped(before: Node, target: object, x: Node, argument: object, shape: tuple[Size, ...]) -> Node:
    return insert(before, target, x, argument, type=replace(type_of(x), shape=shape))


def _unsqueezed(before: Node, x: Node, axis: int) -> Node:
    place = axis % (len(shape_of(x)) + 1)
    return _shaped(before, aten.unsqueeze.default, x, axis, (*shape_of(x)[:place], 1, *shape_of(x)[place:]))


def _experts(before: Node, x: Node, stack: Node, chosen: Node, *, is_transposed: bool) -> Node:
    weight = transposed(before, stack) if is_transposed else stack
    result = TensorType((*shape_of(chosen), shape_of(weight)[1]), type_of(x).dtype)
    return insert(before, qc.float_experts.default, x, weight, chosen, type=result)


def _picked(value: Node) -> tuple[Node, Node] | None:
    """The stack and the indices of `stack[indices]`."""
    if is_call(value, aten.index_select.default) and args_of(value)[1] in (0, -3):
        stack, _, *indices = args_of(value)
    elif is_call(value, aten.index.Tensor):
        stack, indices = args_of(value)
    else:
        return None
    is_plain = _is_stack(stack) and len(indices) == 1 and type_of(indices[0]).dtype == torch.int64
    return (stack, indices[0]) if is_plain and shape_of(indices[0]) else None


def _has_rows_for(rows: tuple[Size, ...], chosen: Node) -> bool:
    *leading, last = shape_of(chosen)
    return rows == shape_of(chosen) or (rows == (*leading, 1) and isinstance(last, int))


def _non_negative(before: Node, indices: Node, count: int) -> Node:
    """Wrap negative indices, which count from the end, unless they come from a top-k, a sort or an argmax."""
    source = indices
    while is_call(source, *RESHAPES):
        source = args_of(source)[0]
    if source.target is aten.argmax.default or (source.args[1:] == (1,) and is_call(source.args[0], *RANKINGS)):
        return indices
    return insert(before, aten.remainder.Scalar, indices, count, type=type_of(indices))


def _gathered(node: Node) -> Node | None:
    """Match `stack[chosen] @ column`, or `row @ stack[chosen]`."""
    if node.target not in MATMULS:
        return None
    left, right = args_of(node)
    for matrices, x, axis in ((left, right, -1), (right, left, -2)):
        if (found := _picked(matrices)) and len(shape_of(x)) > 2 and shape_of(x)[axis] == 1:
            (stack, chosen), width = found, shape_of(x)[-3 - axis]
            if _has_rows_for(shape_of(x)[:-2], chosen):
                rows = _shaped(node, aten.squeeze.dim, x, axis, (*shape_of(x)[:-2], width))
                chosen = _non_negative(node, chosen, shape_of(stack)[0])
                return _unsqueezed(node, _experts(node, rows, stack, chosen, is_transposed=axis == -2), axis)
    return None


def _gathered_einsum(node: Node) -> Node | None:
    """Match an einsum such as "ti,taoi->tao", whose second operand is picked from a stack."""
    if not (terms := einsum_terms(node, lambda operand: bool(_picked(operand)))) or "." in args_of(node)[0]:
        return None
    (a, x), (b, y), out = terms
    if not (found := _picked(y)) or len(set(b)) != len(b) or b[:-2] != out[:-1] or {*b[-2:]} != {a[-1], out[-1]}:
        return None
    (stack, chosen), is_shared = found, a[:-1] == b[:-3]
    if not (is_shared or a[:-1] == b[:-2]) or not _has_rows_for((*shape_of(x)[:-1], *[1] * is_shared), chosen):
        return None
    x, chosen = _unsqueezed(node, x, -2) if is_shared else x, _non_negative(node, chosen, shape_of(stack)[0])
    return _experts(node, x, stack, chosen, is_transposed=b[-1] == out[-1])


def _size(before: Node, x: Node, axis: int) -> Node | int:
    if isinstance(size := shape_of(x)[axis], int):
        return size
    node = insert(before, aten.sym_size.int, x, axis, type=None)
    node.meta["size"] = size
    return node


def _grouped(node: Node) -> Node | None:
    """Match a grouped product over rows sorted by expert. A row's expert is the number of groups that end before it."""
    if node.target not in (qc.grouped_mm.default, aten._grouped_mm.default):
        return None
    x, stack, ends, *rest = args_of(node)
    if not _is_stack(stack) or len(shape_of(x)) != 2 or ends is None or any(rest):
        return None
    indices = TensorType(shape_of(x)[:1], torch.int64)
    rows = insert(node, aten.arange.default, _size(node, x, 0), device=CPU, type=indices)
    ends = cast(node, ends, torch.int64)
    chosen = insert(node, aten.searchsorted.Tensor, ends, rows, right=True, type=indices)
    return _experts(node, x, stack, chosen, is_transposed=True)


def _batched(node: Node) -> Node | None:
    """Match `x [E, T, K] @ stack`, where each expert has rows of its own."""
    if node.target not in MATMULS:
        return None
    x, stack = args_of(node)
    if not _is_stack(stack) or 1 in shape_of(stack) or is_constant(x) or shape_of(x)[:-2] != shape_of(stack)[:1]:
        return None
    count = shape_of(stack)[0]
    each = insert_constant(node, "experts", Constant.of(torch.arange(count)[:, None]))
    chosen = _shaped(node, aten.expand.default, each, [count, _size(node, x, 1)], shape_of(x)[:2])
    return _experts(node, x, stack, chosen, is_transposed=True)


def _batched_einsum(node: Node) -> Node | None:
    """Match an einsum such as "tei,eoi->teo", where each expert has rows of its own."""
    if not (terms := einsum_terms(node, _is_stack)) or "." in args_of(node)[0]:
        return None
    (a, x), (b, stack), out = terms
    if not _is_stack(stack) or 1 in shape_of(stack) or is_constant(x) or len({*a, out[-1]}) != len(a) + 1:
        return None
    if a[:-1] != out[:-1] or a[-2:-1] != b[0] or {*b[1:]} != {a[-1], out[-1]}:
        return None
    count, width = shape_of(stack)[0], shape_of(stack)[b.index(a[-1])]
    if shape_of(x)[-2:] != (count, width):  # einsum broadcasts a size of 1
        return None
    each = insert_constant(node, "experts", Constant.of(torch.arange(count)))
    sizes = [_size(node, x, axis) for axis in range(len(a) - 1)]
    chosen = _shaped(node, aten.expand.default, each, sizes, shape_of(x)[:-1])
    return _experts(node, x, stack, chosen, is_transposed=b[-1] == out[-1])


def _is_row_wise(node: Node) -> bool:
    if not is_tensor(node) or len(shape_of(node)) != 2:
        return False
    if node.target is aten.slice.Tensor:
        return args_of(node)[1] in (1, -1)
    return node.target is qc.norm.default or is_pointwise(node) or _is_flat_experts(node)


def _is_flat_experts(node: Node) -> bool:
    return node.target is qc.float_experts.default and len(shape_of(chosen_of(node))) == 1


def _is_lookup(node: Node) -> bool:
    table, (indices, *others) = args_of(node)
    is_plain = indices and not others and type_of(indices).dtype == torch.int64
    return bool(is_plain) and is_constant(table) and len(shape_of(indices)) == 1


def _comes_from_experts(node: Node) -> bool:
    return any(map(_is_flat_experts, reachable([node], lambda x: tensor_inputs(x) if _is_row_wise(x) else ())))


def by_token(node: Node) -> Node | None:
    """Reshape experts that run on one row for each choice, `[T * k, K]`, to run on `[T, k, K]` or `[T, 1, K]`.

    Each op then treats every token on its own, which is what a decode step needs, and no row is copied.
    """
    if node.target not in RESHAPES or len(shape_of(node)) != 3 or not isinstance(shape_of(node)[1], int):
        return None
    flat, (tokens, choices, width) = args_of(node)[0], shape_of(node)
    if shape_of(flat)[1:] != (width,) or not _comes_from_experts(flat):
        return None

    @functools.cache
    def split(x: Node) -> Node:
        rest = shape_of(x)[1:]
        args: Any
        kwargs: Any
        if is_call(x, aten.repeat_interleave.self_int) and args_of(x)[1:3] == (choices, 0):
            return _unsqueezed(node, args_of(x)[0], 1)
        if is_call(x, aten.index.Tensor) and _is_lookup(x):  # such as each expert's bias
            table, (indices,) = args_of(x)
            return _shaped(node, x.target, table, [spread(indices)], (tokens, choices, *rest))
        if not _comes_from_experts(x):
            return _shaped(node, aten.reshape.default, x, [-1, choices, *rest], (tokens, choices, *rest))
        if _is_flat_experts(x):
            rows, weight, chosen = args_of(x)
            args, kwargs = (split(rows), weight, spread(chosen)), {}
        elif x.target is aten.slice.Tensor:
            args, kwargs = (split(args_of(x)[0]), 2, *x.args[2:]), {}
        else:
            args, kwargs = map_arg((x.args, x.kwargs), lambda y: split(y) if has_rows(y) else y)
        return insert(node, x.target, *args, type=replace(type_of(x), shape=(tokens, choices, *rest)), **kwargs)

    def spread(indices: Node) -> Node:
        if shape_of(indices := split(indices))[1] == choices:
            return indices
        return _shaped(node, aten.expand.default, indices, [-1, choices], (tokens, choices))

    def has_rows(x: Node) -> bool:
        return is_tensor(x) and shape_of(x)[:-1] == shape_of(flat)[:1]

    return split(flat)


RULES = (_gathered, _gathered_einsum, _grouped, _batched, _batched_einsum)
