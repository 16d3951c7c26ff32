"""A language model may compute differently once its text passes some length, as LongRoPE does.

Its graph then has conditions on the highest position. A *phase* is a range of that position in which none changes.
"""

import torch
from torch import fx
from torch.fx import Node

from qcompile.ir.interpreter import Placement, evaluate
from qcompile.ir.nodes import args_of, is_call, is_pointwise, reachable, remove_dead, replace_node
from qcompile.ir.ops import aten
from qcompile.ir.program import copy_graph, is_tensor, shape_of, type_of

_POSITIONS = 2**22  # the conditions are tried at each of these


def with_phase(graph: fx.Graph, highest: int) -> int | None:
    """Keep only the choices that hold at this `highest` position. Gives the position where the next phase starts."""
    ends, sources = list[int](), highest_positions(graph)
    for node in reachable(sources, lambda x: filter(_is_scalar, x.users)):
        choices = [x for x in node.users if is_call(x, aten.where.self) and x.args[0] is node]
        if not choices or not all(x in sources or _is_scalar(x) for x in _behind(node, sources)):
            continue
        holds = evaluate(node, dict.fromkeys(sources, torch.arange(highest, _POSITIONS, device="cpu")), Placement())
        ends += (highest + (holds != holds[0]).nonzero()[:1, 0]).tolist()
        for choice in choices:
            if is_tensor(chosen := args_of(choice)[1 if holds[0] else 2]) and type_of(chosen) == type_of(choice):
                replace_node(choice, chosen)
    remove_dead(graph)
    return min(ends, default=None)


def highest_positions(graph: fx.Graph) -> list[Node]:
    """The nodes that are `position_ids.max()`."""
    return [x for x in graph.find_nodes(op="placeholder")[2].users if x.target is aten.max.default]


def end_of_phases(graph: fx.Graph) -> int | None:
    """The position from which the graph uses the highest one for more than choices, as dynamic RoPE does."""
    start = 0 if highest_positions(graph) else None
    while start is not None:
        end = with_phase(phase := copy_graph(graph), start)
        if highest_positions(phase):
            return start
        start = end
    return None


def _is_scalar(node: Node) -> bool:
    return is_pointwise(node) and is_tensor(node) and not shape_of(node)


def _behind(node: Node, sources: list[Node]) -> set[Node]:
    return reachable([node], lambda x: () if x in sources else x.all_input_nodes)
