"""Derive the step of an encoder-decoder's decoder from the whole model's graph.

What does not depend on the decoder's tokens is the same at every step. If it reaches the decoder only as the keys and
values of attention, then the decoder is a causal model with some attention over fixed keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec, EmbeddingSpec
from qcompile.ir.encoder_decoder import TOKEN_MASK, computed_from, hide_padding, take_positions
from qcompile.ir.nodes import args_of, describe, reachable, rewrite
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import TensorType, copy_graph, is_tensor, shape_of, type_of
from qcompile.runtime.bind import Bound
from qcompile.runtime.encoder_decoder.halves import Cut, is_on_input_sizes
from qcompile.runtime.step import NoStepError, derive_step
from qcompile.runtime.step_graph import Step, cross_attention
from qcompile.runtime.tables import evaluate

_CROSS_BITS = 8  # the keys and values of a long input can be more bytes than the weights


@dataclass(frozen=True)
class DecoderStep:
    """A step, whose `context` is the positions that its tables have, and how new tokens get their positions."""

    step: Step
    counter: Callable[[Tensor, int], Tensor] | None  # of the tokens and the count before them; if `None`, the slots


def derive_decoder_step(bound: Bound) -> DecoderStep:
    """May raise `NoStepError`."""
    cut = Cut(graph := copy_graph(bound.module.graph), bound.program.signature)
    others = [x for name, x in cut.inputs.items() if x is not cut.tokens and name != TOKEN_MASK]
    if isinstance(cut.length, int) or any(cut.length in shape_of(x) for x in others):
        raise NoStepError("the graph ties the count of the decoder's tokens to the example's, or to another input's")
    for node in (x for x in cut.conditions() if cut.reads_length(x) and not is_on_input_sizes(x)):
        raise NoStepError(f"{describe(node)} is a condition on the decoder's values")
    _mark_crosses(cut, _CROSS_BITS if bound.rounds_activations else 0)
    with graph.inserting_after(cut.tokens):
        positions, mask = graph.placeholder("positions"), graph.placeholder("mask")  # the second goes first
    positions.meta["type"] = mask.meta["type"] = TensorType(shape_of(cut.tokens), torch.int64)
    for node in sorted(x for x in computed_from(cut.tokens) if x.target is qc.attention.default):
        if args_of(node)[3] not in (None, cut.inputs.get(TOKEN_MASK)):
            raise NoStepError(f"{describe(node)} finds its padding elsewhere than in {TOKEN_MASK}")
    hide_padding(graph, cut.tokens, mask)
    cut.keep([cut.logits])
    _drop_other_inputs(cut)
    counter = _with_counted_positions(bound, cut, positions)
    take_positions(graph, cut.tokens, positions)
    step = derive_step(bound, graph=graph)
    if step.end_position is not None:
        raise NoStepError(f"the decoder computes differently from position {step.end_position} on")
    return DecoderStep(replace(step, context=_context(step)), counter)


def _mark_crosses(cut: Cut, bits: int) -> None:
    """Replace each attention over the encoder's result by `cross_attention`."""
    crosses = cut.crosses()
    if len({(shape_of(args_of(node)[1])[2], args_of(node)[3]) for node in crosses}) != 1:
        raise NoStepError("the decoder has no attention over the encoder's result alone, or has several kinds")
    for number, node in enumerate(crosses):
        q, k, v, padding, mask, scale, causal, window, softcap, *terms = args_of(node)
        is_fixed = all(not cut.reads_length(x) for x in (k, v, padding) if x)
        if mask or causal or window or any(terms) or not is_fixed or shape_of(q)[::2] != shape_of(cut.tokens):
            raise NoStepError(f"{describe(node)} attends over the encoder's result with more than its padding")
        heads = shape_of(q)[1], shape_of(k)[1], shape_of(k)[3], shape_of(v)[3]
        rewrite(node, cross_attention, q, number).meta["spec"] = AttentionSpec(*heads, scale, 0, softcap, bits)


def _drop_other_inputs(cut: Cut) -> None:
    batch = shape_of(cut.tokens)[0]
    for node in cut.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if (size := shape_of(args_of(node)[0])[args_of(node)[1]]) in (batch, cut.length):
            node.args = cut.tokens, int(size != batch)
    cut.keep([cut.logits])
    for name, node in cut.inputs.items():
        if node is not cut.tokens:
            if node.users:
                raise NoStepError(f"the decoder needs {name} for more than its attention's keys, values and padding")
            cut.graph.erase_node(node)


def _with_counted_positions(bound: Bound, cut: Cut, positions: Node) -> Callable[[Tensor, int], Tensor] | None:
    """Where the decoder numbers its tokens with a running sum, as to skip padding, make those numbers its positions.

    Gives the function that computes them. As in transformers, the sum goes on from the count of cached tokens.
    """
    tokens, later = cut.tokens, computed_from(cut.tokens)

    def is_integers(x: Node) -> bool:
        return is_tensor(x) and shape_of(x) == shape_of(tokens) and not type_of(x).dtype.is_floating_point

    sums = [x for x in later if x.target is aten.cumsum.default and is_integers(x) and args_of(x)[1] in (1, -1)]
    if len(sums) != 1:
        return None
    numbers = max(reachable(sums, lambda x: filter(is_integers, x.users)))
    graph, copies = fx.Graph(), dict[Node, Node]()
    copies[tokens], cached = graph.placeholder("tokens"), graph.placeholder("cached")
    for node in sorted(reachable([numbers]) - {tokens}):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in sums:
            copies[node] = graph.call_function(torch.add, (copies[node], cached))
    graph.output(graph.call_method("long", (copies[numbers],)))
    numbers.replace_all_uses_with(positions)
    cut.keep([cut.logits])
    return fx.GraphModule(bound.module, graph).forward


def _context(step: Step) -> int | None:
    """The count of positions for which each lookup by position stays within its table."""
    module, context = step.module, None
    ids, mask, positions, slots = module.graph.find_nodes(op="placeholder")
    by_position = (computed_from(positions) | computed_from(slots)) - computed_from(ids)
    for node in sorted(by_position):
        if isinstance(spec := node.meta.get("spec"), EmbeddingSpec):
            lookups = [(args_of(node)[0], spec.weight.rows)]
        elif node.target is aten.index.Tensor:
            lookups = list(zip(args_of(node)[1], shape_of(args_of(node)[0]), strict=False))
        elif node.target is aten.index_select.default:
            lookups = [(args_of(node)[2], shape_of(args_of(node)[0])[args_of(node)[1]])]
        else:
            continue
        for index, rows in (x for x in lookups if x[0] in by_position):
            count = min(rows, context or rows)
            row = torch.arange(count, device=step.device)[None]
            values = evaluate(module, index, {ids: row, mask: row, positions: row, slots: row[0]})
            largest = values.movedim(values.shape.index(count), 0).reshape(count, -1).amax(1)
            if largest[0] < largest[-1] or count == 1:  # or else all positions read one row, as of token types
                context = int((largest < rows).cumprod(0).sum())
    return context
