"""Apply local rules until none fits, merging nodes that compute the same value on the way."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from qcompile.ir.nodes import args_of, is_random, remove_dead
from qcompile.ir.ops import aten
from qcompile.ir.program import constant_of, is_constant

Rule = Callable[[Node], Node | None]
"""Returns an equivalent node, inserting any new nodes ahead of its argument, or `None` if it does not apply."""

Term = tuple[str, Node]  # an einsum's operand, after its letters

ADD = (aten.add.Tensor, aten.add.Scalar)
MUL = (aten.mul.Tensor, aten.mul.Scalar)
DIV = (aten.div.Tensor, aten.div.Scalar)


def apply_rules(graph: fx.Graph, rules: Sequence[Rule]) -> None:
    changed = True
    while changed:
        changed = False
        seen: dict[Hashable, Node] = {}
        for node in list(graph.nodes):
            if node.op != "call_function" or not node.users:
                continue
            result = next(filter(None, (rule(node) for rule in rules)), None)
            if result is None and not is_random(node):
                result = seen.setdefault((node.target, key_of(node.args), key_of(sorted(node.kwargs.items()))), node)
            if result not in (None, node):
                node.replace_all_uses_with(result)
                graph.erase_node(node)
                changed = True
        remove_dead(graph)


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


def einsum_terms(node: Node, is_weight: Callable[[Node], bool]) -> tuple[Term, Term, str] | None:
    """Parse an einsum of two operands into its terms, the weight last, and the letters of its result."""
    if node.target is not aten.einsum.default:
        return None
    equation, operands, *_ = args_of(node)
    inputs, _, out = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not out:
        return None
    other, weight = sorted(zip(inputs.split(","), operands, strict=True), key=lambda term: is_weight(term[1]))
    return other, weight, out


def key_of(value: Any) -> Hashable:
    """A key that is equal for equal arguments."""
    if isinstance(value, list | tuple):
        return tuple(map(key_of, value))
    if isinstance(value, Node):
        return (constant_of(value), value.meta["name"]) if is_constant(value) else value
    return repr(value)  # tells 1 from 1.0 and True
