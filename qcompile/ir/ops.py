"""The `qcompile::` ops, each defined in plain torch.

That definition is the reference for every generated kernel, and the fallback where none can be built. The ops are
registered as composites, so autograd, fake tensors and export trace through them. The interpreter itself calls the
three that take a `PackedWeight`, which torch cannot pass. Sums are float32 or wider, whatever the input.
"""

import inspect
import math
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.encodings import PackedWeight
from qcompile.ir.hadamard import hadamard
from qcompile.ir.patches import Patches
from qcompile.ir.rounding import Rounding, cache_codes

_LIBRARY = torch.library.Library("qcompile", "FRAGMENT")
_Function = TypeVar("_Function", bound=Callable[..., Tensor])
_QUERIES_AT_A_TIME = 512  # where `attention` needs a mask, so that its size is linear in the length
_DEQUANTIZED_ELEMENTS = 1 << 22  # how much of a weight `linear` holds in float at a time

qc: Any = torch.ops.qcompile
aten: Any = torch.ops.aten

PACKED_OPS: dict[object, Callable[..., Tensor]] = {}
"""The plain-torch definition of each op that takes a `PackedWeight`."""


def define(function: _Function) -> _Function:
    """Register a function as the `qcompile::` op of its name."""
    _LIBRARY.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(function.__name__, function, "CompositeImplicitAutograd")
    return function


def define_opaque(like: str) -> Callable[[_Function], _Function]:
    """`define` for a function that loops over a size. A trace does not enter it, and so keeps that size dynamic.

    Its result has the type of its argument `like`. Its backward pass runs the function again, under autograd.
    """

    def declare(function: _Function) -> _Function:
        name, position = f"qcompile::{function.__name__}", list(inspect.signature(function).parameters).index(like)

        def save(ctx: Any, inputs: tuple[Tensor | None, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs)

        @torch.enable_grad()
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
            inputs = [None if x is None else x.detach().requires_grad_(is_needed) for x, is_needed in pairs]
            function(*inputs).backward(gradient)
            return tuple(None if x is None else x.grad for x in inputs)

        _LIBRARY.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(function.__name__, lambda *args: args[position].new_empty(args[position].shape), "Meta")
        torch.library.register_autograd(name, backward, setup_context=save, lib=_LIBRARY)
        return function

    return declare


def _packed_op(arguments: str) -> Callable[[_Function], _Function]:
    """Declare an op by the `arguments` of its schema, in which `Tensor?[]` stands for the `PackedWeight`."""

    def declare(function: _Function) -> _Function:
        _LIBRARY.define(f"{function.__name__}({arguments}) -> Tensor")
        PACKED_OPS[getattr(qc, function.__name__).default] = function
        return function

    return declare


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Activation(Enum):
    """The activations that can join a linear's kernel."""

    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"

    def __call__(self, x: Tensor) -> Tensor:
        return activation(x, self.value)


@define
def activation(x: Tensor, kind: str) -> Tensor:
    """Apply the `Activation` whose value is `kind`."""
    if kind == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}[kind](x)  # type: ignore[operator]


@define
def norm(x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float, centre: bool) -> Tensor:
    """RMSNorm over the last axis, or LayerNorm with `centre`."""
    y = wide(x)
    if centre:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if gain is not None:
        y = y * gain
    if shift is not None:
        y = y + shift
    return y.to(x.dtype)


define(hadamard)


@define
def permute_channels(x: Tensor, order: Tensor) -> Tensor:
    """Reorder the last axis: `y[..., i] = x[..., order[i]]`, with `order` in int32."""
    return x.index_select(-1, order)


@define
def patches(
    x: Tensor, kernel: list[int], stride: list[int], dilation: list[int], before: list[int], after: list[int]
) -> Tensor:
    """Gather a convolution's patches from `x`, whose channels are last. The arguments are those of `Patches`."""
    return Patches.of(kernel, stride, dilation, before, after)(x)


