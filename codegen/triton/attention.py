"""The two kernels of one-token attention: partial softmaxes over shares of the cache, and their combination."""

from dataclasses import dataclass
from functools import cache

import torch

from qcompile.codegen.spec import AttentionSpec
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.source import TYPE_NAMES, Source, power_of_two, render
from qcompile.ir.rounding import LEAST

_MOST_SPLITS = 32
_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
_TILE_BYTES = 16384  # of keys, for one step of the loop


@dataclass(frozen=True)
class DecodeSpec:
    """The spec of attention for one new token in each row, which is also appended to the cache."""

    attention: AttentionSpec
    dtype: torch.dtype
    cache_dtype: torch.dtype
    rope: torch.dtype | None = None  # the type of `cos` and `sin`, if `ops.rope` is to be applied to q and k first

    @property
    def block(self) -> int:
        """The keys that one step of the loop takes."""
        widest = _tile(max(self.attention.key_width, self.attention.value_width))
        return max(16, min(64, _TILE_BYTES // (widest * self.dtype.itemsize)))

    def splits(self, batch: int, capacity: int) -> int:
        """Count the programs that share one head's cache. A CUDA graph fixes this, so it ignores the live length."""
        keys = min(capacity, self.attention.window or capacity)
        return max(1, min(_MOST_SPLITS, _PROGRAMS // (batch * self.attention.kv_heads), -(-keys // self.block)))


@cache
def decode_sources(spec: DecodeSpec, platform: Platform) -> tuple[Source, Source]:
    layer = spec.attention
    name = f"{layer.heads}x{layer.key_width}_{TYPE_NAMES[spec.dtype]}"
    context = {"spec": layer, "dtype": spec.dtype, "value_tile": _tile(layer.value_width)}
    angles = {"cos": spec.rope, "sin": spec.rope} if spec.rope else {}
    caches = dict.fromkeys(("keys", "values"), spec.cache_dtype)
    if layer.cache_bits:
        caches = dict.fromkeys(("keys", "values", "key_grids", "value_grids"), torch.int32)
    caches |= {"real": torch.int32, "length": torch.int32}
    strides = [f"{tensor}_{axis}" for tensor in "qkv" for axis in ("batch", "head")]
    attend = render(
        "attend",
        f"attend_{name}",
        platform,
        [spec],
        dict.fromkeys("qkv", spec.dtype) | angles | caches | {"partials": torch.float32},
        ["capacity", *strides, *(f"{angle}_batch" for angle in angles)],
        4,
        **context,
        cache_dtype=spec.cache_dtype,
        least=LEAST,
        rope=bool(angles),
        block=spec.block,
        stages=3 if spec.dtype.itemsize == 2 else 2,
        head_tile=_tile(layer.heads // layer.kv_heads),
        key_tile=_tile(layer.key_width),
    )
    pointers = {"partials": torch.float32, "out": spec.dtype}
    combine = render(
        "combine", f"combine_{name}", platform, [layer], pointers, ["splits"], 4, **context, most_splits=_MOST_SPLITS
    )
    return attend, combine


def _tile(size: int) -> int:
    return max(16, power_of_two(size))
