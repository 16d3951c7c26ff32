"""Fold ops whose inputs are all constants. The result is computed on demand, so no weight is read or copied here."""

import math

from torch.fx import Node
from torch.fx.node import map_arg

from qcompile.ir.interpreter import Placement
from qcompile.ir.nodes import args_of, insert, insert_constant, is_random
from qcompile.ir.ops import aten
from qcompile.ir.program import Constant, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.rewriting import ADD, DIV, MUL

_SMALL = 1024  # elements: a result up to this size may be larger than what it is made from
_AS_CAPTURED = Placement(widened=())


def _fold(node: Node) -> Node | None:
    inputs = node.all_input_nodes
    if not is_tensor(node) or is_random(node) or not all(is_constant(x) and not constant_of(x).format for x in inputs):
        return None
    if not all(isinstance(size, int) for size in shape_of(node)):
        return None
    largest = max(inputs, key=lambda x: constant_of(x).numel, default=None)
    if math.prod(shape_of(node)) > max(_SMALL, sum(constant_of(x).numel for x in inputs)):
        return None
    name = largest.meta["name"] if largest else "constant"
    if largest and node.target is aten.permute.default and list(args_of(node)[1]) in ([1, 0], [0, 2, 1]):
        return insert_constant(node, name, constant_of(largest).transposed)

    operands, target, arguments = {x: constant_of(x) for x in inputs}, node.target, (node.args, node.kwargs)
    assert callable(target)

    def load() -> object:
        args, kwargs = map_arg(arguments, lambda x: _AS_CAPTURED(operands[x].load()))
        return target(*args, **{key: _AS_CAPTURED(value) for key, value in kwargs.items()})

    return insert_constant(node, name, Constant(type_of(node), load))


def _scalar(node: Node) -> Node | None:
    """Replace a float constant with no axes by a literal, which every later rule can read."""
    if node.target not in (*ADD, *MUL, *DIV, aten.sub.Tensor):
        return None
    x, other, *rest = node.args
    if _is_scalar(x) and node.target in MUL:
        x, other = other, x
    if not (_is_scalar(other) and is_tensor(x) and type_of(x) == type_of(node)):
        return None
    assert isinstance(other, Node)
    return insert(node, node.target, x, constant_of(other).load().item(), *rest, type=type_of(node), **node.kwargs)


def _is_scalar(value: object) -> bool:
    return is_constant(value) and not shape_of(value) and type_of(value).dtype.is_floating_point


RULES = (_fold, _scalar)
