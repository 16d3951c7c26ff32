"""Compute ahead of time the nodes of a step that depend on one integer for each token, such as rope's angles."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.program import shape_of

_ROWS = 4096  # computed at a time


def position_table(module: fx.GraphModule, node: Node, positions: range, device: torch.device) -> Tensor:
    """The values `[positions, width]` of a node that depends on the positions alone, or on the slots or the mask."""
    ids, mask, position_ids, slots = module.graph.find_nodes(op="placeholder")[:4]
    axis, parts = shape_of(node).index(shape_of(ids)[1]), []
    for row in torch.arange(positions.start, positions.stop, device=device)[None].split(_ROWS, 1):
        value = evaluate(module, node, {ids: row, mask: row, position_ids: row, slots: row[0]})
        parts.append(value.movedim(axis, 0).reshape(row.shape[1], -1))
    return torch.cat(parts).contiguous()


def evaluate(module: fx.GraphModule, node: Node, values: dict[Node, Any]) -> Any:
    """Run `node` in torch, and whatever it needs that is not among `values`."""
    if node not in values:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: evaluate(module, source, values))
        target = operator.attrgetter(node.target)(module) if isinstance(node.target, str) else node.target
        values[node] = target if node.op == "get_attr" else target(*args, **kwargs)
    return values[node]
