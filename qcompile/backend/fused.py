"""Decompose the fused ops of torch's transformer layers, so that their linears can be quantized.

In inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` each run as one op, and Dynamo records that op.
"""

import gc
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from qcompile.system.torch_private import fused_attention, fused_encoder_layer

_PADDING = 1  # the `mask_type` of a mask that is [batch, length]


def decompose_fused(graph: fx.Graph, inputs: Mapping[fx.Node, object]) -> None:
    """Replace each fused op in `graph` by a Python function. `inputs` holds the value of each placeholder."""
    for node in graph.find_nodes(op="call_function", target=fused_attention):
        node.target = _attention
    layers = graph.find_nodes(op="call_function", target=fused_encoder_layer)
    nested = _nested_weights() if any(node.args[-1] == _PADDING for node in layers) else set()
    for node in layers:
        is_nested = node.args[-1] == _PADDING and id(inputs.get(node.args[3])) in nested and _is_in_encoder(node)  # type: ignore[arg-type]
        node.target = _nested_layer if is_nested else _layer


def _nested_weights() -> set[int]:
    """The ids of the weights of each encoder that skips padding. A graph has no link to them, so search the heap."""
    encoders = (x for x in _all_objects() if issubclass(type(x), nn.TransformerEncoder))
    return {id(weight) for x in encoders if getattr(x, "use_nested_tensor", False) for weight in x.parameters()}


def _all_objects() -> list[Any]:
    """List all objects, even after `gc.freeze`, which servers call. If that hid an encoder, it hid the class too."""
    if any(x is nn.TransformerEncoder for x in gc.get_objects()):
        return gc.get_objects()
    gc.collect()  # or the garbage would be frozen as well
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


def _is_in_encoder(node: fx.Node) -> bool:
    """Whether the encoder's own `forward` calls this layer. Neither of Dynamo's stacks has the frames of torch.nn."""
    *callers, (path, _) = node.meta.get("nn_module_stack", {}).values() or [("", None)]
    if callers and callers[-1][1].forward is nn.TransformerEncoder.forward:
        return True
    is_the_compiled_method = re.search(r"__self__\.layers\.\d+$", path)
    users_line = (node.meta.get("stack_trace") or "").rpartition('File "')[2]
    return bool(is_the_compiled_method or re.search(r"super\(.*\)\.forward\(", users_line))


def _attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> tuple[Tensor, Any]:
    """The fused attention op, which torch uses only for self-attention. It treats a mask of any dtype as boolean."""
    qkv_weight, qkv_bias, out_weight, out_bias, mask, needs_weights, averages, mask_type = rest
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in F.linear(query, qkv_weight, qkv_bias).chunk(3, -1))
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    if needs_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1)
        y, weights = weights @ v, weights.mean(1) if averages else weights
    else:
        y, weights = F.scaled_dot_product_attention(q, k, v, seen), None
    return F.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (is_gelu, is_norm_first, eps), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    norm = partial(F.layer_norm, normalized_shape=(width,), eps=eps)

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *up)), *down)

    for sublayer, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = x + sublayer(norm(x, weight=weight, bias=bias))
        else:
            x = norm(x + sublayer(x), weight=weight, bias=bias)
    return x


def _nested_layer(*args: Any) -> Tensor:
    """A layer that gives zeros at padding, as torch's nested tensors do when all padding is at the ends of rows."""
    is_padding = args[-2] != 0
    is_at_the_ends = (is_padding == (is_padding.cumsum(-1) > 0)).all()
    return _layer(*args).masked_fill((is_padding & is_at_the_ends)[..., None], 0)
