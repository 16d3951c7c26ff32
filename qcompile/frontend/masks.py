"""Drop indexing by a boolean mask whose entries are all one known value.

A model that sends each sequence to one of several modules makes such masks when the call leaves the choice to it.
The modules that get no rows then leave the graph, so that they are kept with the model's own code.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from qcompile.ir.nodes import args_of, arguments_of, is_pointwise, is_random, packet_of, remove_dead, replace_node
from qcompile.ir.ops import aten
from qcompile.ir.program import Program, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.dispatch import drop_unused_counts

_FILLS = {aten.zeros: 0, aten.ones: 1, aten.new_zeros: 0, aten.new_ones: 1, aten.full: None, aten.new_full: None}
_MOST_OPS = 4  # between a fill and the mask


def drop_uniform_masks(program: Program) -> None:
    has_changed = False
    for node in program.find(aten.index.Tensor, aten.index_put.default):
        x, (mask, *others), *rest = args_of(node)
        if others or not mask or type_of(mask).dtype != torch.bool or len(shape_of(mask)) != 1:
            continue
        if (value := _value(mask)) is None:
            continue
        if value and not rest:
            _rename(program, shape_of(node)[0], shape_of(x)[0])
            replace_node(node, x)
        elif rest and not value:
            replace_node(node, x)
        elif rest and not rest[1] and type_of(rest[0]) == type_of(node):
            replace_node(node, rest[0])
        has_changed = True
    if has_changed:
        remove_dead(program.graph)
        drop_unused_counts(program)


def _value(node: Node, depth: int = _MOST_OPS) -> Tensor | None:
    """The one value of all of a tensor's entries, if the graph shows that it has one."""
    if not is_tensor(node) or is_random(node):
        return None
    if packet_of(node) in _FILLS:
        value: Any = arguments_of(node).get("fill_value", _FILLS[packet_of(node)])
        return None if isinstance(value, Node) else torch.full((1,), value, dtype=type_of(node).dtype, device="cpu")
    if (
        not depth
        or not is_pointwise(node)
        or node.kwargs.get("device")
        or not all(map(_has_axes, node.all_input_nodes))
    ):
        return None
    values = {x: _value(x, depth - 1) for x in node.all_input_nodes}
    if any(x is None for x in values.values()):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _has_axes(node: Node) -> bool:
    """A tensor with none promotes types in another way than the stand-in for it would."""
    return is_tensor(node) and bool(shape_of(node))


def _rename(program: Program, count: object, size: object) -> None:
    """Write `size` for the symbol that export gave to the number of rows that a mask picks."""

    def renamed(x: object) -> object:
        return x.subs(count, size) if hasattr(x, "subs") and x.has(count) else x  # type: ignore[attr-defined]

    for node in list(program.graph.nodes) if count != size else ():
        if count in getattr(node.meta.get("condition"), "free_symbols", ()):  # that it is from 0 to `size`
            program.graph.erase_node(node)
        elif is_tensor(node):
            node.meta["type"] = replace(type_of(node), shape=tuple(map(renamed, shape_of(node))))
        elif "size" in node.meta:
            node.meta["size"] = renamed(node.meta["size"])
