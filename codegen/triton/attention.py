"""The kernels of causal attention over a paged cache: `append` then `prefill` for many tokens, `decode` for one.

A page holds `PAGE` tokens of one sequence, and no padding. In a layer's part of it, each key head has its keys, then
its values, and if those are packed the grids of each. `runtime/gpu/pages.py` says how a kernel finds a token's page.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from qcompile.codegen.spec import AttentionSpec
from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.codegen.triton.source import TYPE_NAMES, Source, power_of_two, render
from qcompile.ir.encodings.bits import word_count
from qcompile.ir.rounding import LEAST

PAGE = 64
"""The tokens in a page. Each step of a kernel's loop takes a divisor of this many keys, so it reads one page."""

APPENDED_ROWS = 16
"""The tokens that one program of `append` takes."""

_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_MERGED_ELEMENTS = 4096  # of the splits' results, at a time
_HELD_ELEMENTS = 8192  # of queries, or of their results, that a program of `decode` holds
_ROOMY = 160 * 1024  # bytes of shared memory, as a data centre's GPU has


@dataclass(frozen=True)
class HeadTransform:
    """What happens to each head of the queries and of the keys, in the order of the fields. The default is nothing."""

    norm_eps: float | None = None  # for an RMSNorm with a gain
    rope: int = 0  # how many of the first channels `ops.rope` turns
    angle_dtype: torch.dtype | None = None  # of its `cos` and `sin`
    hadamard: int = 0  # the block of `ops.hadamard`, or 0


