"""Rewrites that adapt a text model's graph, in place, to one kind of call. They work before or after binding."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.language import TokenTypes
from qcompile.ir.nodes import args_of, insert, is_pointwise, reachable, rewrite
from qcompile.ir.ops import EMBEDDINGS, add_terms, aten, qc
from qcompile.ir.program import is_tensor, shape_of, type_of

Change = Callable[[fx.Graph], None]
LAST_POSITION = "last_position"  # in the `meta` of the slice that `with_last_position` inserts
LOOKUP = "lookup"  # in the `meta` of the last node of a lookup that `expand_tables` has made into several


def without_padding(graph: fx.Graph) -> None:
    """Drop the padding mask, for a call whose mask is all ones. Causal attention then needs no `[L, L]` mask."""
    for node in graph.find_nodes(op="call_function", target=qc.attention.default):
        node.update_arg(3, None)


def with_documents_apart(graph: fx.Graph) -> None:
    """Keep each token within its own document, for a call with a mask of ones and positions that jump."""
    ids, mask, positions = graph.find_nodes(op="placeholder")[:3]
    length, first = shape_of(ids)[1], next(node for node in graph.nodes if node.op != "placeholder")
    same, from_mask = insert(first, same_document, positions, type=None), {mask}
    for node in list(graph.nodes):
        if node.target in (qc.attention.default, qc.top_keys.default) and args_of(node)[3] is mask:
            chosen = args_of(node)[4]  # by an indexer, which has kept to the document already
            rewrite(node, node.target, *args_of(node)[:3], None, chosen or same, *args_of(node)[5:])
        elif from_mask.isdisjoint(node.all_input_nodes):
            continue
        elif is_tensor(node) and type_of(node).dtype == torch.bool and shape_of(node)[2:] == (length, length):
            users = list(node.users)  # this is where the padding becomes a mask that the model's own ops apply
            apart = insert(node.next, operator.and_, node, same, type=type_of(node))
            for user in users:
                user.replace_input_with(node, apart)
        elif node.target is not aten.sym_size.int:
            from_mask.add(node)


def same_document(positions: Tensor) -> Tensor:
    """A mask `[B, 1, L, L]` of the pairs of tokens that are in the same document."""
    documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return documents[:, None, :, None] == documents[:, None, None, :]


@functools.cache
def with_token_types(way: TokenTypes) -> Change:
    """The rewrite that adds the token types as a last input."""

    def change(graph: fx.Graph) -> None:
        types = _new_input(graph, "token_types")
        for index, (lookup, ids) in enumerate(lookups_of(graph)):
            if index != way.lookup:
                continue
            steps, own = _between(ids, lookup), dict[Node, Node]()
            if way.is_added:
                with graph.inserting_before(lookup):
                    for step in steps:
                        own[step] = graph.node_copy(step, lambda x: own.get(x, x))  # noqa: B023
                users = list(lookup.users)
                total = insert(lookup.next, aten.add.Tensor, own[lookup], lookup, type=type_of(lookup))
                for user in users:
                    user.replace_input_with(lookup, total)
            for step in steps:
                step.replace_input_with(ids, types)

    return change


def lookups_of(graph: fx.Graph) -> list[tuple[Node, Node]]:
    """Each embedding lookup, with the node that gives its indices."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.target in EMBEDDINGS or node.op == "call_module" or node.meta.get(LOOKUP):
            x = node.args[node.target is aten.embedding.default]
            while node.meta.get(LOOKUP) and type_of(x).dtype.is_floating_point:
                x = x.args[0]
            if not type_of(x).dtype.is_floating_point:
                for step in _between(x, node):
                    found.pop(step, None)
                found[node] = x
    return list(found.items())


def _between(ids: Node, lookup: Node) -> list[Node]:
    """The nodes that compute a lookup from its indices, in order."""
    steps = reachable([lookup], lambda node: (x for x in node.all_input_nodes if x is not ids and x.op != "get_attr"))
    return sorted(steps)


def _new_input(graph: fx.Graph, name: str) -> Node:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        return graph.placeholder(name)


def with_chosen_positions(graph: fx.Graph) -> None:
    """Add a last input that indexes the positions whose logits are wanted, and run the head only on those."""
    chosen, (x, head) = _new_input(graph, "chosen"), _head(graph)
    head[-1].replace_input_with(x, insert(head[-1], _at_positions, x, chosen, type=None))


def _at_positions(x: Tensor, chosen: Tensor | slice) -> Tensor:
    return x[:, chosen].contiguous()


def with_last_position(graph: fx.Graph) -> None:
    """Run the head only on the last position."""
    x, head = _head(graph)
    batch, _, width = shape_of(x)
    last = insert(head[-1], aten.slice.Tensor, x, 1, -1, None, type=replace(type_of(x), shape=(batch, 1, width)))
    head[-1].replace_input_with(x, last)
    last.meta[LAST_POSITION] = True
    for node in head[1:]:
        node.meta["type"] = replace(type_of(node), shape=(batch, 1, shape_of(node)[-1]))


def _head(graph: fx.Graph) -> tuple[Node, list[Node]]:
    """Find the final nodes that treat each position separately. Return their input, and the nodes, last first."""
    chain = [graph.output_node()]
    (x,) = args_of(chain[0])[0]
    while len(x.users) == 1 and (x.op == "call_module" or is_pointwise(x) or x.target is add_terms):
        if x.target is add_terms:  # three products of one rotated input
            products = x.all_input_nodes[:3]
            chain += [x, *products, rotated := products[0].all_input_nodes[0]]
            x = rotated.all_input_nodes[0]
            continue
        sources = [source for source in x.all_input_nodes if source.op != "get_attr"]
        if len(sources) != 1 or shape_of(sources[0])[:-1] != shape_of(x)[:-1]:
            break
        chain.append(x)
        x = sources[0]
    return x, chain
