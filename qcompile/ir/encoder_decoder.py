"""How transformers' `generate` calls an encoder-decoder, and how those calls map to its graph.

`generate` calls the encoder once. It then calls `forward` with the encoder's result, the new tokens and a cache.
"""

import torch
from torch import fx
from torch.fx import Node

from qcompile.ir.nodes import args_of, is_call, reachable
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import TensorType, shape_of, type_of

TOKENS, TOKEN_MASK, TOKEN_POSITIONS = "decoder_input_ids", "decoder_attention_mask", "decoder_position_ids"
ENCODER_MASK = "attention_mask"
LOGITS, ENCODED = "logits", "encoder_last_hidden_state"  # the results


def computed_from(x: Node) -> set[Node]:
    """`x` and the nodes that depend on its values, not only on its shape."""
    return reachable([x], lambda node: (user for user in node.users if user.target is not aten.sym_size.int))


def hide_padding(graph: fx.Graph, tokens: Node, mask: Node) -> None:
    """Make `mask` the padding of the decoder's causal attention."""
    for node in computed_from(tokens).intersection(graph.find_nodes(op="call_function", target=qc.attention.default)):
        if args_of(node)[6]:
            node.update_arg(3, mask)


def take_positions(graph: fx.Graph, tokens: Node, positions: Node) -> None:
    """Read `positions` wherever the decoder makes its default ones, which are `arange(length)` in each row."""
    for node in [x for x in graph.nodes if is_call(x, aten.repeat.default, aten.expand.default)]:
        source = args_of(node)[0]
        while is_call(source, *RESHAPES) and shape_of(source) == (1, shape_of(tokens)[1]):
            source = args_of(source)[0]
        is_range = is_call(source, aten.arange.default) and shape_of(source) == shape_of(tokens)[1:]
        if is_range and type_of(node) == TensorType(shape_of(tokens), torch.int64):
            node.replace_all_uses_with(positions)