@dataclass(frozen=True)
class PagedSpec:
    """Transform queries and keys, append the keys and values to the cache, and attend over it."""

    attention: AttentionSpec
    dtype: torch.dtype  # of the queries, keys, values and result, and of a cache that is not packed
    transform: HeadTransform = HeadTransform()
    term_dtype: torch.dtype = torch.float32  # of the sinks, slopes and biases
    appends: bool = True  # or else it takes no keys and values, and reads those that an earlier layer has cached

    @property
    def terms(self) -> list[str]:
        """The operands that add to the scores."""
        return [name for name in ("sinks", "slopes", "biases") if getattr(self.attention, name)]

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.attention.heads // self.attention.kv_heads

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.int32 if self.attention.cache_bits else self.dtype

    def stored_width(self, width: int) -> int:
        """The elements of `stored_dtype` that hold `width` channels."""
        return word_count(width, self.attention.cache_bits) if self.attention.cache_bits else width

    @property
    def page_bytes(self) -> int:
        """The bytes that this layer takes of a page."""
        layer = self.attention
        token = self.stored_width(layer.key_width) + self.stored_width(layer.value_width) + 2 * bool(layer.cache_bits)
        return layer.kv_heads * PAGE * token * self.stored_dtype.itemsize

    @property
    def stride_unit(self) -> int:
        """The kernels take the strides of `q`, `k` and `v` as multiples of this, which lets their loads be wide."""
        return math.gcd(self.attention.key_width, self.attention.value_width, 16 // self.dtype.itemsize)

    @property
    def partial_width(self) -> int:
        """The floats that a split leaves for one head: its weighted values, highest score and sum of weights."""
        return _tile(self.attention.value_width) + 4

    def teams(self, platform: Platform) -> int:
        """Count the parts into which `decode` cuts a group, so that a program's queries fit its registers."""
        return -(-self.group // decode_tile(self, platform).queries)

    def splits(self, batch: int, platform: Platform) -> int:
        """Count the programs that may share one key head's cache. A CUDA graph fixes this, so it ignores the length."""
        teams = batch * self.attention.kv_heads * self.teams(platform)
        return min(-(-_PROGRAMS_PER_PROCESSOR * platform.processors // teams), _MOST_SPLITS)


class Tile(NamedTuple):
    """What a program takes in one step of its loop over the keys."""

    queries: int
    keys: int
    warps: int
    stages: int
    has_dots: bool = True  # or else it multiplies elementwise, and sums
    columns: int = 0  # unless 0, the queries stay in memory, and an inner loop multiplies this many channels at a time


def prefill_tile(spec: PagedSpec, platform: Platform) -> Tile:
    width = _widest(spec)
    if width > 256:
        return _wide_tile(spec, platform, 32 if spec.dtype.itemsize == 2 and platform.has_tensor_cores else 16)
    if not platform.has_tensor_cores:
        return Tile(32 if width <= 128 else 16, 16, 8, 1)
    if spec.dtype == torch.float32:  # each operand of a dot is held in two parts
        return Tile(32 if width <= 64 else 16, 16, 4 if width <= 128 else 8, _stages(platform, 1))
    if width <= 128 or (width <= 256 and platform.has_asynchronous_dots):  # each warp has 16 queries to itself
        return Tile(128, _keys(spec, platform.has_asynchronous_dots), 8, _stages(platform, 2))
    return Tile(32, 32 if width <= 256 else 16, 8, _stages(platform, 1))


def decode_tile(spec: PagedSpec, platform: Platform) -> Tile:
    width, heads = _widest(spec), min(power_of_two(spec.group), max(16, _HELD_ELEMENTS // _widest(spec)))
    if width > 256 and (width * spec.dtype.itemsize > 1024 or platform.shared_bytes < _ROOMY):
        return _wide_tile(spec, platform, 16 if platform.has_tensor_cores else min(heads, 8))
    if spec.dtype == torch.float32 and width > 128 and spec.group <= 8:  # a dot would spill the queries
        return Tile(heads, 16, 8, 1, has_dots=False)
    if not platform.has_tensor_cores:  # each idle row would cost as much as a query
        return Tile(heads, 16, 4, 1)
    is_roomy = platform.shared_bytes >= _ROOMY and not spec.attention.cache_bits  # unpacking takes registers
    return Tile(_tile(heads), _keys(spec, is_roomy), 4 if width <= 256 else 8, _stages(platform, 2))


def _wide_tile(spec: PagedSpec, platform: Platform, queries: int) -> Tile:
    """A tile for heads whose queries, keys and values would not all fit shared memory."""
    is_light = spec.dtype.itemsize == 2 and platform.has_tensor_cores and not spec.attention.cache_bits
    keys = 32 if is_light and spec.attention.value_width <= 512 else 16
    return Tile(queries, keys, 8, 3 if platform.ptx else 1, columns=min(64, _tile(spec.attention.key_width)))


def _keys(spec: PagedSpec, is_roomy: bool) -> int:
    return max(16, min(PAGE, (16384 if is_roomy else 8192) // (_widest(spec) * spec.dtype.itemsize)))


def _stages(platform: Platform, buffers: int) -> int:
    """The stages that prefetch keys into so many buffers. Their page's address is read as far ahead again."""
    return 1 + 2 * buffers if platform.ptx else 1


class Sources(NamedTuple):
    append: Source
    prefill: Source
    decode: Source


@cache
def attention_sources(spec: PagedSpec, platform: Platform) -> Sources:
    layer, transform = spec.attention, spec.transform
    inputs = dict.fromkeys("qkv" if spec.appends else "q", spec.dtype)
    strides = [f"{tensor}_{axis}" for tensor in inputs for axis in ("batch", "head", "token")]
    if transform.norm_eps is not None:
        inputs |= dict.fromkeys(("q_gain", "k_gain") if spec.appends else ("q_gain",), torch.float32)
    if transform.angle_dtype:
        inputs |= dict.fromkeys(("cos", "sin"), transform.angle_dtype)
        strides += [f"{tensor}_{axis}" for tensor in ("cos", "sin") for axis in ("batch", "token")]
    value_tile = _tile(layer.value_width)

    def source(kind: str, pointers: dict[str, torch.dtype], integers: list[str], tile: Tile, **context: int) -> Source:
        return render(
            kind,
            f"{kind}_{layer.heads}x{layer.key_width}_{TYPE_NAMES[spec.dtype]}",
            platform,
            [spec, tile],
            {"sequences": torch.int64} | pointers,
            ["offset", *integers],
            tile.warps,
            spec=spec,
            layer=layer,
            tile=tile,
            page=PAGE,
            key_tile=_tile(layer.key_width),
            value_tile=value_tile,
            butterflies=[1 << bit for bit in range(transform.hadamard.bit_length() - 1)],
            least=LEAST,
            log2_e=math.log2(math.e),
            is_interpreted=platform == INTERPRETER,
            **context,
        )

    queries, out = {"queries": spec.dtype}, dict.fromkeys(spec.terms, spec.term_dtype) | {"out": spec.dtype}
    decoding = decode_tile(spec, platform)
    heads = min(power_of_two(spec.group), decoding.queries)
    return Sources(
        source("append", inputs | queries, ["length", *strides], Tile(APPENDED_ROWS, 0, 4, 1)),
        source("prefill", queries | out, ["length"], prefill_tile(spec, platform)),
        source(
            "decode",
            inputs | (queries if decoding.columns else {}) | {"partials": torch.float32, "counters": torch.int32} | out,
            [name for name in strides if not name.endswith("_token")],
            decoding,
            teams=spec.teams(platform),
            merged_heads=heads,
            merged_splits=max(1, min(_MOST_SPLITS, _MERGED_ELEMENTS // (heads * value_tile))),
        ),
    )


def _widest(spec: PagedSpec) -> int:
    return _tile(max(spec.attention.key_width, spec.attention.value_width))


def _tile(size: int) -> int:
    return max(16, power_of_two(size))