@define
def round_activations(x: Tensor, bits: int, group_size: int, reach: float) -> Tensor:
    """Quantize `x` to integers or FP8, and back. The arguments are those of `Rounding`."""
    return Rounding(int(bits), int(group_size), reach)(wide(x)).to(x.dtype)


@define
def round_cache(x: Tensor, bits: int) -> Tensor:
    """Quantize keys or values to `bits` bits and back, with a grid for each token of each head."""
    codes, low, step = cache_codes(wide(x), int(bits))
    return (low + codes * step).to(x.dtype)


@_packed_op("Tensor x, Tensor?[] weight, Tensor? bias, Tensor? order")
def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None, order: Tensor | None = None) -> Tensor:
    """A linear with a packed weight: `x[..., order] @ weight.T + bias`."""
    rows = wide(x if order is None else permute_channels(x, order))
    step = max(1, _DEQUANTIZED_ELEMENTS // weight.encoding.columns)
    slabs = (weight[start : start + step] for start in range(0, weight.encoding.rows, step))
    y = torch.cat([F.linear(rows, slab.dequantize().to(rows.dtype)) for slab in slabs], -1)
    return (y if bias is None else y + bias).to(x.dtype)


@_packed_op("Tensor ids, Tensor?[] weight, ScalarType dtype")
def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """Look up the rows `ids` of a packed table."""
    return weight[ids.flatten()].dequantize().reshape(*ids.shape, weight.encoding.columns).to(dtype)


def add_terms(y: Tensor, values: Tensor, shift: Tensor, places: Tensor) -> Tensor:
    """Add `values [..., M]` to `y [..., N]` at `places [M]`, and then `shift [..., 1]` everywhere.

    It overwrites `y`, since a copy of the logits takes a tenth of a small model's prefill. So it is no op of a program:
    only `expand_tables` uses it, on a kernel's result that nothing else reads.
    """
    return y.scatter_add_(-1, places.expand_as(values), values).add_(shift)


def routed(x: Tensor, chosen: Tensor, count: int, width: int, expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Send each row of `x` through `expert(index, rows)` for its index in `chosen`. An unknown index gives zeros.

    The leading axes of `x` are those of `chosen`, but the last of them may be 1: then all choices take the same row.
    """
    rows, indices = x.expand(*chosen.shape, -1).reshape(-1, x.shape[-1]), chosen.flatten()
    y = rows.new_zeros(len(rows), width)
    for index in indices.unique().tolist():
        if 0 <= index < count:
            (at,) = (indices == index).nonzero(as_tuple=True)
            y[at] = expert(index, rows[at])
    return y.view(*chosen.shape, width)


@define
def float_experts(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """Multiply each row of `x` by its chosen expert's matrix in `weight [E, N, K]`, as `routed` describes."""
    matrices = weight.unbind()
    return routed(x, chosen, len(weight), weight.shape[1], lambda index, rows: F.linear(rows, matrices[index]))


@_packed_op("Tensor x, Tensor?[] weight, Tensor chosen, int count")
def experts(x: Tensor, weight: PackedWeight, chosen: Tensor, count: int) -> Tensor:
    """`float_experts` for `count` packed matrices that are stacked along the rows of `weight`."""
    matrices = weight.chunks(count)
    return routed(x, chosen, count, matrices[0].encoding.rows, lambda index, rows: linear(rows, matrices[index]))


@define
def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply rows `ends[i - 1]` to `ends[i]` of `x [S, K]` by `weights[i] [K, N]`. Any later rows give zeros."""
    *groups, rest = x.tensor_split(ends.tolist())
    products = [group @ weight for group, weight in zip(groups, weights, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])


@define
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE, pairing channel `i` with channel `i + D / 2`. `cos` and `sin` broadcast to `x`."""
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


@define
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    chunk: int = 0,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    """Attention of `q [B, H, L, D]` over `k [B, G, S, D]` and `v [B, G, S, E]`, where `H / G` heads share a key head.

    The queries are the last `L` of the `S` positions, and those are the last of the positions in `padding [B, T]`. A
    query that sees no key gives zeros.

    Args:
        padding: 0 where a key is hidden.
        mask: boolean or additive, for any pattern that the other arguments cannot state.
        causal: a query sees no later key. `chunk`, `slopes` and `biases` need this.
        window: unless 0, a query sees only this many keys, its own included.
        softcap: unless 0, a score `s` becomes `softcap * tanh(s / softcap)`.
        chunk: unless 0, a query sees only its own run of this many positions. Runs start at the first real token.
        sinks: `[H]`, the score of one more key, whose value is zero.
        slopes: `[H]`, ALiBi. A score falls by this much for each real token from its key to its query.
        biases: `[H, R]`, added to the score of a key that is 0, 1, ... positions back. The last holds from there on.
    """
    length, keys = q.shape[-2], k.shape[-2]
    grouped = bool(q.shape[1] != k.shape[1])
    has_terms = any(x is not None for x in (padding, mask, sinks, slopes, biases))
    if not (has_terms or softcap or window or chunk) and (not causal or length == keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)

    real = q.new_ones(1, keys, dtype=torch.bool) if padding is None else padding != 0
    if isinstance(length, int) and length > _QUERIES_AT_A_TIME and mask is None and (causal or not window):
        blocks = []
        for index, block in enumerate(q.split(_QUERIES_AT_A_TIME, -2)):
            first = keys - length + index * _QUERIES_AT_A_TIME
            end, reach = first + block.shape[-2] if causal else keys, window or chunk
            seen = slice(max(0, first + 1 - reach) if reach else 0, end)
            operands = k[:, :, seen], v[:, :, seen], real[:, : real.shape[1] - keys + end], None
            blocks.append(attention(block, *operands, scale, causal, window, softcap, chunk, sinks, slopes, biases))
        return torch.cat(blocks, -2)

    def back(places: Tensor) -> Tensor:  # [B, T] -> [B, 1, L, S], how far each key lies behind each query
        return places[:, None, -length:, None] - places[:, None, None, -keys:]

    slots = torch.arange(real.shape[1], device=q.device)[None]
    visible = real[:, None, None, -keys:]
    if causal:
        visible = visible & (back(slots) >= 0)
    if window:
        visible = visible & (back(slots) < window)
    if chunk:
        visible = visible & (back((slots - real.int().argmax(1, keepdim=True)) // chunk) == 0)
    if mask is not None and mask.dtype == torch.bool:
        visible, mask = visible & mask, None
    bias = q.new_zeros(()) if mask is None else mask
    if slopes is not None:
        bias = bias - slopes[:, None, None] * back(real.cumsum(1))
    if biases is not None:
        bias = bias + biases[:, back(slots)[0, 0].clamp(0, biases.shape[1] - 1)]
    bias = torch.where(visible, bias.to(q.dtype), -math.inf)
    if sinks is not None:
        sink = sinks.to(q.dtype)[:, None, None].expand(bias.shape[0], -1, bias.shape[2], 1)
        bias = torch.cat([bias.expand(-1, q.shape[1], -1, -1), sink], -1)
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if not softcap:
        if grouped and q.is_cuda:  # given a mask and grouped heads, torch would hold every score in memory
            k, v, grouped = *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), False
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=grouped)

    k, v = (wide(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = softcap * torch.tanh(wide(q) @ k.mT * (scale / softcap)) + bias
    weights = scores.softmax(-1).masked_fill(~visible.any(-1, keepdim=True), 0.0)
    return (weights @ v).to(q.dtype)


ROW_TRANSFORMS = (qc.norm.default, qc.hadamard.default, qc.permute_channels.default, qc.round_activations.default)
"""The ops that a kernel can apply to each row of its input."""


LINEARS = (aten.linear.default, qc.linear.default)
EXPERTS = (qc.float_experts.default, qc.experts.default)
PRODUCTS = LINEARS + EXPERTS
FLOAT_PRODUCTS = (aten.linear.default, qc.float_experts.default)
EMBEDDINGS = (aten.embedding.default, qc.embedding.default)
RESHAPES = (
    aten.reshape.default,
    aten.reshape_as.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
