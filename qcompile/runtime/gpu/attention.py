"""Launch attention over a paged cache, and check its kernels against plain torch."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.codegen.triton.attention import APPENDED_ROWS, PAGE, PagedSpec, attention_sources, prefill_tile
from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.ir import ops
from qcompile.runtime.cache import packed
from qcompile.runtime.gpu.check import noise, require_agreement
from qcompile.runtime.gpu.counters import counters, own_counters
from qcompile.runtime.gpu.launch import aligned, building, launch, precompile
from qcompile.runtime.gpu.pages import PagedCache, require_addresses


class Inputs(NamedTuple):
    """The new tokens' heads before the spec's transform, with any strides, and the operands of that transform."""

    q: Tensor  # [B, H, L, D]
    k: Tensor | None  # [B, G, L, D], if the spec appends
    v: Tensor | None  # [B, G, L, E]
    q_gain: Tensor | None = None  # float32 [D]
    k_gain: Tensor | None = None
    cos: Tensor | None = None  # broadcasts to [B, 1, L, channels that turn]
    sin: Tensor | None = None
    sinks: Tensor | None = None  # as in `ops.attention`
    slopes: Tensor | None = None
    biases: Tensor | None = None


def prefill(spec: PagedSpec, platform: Platform, sequences: Tensor, offset: int, inputs: Inputs) -> Tensor:
    """Append the tokens to a pool's `sequences`, `offset` bytes into each page, and attend. Gives `[B, H, L, E]`."""
    layer, sources, (batch, heads, length, width) = spec.attention, attention_sources(spec, platform), inputs.q.shape
    arguments = _arguments(spec, inputs) | {"sequences": sequences, "offset": offset, "length": length}
    arguments["queries"] = inputs.q.new_empty(batch, length, heads, width)
    arguments["out"] = out = inputs.q.new_empty(batch, length, heads, layer.value_width)
    launch(sources.append, (batch * -(-length // APPENDED_ROWS), heads + layer.kv_heads * spec.appends), arguments)
    launch(sources.prefill, (batch * -(-length // prefill_tile(spec, platform).queries), heads), arguments)
    return out.transpose(1, 2)  # so that a token's heads lie side by side, as the next linear reads them


def decode(spec: PagedSpec, platform: Platform, sequences: Tensor, offset: int, inputs: Inputs) -> Tensor:
    """`prefill` for one token of each sequence, in one launch.

    The kernel may start early, and reads `sequences` and their counts at once. So another launch must come between the
    last write to them and this one. In a step, those that compute `inputs` do.
    """
    layer, q, batch = spec.attention, inputs.q, len(inputs.q)
    teams, splits = batch * layer.kv_heads * spec.teams(platform), spec.splits(batch, platform)
    arguments = _arguments(spec, inputs) | {"sequences": sequences, "offset": offset}
    arguments["counters"] = counters(q.device, teams)
    arguments["queries"] = q.new_empty(batch, layer.heads, layer.key_width)
    arguments["partials"] = q.new_empty(batch, layer.heads, splits, spec.partial_width, dtype=torch.float32)
    arguments["out"] = out = q.new_empty(batch, layer.heads, 1, layer.value_width)
    launch(attention_sources(spec, platform).decode, (teams, splits), arguments)
    return out


def _arguments(spec: PagedSpec, inputs: Inputs) -> dict[str, object]:
    arguments: dict[str, object] = {"q_gain": inputs.q_gain, "k_gain": inputs.k_gain}
    arguments |= {name: aligned(getattr(inputs, name).to(spec.term_dtype)) for name in spec.terms}
    for name in ("q", "k", "v", "cos", "sin"):
        if (x := getattr(inputs, name)) is None:
            continue
        unit = spec.stride_unit if name in "qkv" else 1
        if x.data_ptr() % 16 or x.stride(-1) != 1 or any(stride % unit for stride in x.stride()[:-1]):
            x = x.clone(memory_format=torch.contiguous_format)
        arguments[name] = x
        strides = x.expand(len(inputs.q), x.shape[1] if name in "qkv" else 1, inputs.q.shape[2], -1).stride()
        arguments |= {f"{name}_{axis}": n // unit for axis, n in zip(("batch", "head", "token"), strides, strict=False)}
    return arguments


def as_pages(spec: PagedSpec, keys: Tensor, values: Tensor) -> Tensor:
    """Lay out transformed keys and values `[B, G, pages * PAGE, width]` as the bytes `[B, pages, spec.page_bytes]`."""
    if bits := spec.attention.cache_bits:
        keys, values = packed(keys, bits), packed(values, bits)
        parts = [keys[..., :-1], values[..., :-1], keys[..., -1:], values[..., -1:]]
    else:
        parts = [keys.to(spec.dtype), values.to(spec.dtype)]
    heads = torch.cat([x.unflatten(2, (-1, PAGE)).flatten(3) for x in parts], 3)  # [B, G, pages, a head's part]
    return heads.transpose(1, 2).flatten(2).contiguous().view(torch.uint8)


def oracle(spec: PagedSpec, inputs: Inputs, padding: Tensor | None) -> Tensor:
    """What the kernels compute for whole sequences, in plain torch."""
    layer, transform = spec.attention, spec.transform

    def transformed(x: Tensor, gain: Tensor | None) -> Tensor:
        x = x.float()
        if transform.norm_eps is not None:
            x = ops.norm(x, gain, None, transform.norm_eps, False)
        if inputs.cos is not None and inputs.sin is not None:
            x = torch.cat([ops.rope(x[..., : transform.rope], inputs.cos, inputs.sin), x[..., transform.rope :]], -1)
        return (ops.hadamard(x, transform.hadamard) if transform.hadamard else x).to(spec.dtype)

    assert inputs.k is not None and inputs.v is not None
    q, k, v = transformed(inputs.q, inputs.q_gain), transformed(inputs.k, inputs.k_gain), inputs.v
    if layer.cache_bits:
        k, v = ops.round_cache(k, layer.cache_bits), ops.round_cache(v, layer.cache_bits)
    settings = layer.scale, True, layer.window, layer.softcap, layer.chunk
    return ops.attention(q, k, v, padding, None, *settings, inputs.sinks, inputs.slopes, inputs.biases)


def prepare(specs: Iterable[PagedSpec], platform: Platform, device: torch.device, *, decodes: bool) -> None:
    """Build and check the kernels of `specs`, with `decode` if `decodes`. May raise `KernelBuildError`."""
    require_addresses(platform, device)
    if platform == INTERPRETER:
        return
    distinct = list(dict.fromkeys(specs))
    precompile([x for spec in distinct for x in attention_sources(spec, platform)[: 3 if decodes else 2]], device)
    for spec in distinct:
        check(spec, platform, device, decodes)


@functools.cache
@torch.no_grad()
def check(spec: PagedSpec, platform: Platform, device: torch.device, decodes: bool) -> None:
    """Raise `KernelBuildError` unless the kernels agree with `oracle`, on three pages of padded text."""
    layer, transform, normal = spec.attention, spec.transform, noise(device)
    length, sources = 2 * PAGE + 9, attention_sources(spec, platform)
    size = 1 / ((layer.scale or 1) * layer.key_width**0.5)  # of the queries, for scores near 1
    q = normal(spec.dtype, 1, layer.heads, length, layer.key_width) * size
    k, v = (normal(spec.dtype, 1, layer.kv_heads, length, width) for width in (layer.key_width, layer.value_width))
    gains = [scale * (1 + normal(torch.float32, layer.key_width) / 4) for scale in (size, 1)]
    turns = normal(torch.float32, 1, 1, length, transform.rope)
    angles = [x.to(transform.angle_dtype) for x in (turns.cos(), turns.sin()) if transform.rope]
    shapes = {"sinks": (), "slopes": (), "biases": (layer.biases,)}
    terms = {name: normal(spec.term_dtype, layer.heads, *shapes[name]) for name in spec.terms}
    if layer.slopes:
        terms["slopes"] = terms["slopes"].abs() / 16
    padding = torch.arange(length, device=device)[None] % 50 > 1

    def tokens(slots: slice) -> Inputs:
        """Always copies, even one token of one head: `decode` needs a launch between `start_at` and its own."""
        parts = (x[:, :, slots].clone(memory_format=torch.contiguous_format) for x in (q, k, v, *angles))
        new_q, new_k, new_v, *new_angles = parts
        return Inputs(new_q, new_k, new_v, *gains, *new_angles, **terms)

    cache = PagedCache(1, length, spec.page_bytes, device)
    cache.set_padding(padding)
    with torch.autocast(device.type, enabled=False):
        expected = oracle(spec, tokens(slice(None)), padding)
    slack = 2 / 2**layer.cache_bits if layer.cache_bits else 0.0  # a key midway between two codes may take either
    runs = [(prefill, f"{sources.append.name} + {sources.prefill.name}", slice(0, length - 1))]
    for run, name, slots in runs + [(decode, sources.decode.name, slice(length - 1, length))] * decodes:
        with building(f"{name} could not be built"), own_counters(device):  # a wrong kernel may not reset them
            cache.start_at(slots.start)
            if not spec.appends:
                prefill(replace(spec, appends=True), platform, cache.sequences, 0, tokens(slots))
            actual = run(spec, platform, cache.sequences, 0, tokens(slots))
        real = padding[0, slots, None]  # torch's kernels differ on a query that sees no key
        require_agreement(name, (actual * real).flatten(0, 2), (expected[:, :, slots] * real).flatten(0, 2), slack)
