"""Launch one-token attention over a KV cache whose live length is on the device."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.codegen.triton.attention import DecodeSpec, decode_sources
from qcompile.codegen.triton.platform import Platform
from qcompile.ir import ops
from qcompile.runtime.cache import Slots
from qcompile.runtime.gpu.check import noise, require_agreement
from qcompile.runtime.gpu.launch import building, launch


class Cache(NamedTuple):
    """One layer's cache. All four are contiguous."""

    keys: Slots
    values: Slots
    real: Tensor  # int32 [B, capacity]: 1, or 0 for padding
    length: Tensor  # int32 [1]: the slots in use, and so the new token's slot


def decode(
    spec: DecodeSpec, platform: Platform, cache: Cache, q: Tensor, k: Tensor, v: Tensor, *angles: Tensor
) -> Tensor:
    """Append `k` and `v`, `[B, G, 1, _]`, and attend with `q`. `angles` are `cos` and `sin`, `[B or 1, 1, 1, D]`."""
    layer, (batch, capacity) = spec.attention, cache.real.shape
    splits = spec.splits(batch, capacity)
    arguments = cache._asdict() | {"capacity": capacity, "splits": splits}
    for name, slots in (("key", cache.keys), ("value", cache.values)):
        arguments |= {f"{name}s": slots.data, f"{name}_grids": slots.grids}
    for name, tensor in zip(("q", "k", "v", "cos", "sin"), (q, k, v, *angles), strict=False):
        tensor = (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).expand(batch, -1, -1, -1)
        arguments |= {name: tensor, f"{name}_batch": tensor.stride(0), f"{name}_head": tensor.stride(1)}
    arguments["partials"] = q.new_empty(batch, layer.heads, splits, layer.value_width + 2, dtype=torch.float32)
    arguments["out"] = out = q.new_empty(batch, layer.heads, 1, layer.value_width)
    attend, combine = decode_sources(spec, platform)
    launch(attend, (batch * layer.kv_heads, splits), arguments)
    launch(combine, (batch * layer.heads,), arguments)
    return out


@functools.cache
def check_decode(spec: DecodeSpec, platform: Platform, device: torch.device) -> None:
    """Raise `KernelBuildError` unless `decode` agrees with `ops.attention`, on a cache that it must split."""
    layer, normal = spec.attention, noise(device)
    batch, capacity = 2, 2**11 + 2 * spec.block
    slot = capacity - 7
    widths = (layer.key_width, layer.value_width)
    shapes = [(batch, layer.kv_heads, capacity, width) for width in widths]
    keys, values = (Slots.empty(shape, layer.cache_bits, spec.cache_dtype, device) for shape in shapes)
    for slots, shape in zip((keys, values), shapes, strict=True):
        slots.write(slice(None), normal(spec.cache_dtype, *shape))
    real = (normal(torch.float32, batch, capacity) > -1).int()
    real[:, slot] = 1
    q = normal(spec.dtype, batch, layer.heads, 1, layer.key_width) / (layer.scale * layer.key_width**0.5)
    k, v = (normal(spec.dtype, batch, layer.kv_heads, 1, width) for width in widths)
    turns = normal(torch.float32, batch, 1, 1, layer.key_width)
    angles = (turns.cos().to(spec.rope), turns.sin().to(spec.rope)) if spec.rope else ()

    name = decode_sources(spec, platform)[0].name
    with building(f"{name} could not be built"):
        actual = decode(spec, platform, Cache(keys, values, real, real.new_full((1,), slot)), q, k, v, *angles)
    if angles:
        q, k = (ops.rope(x.float(), *angles).to(spec.dtype) for x in (q, k))
    live = [slots.read(slice(slot + 1)).float() for slots in (keys, values)]
    for held, new in zip(live, (k, v), strict=True):
        slack = 4 / 2**layer.cache_bits if layer.cache_bits else 0.0
        require_agreement(name, held[:, :, slot].flatten(0, 1), new.to(spec.cache_dtype).flatten(0, 2), slack)
    settings = (layer.scale, True, layer.window, layer.softcap)
    expected = ops.attention(q.float(), live[0], live[1], real[:, : slot + 1], None, *settings)
    require_agreement(name, actual.flatten(0, 2), expected.to(spec.dtype).flatten(0, 2))
