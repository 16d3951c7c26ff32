"""Every product with a constant matrix becomes `linear(x, weight, bias)`, and every lookup `embedding(table, ids)`."""

from dataclasses import replace

from torch.fx import Node, map_arg

from qcompile.ir.nodes import (
    args_of,
    either_order,
    insert,
    insert_constant,
    is_call,
    is_layer,
    is_pointwise,
    permuted,
    weight_of,
)
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Program, TensorType, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.rewriting import ADD, einsum_terms
from qcompile.passes.canonicalize.views import transposed

MATMULS = (aten.matmul.default, aten.mm.default, aten.bmm.default)


def _is_matrix(value: Node) -> bool:
    return is_constant(value) and len(shape_of(value)) == 2


def _linear(before: Node, x: Node, matrix: Node, bias: Node | None = None) -> Node:
    """Insert a linear that computes `x @ matrix + bias`."""
    weight = insert_constant(before, matrix.meta["name"], constant_of(matrix).transposed)
    return insert(before, aten.linear.default, x, weight, bias, type=type_of(x).with_width(shape_of(matrix)[1]))


def _explicit_arguments(node: Node) -> Node | None:
    if node.target is aten.linear.default and len(node.args) != 3:
        return insert(node, aten.linear.default, *args_of(node), type=type_of(node))
    if node.target is aten.embedding.default and (len(node.args) != 2 or node.kwargs):  # the rest is for gradients
        return insert(node, aten.embedding.default, *node.args[:2], type=type_of(node))
    return None


def _addmm(node: Node) -> Node | None:
    if node.target is not aten.addmm.default:
        return None
    bias, x, matrix, beta, alpha = args_of(node)
    if not (_is_matrix(matrix) and beta == alpha == 1):
        return None
    if shape_of(bias) == shape_of(node)[-1:]:
        return _linear(node, x, matrix, bias)
    return insert(node, aten.add.Tensor, _linear(node, x, matrix), bias, type=type_of(node))


def _matmul(node: Node) -> Node | None:
    if node.target not in MATMULS:
        return None
    left, right = args_of(node)
    has_matrices = min(len(shape_of(left)), len(shape_of(right))) >= 2
    if has_matrices and shape_of(left)[-1] == 1:  # an outer product, as in positions times frequencies
        return insert(node, aten.mul.Tensor, left, right, type=type_of(node))
    if _is_matrix(right):
        return _linear(node, left, right)
    if has_matrices and _is_matrix(left):  # W x = (x' W')'
        result = type_of(x := transposed(node, right)).with_width(shape_of(left)[0])
        return transposed(node, insert(node, aten.linear.default, x, left, None, type=result))
    return None


def _einsum(node: Node) -> Node | None:
    """Rewrite an einsum that sums over one index as a `matmul` between permutations."""
    if not (terms := einsum_terms(node, _is_matrix)):
        return None
    (a, x), (b, y), out = terms
    spread = "".join(chr(0x3B1 + axis) for axis in range(len(shape_of(x)) - len(a) + 3))
    a, b, out = (term.replace("...", spread) for term in (a, b, out))
    summed = set(a + b) - set(out)
    if (len(set(a)), len(set(b))) != (len(shape_of(x)), len(shape_of(y))) or len(summed) != 1:
        return None
    (k,) = summed
    shared = [index for index in a if index in b and index != k]
    own_a, own_b = [index for index in a if index not in b], [index for index in b if index not in a]
    sizes = dict(zip(a, shape_of(x), strict=True)), dict(zip(b, shape_of(y), strict=True))
    if k not in a or k not in b or any(sizes[0][index] != sizes[1][index] for index in [k, *shared]):
        return None
    if len(own_b) != 1 or not (len(own_a) == 1 or (_is_matrix(y) and not shared)):
        return None
    x = permuted(node, x, [a.index(index) for index in [*shared, *own_a, k]])
    y = permuted(node, y, [b.index(index) for index in [*shared, k, *own_b]])
    product = insert(node, aten.matmul.default, x, y, type=type_of(x).with_width(shape_of(y)[-1]))
    return permuted(node, product, [[*shared, *own_a, *own_b].index(index) for index in out])


def _bias(node: Node) -> Node | None:
    for y, bias in either_order(node, ADD):
        lacks_bias = is_call(y, aten.linear.default) and len(y.users) == 1 and args_of(y)[2] is None
        if lacks_bias and is_constant(bias) and type_of(bias) == replace(type_of(y), shape=shape_of(y)[-1:]):
            return insert(node, aten.linear.default, *y.args[:2], bias, type=type_of(node))
    return None


def settle_widths(program: Program) -> None:
    """Replace a symbolic width of a linear's input, such as `32 * (s // (s // 2))`, by its weight's width."""
    known = {
        shape_of(node.all_input_nodes[0])[-1]: shape_of(weight_of(node))[1]
        for node in program.find(aten.linear.default)
        if is_layer(node)
    }
    known = {size: width for size, width in known.items() if not isinstance(size, int)}
    for node in filter(is_tensor, program.graph.nodes) if known else ():
        node.meta["type"] = replace(type_of(node), shape=tuple(known.get(size, size) for size in shape_of(node)))
    widths = {str(size): width for size, width in known.items()}  # an input's own axis may be among them
    shapes = (tuple(widths.get(getattr(x, "name", ""), x) for x in spec.shape) for spec in program.signature.inputs)
    inputs = tuple(replace(spec, shape=shape) for spec, shape in zip(program.signature.inputs, shapes, strict=True))
    program.signature = replace(program.signature, inputs=inputs)


def keep_leading_axes(node: Node) -> Node | None:
    """Move a flatten past a row-wise op, `f(x.flatten(0, -2)) = f(x).flatten(0, -2)`, until its inverse cancels it."""
    is_row_wise = node.target in (aten.linear.default, qc.norm.default) or is_pointwise(node)
    if not (is_row_wise and is_tensor(node) and len(shape_of(node)) == 2):
        return None
    sources = {}
    for x in node.all_input_nodes:
        if is_constant(x) and (len(shape_of(x)) < 2 or node.target is aten.linear.default):
            continue
        if not is_call(x, *RESHAPES) or len(shape_of(x)) != 2 or shape_of(x)[0] != shape_of(node)[0]:
            return None
        sources[x] = source = args_of(x)[0]
        if len(shape_of(source)) < 3 or shape_of(source)[-1] != shape_of(x)[-1]:
            return None
    leading = {shape_of(source)[:-1] for source in sources.values()}
    if len(leading) != 1 or (node.target is aten.linear.default and list(sources) != [node.args[0]]):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: sources.get(x, x))
    result = TensorType((*leading.pop(), shape_of(node)[-1]), type_of(node).dtype)
    moved = insert(node, node.target, *args, type=result, **kwargs)
    return insert(node, aten.flatten.using_ints, moved, 0, -2, type=type_of(node))


RULES = (_explicit_arguments, _addmm, _matmul, _einsum, _bias)
