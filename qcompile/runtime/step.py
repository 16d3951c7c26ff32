"""Derive a causal model's prefill and decode step from its forward graph.

If only state ops look across positions, and they look only back, then the outputs for new tokens need nothing of the
old ones but those ops' states.
"""

import torch
from torch import fx
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec, EmbeddingSpec
from qcompile.ir.interpreter import Placement
from qcompile.ir.nodes import args_of, describe, reachable, remove_dead, rewrite
from qcompile.ir.ops import aten, qc
from qcompile.ir.phases import with_phase
from qcompile.ir.program import Program, TensorType, copy_graph, shape_of
from qcompile.ir.state import RECURRENCES
from qcompile.ir.variants import with_last_position
from qcompile.passes.lower import launch
from qcompile.runtime.bind import Bound, lowered, require
from qcompile.runtime.positionwise import count_by_slots, is_positionwise
from qcompile.runtime.step_graph import (
    CACHED,
    Step,
    cached_attention,
    cached_top_keys,
    causal_attention,
    cross_attention,
)
from qcompile.system.torch_private import lazy_graph_module


class NoStepError(Exception):
    """The graph has no step. The message names the node in the way."""


def derive_step(bound: Bound, phase: int = 0, graph: fx.Graph | None = None) -> Step:
    """Give each state op a state, and keep only the last position's logits. May raise `NoStepError`.

    The step serves texts whose highest position is from `phase` up to its `end_position`. `graph` is an edited
    copy of the bound one, for a model that is not itself a causal model.
    """
    graph = graph or copy_graph(bound.module.graph)
    layers, owners, end_position = to_step(graph, phase)
    with_last_position(graph)
    (logits,) = args_of(graph.output_node())[0]
    vocabulary, dtype = shape_of(logits)[-1], bound.program.dtype
    cache_dtype = torch.float32 if dtype == torch.float64 else dtype
    module, limits = lazy_graph_module(bound.module, graph), bound.program.signature.language_model
    context = limits.context if limits else None
    return Step(module, layers, owners, vocabulary, cache_dtype, bound.machine.device, context, end_position)


def why_no_step(program: Program) -> str | None:
    """What keeps a language model's program from having a step, if anything does. This builds no kernel."""
    try:
        to_step(lowered(program, Placement.in_float32(program)).graph, 0)
    except NoStepError as error:
        return str(error)
    return None


def to_step(graph: fx.Graph, phase: int) -> tuple[tuple[AttentionSpec, ...], tuple[int, ...], int | None]:
    """Change a lowered or bound graph to run new tokens alone. Gives a `Step`'s layers, owners and end position."""
    ids, mask, positions = graph.find_nodes(op="placeholder")
    tokens = shape_of(ids)
    with graph.inserting_after(positions):
        slots = graph.placeholder("slots")
    slots.meta["type"] = TensorType(tokens[1:], torch.int64)
    end_position = with_phase(graph, phase)
    layers, owners = _with_caches(graph, mask)
    for node in list(graph.nodes):
        if node.target in (require, aten._assert_scalar.default):
            graph.erase_node(node)  # the proof has turned any that a text can break into `longest_text`
        else:
            count_by_slots(node, slots)
    remove_dead(graph)
    varying = reachable([ids, mask, positions, slots], lambda node: node.users)
    for node in filter(varying.__contains__, graph.nodes):
        if isinstance(node.meta.get("spec"), EmbeddingSpec):
            node.kwargs = {"may_wait": False}
        elif node.target in (launch, cross_attention) or (node.target in RECURRENCES and shape_of(node)[:2] == tokens):
            continue
        elif node.op == "call_function" and node.target not in CACHED and not is_positionwise(node):
            raise NoStepError(f"{describe(node)} may look across positions, and has no state that qcompile knows")
    return layers, owners, end_position


def _with_caches(graph: fx.Graph, mask: Node) -> tuple[tuple[AttentionSpec, ...], tuple[int, ...]]:
    """Replace attention and its indexers by the nodes of `CACHED`. Gives `Step.layers` and `Step.owners`."""
    layers, owners, caches = list[AttentionSpec](), list[int](), dict[object, int]()
    for node in graph.find_nodes(op="call_function", target=qc.attention.default):
        found = causal_attention(node, may_be_sparse=True)
        if not found or args_of(node)[3] is not mask or shape_of(node)[::2] != shape_of(mask):
            raise NoStepError(f"{describe(node)} has a mask that is not causal, a window, a chunk and padding alone")
        layer, q, k, v = found
        owners.append(caches.setdefault((k, v, layer.reach, layer.cache_bits), len(layers)))
        sparse = {"chosen": chosen} if (chosen := args_of(node)[4]) else {}
        rewrite(node, cached_attention, q, k, v, len(layers), *args_of(node)[-3:], **sparse)
        layers.append(layer)
    for node in graph.find_nodes(op="call_function", target=qc.top_keys.default):
        q, k, weights, padding, other, count = args_of(node)
        if padding is not mask or other or any(x.kwargs.get("chosen") is not node for x in node.users):
            raise NoStepError(f"{describe(node)} does not just choose among the keys that causal attention sees")
        rewrite(node, cached_top_keys, q, k, weights, len(layers), count)
        owners.append(len(layers))
        layers.append(AttentionSpec(shape_of(q)[2], 1, shape_of(k)[3], 0, 1.0))
    return tuple(layers), tuple(owners)
