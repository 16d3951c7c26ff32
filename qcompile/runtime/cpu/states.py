"""Lay out a step's states in its pages, as `Cache` in native/cache.h finds them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.spec import AttentionSpec
from qcompile.ir.encodings.bits import packed_bytes
from qcompile.runtime.cpu.instructions import BLOCK, CHUNK_ROWS, HEADER_BYTES, Heads
from qcompile.runtime.step_graph import Step, state_shapes

_LINE = 64
_SHORTS_WIDTH = 64  # in narrower heads the products are too small a share of the time to gain much from integers


class StateLayout:
    """Gives each state its place, in the order of `Step.states`. Offsets and sizes are in bytes, for one sequence."""

    def __init__(self, step: Step) -> None:
        self._step, self._count = step, len(step.states)
        self._caches: dict[int, tuple[int, int]] = {}  # the bits and the offset in a page, of each layer that owns one
        self._sizes = {"page_bytes": HEADER_BYTES, "window_bytes": 0, "state_bytes": 0}
        self.states: list[Heads | int] = []  # a cache, or the offset of a recurrence's state

    @property
    def is_complete(self) -> bool:
        return len(self.states) == self._count

    def sizes(self) -> dict[str, int]:
        """The fields of `NativePlan` that describe the layout."""
        reach = max((layer.reach for layer in self._step.layers), default=0)
        return {"ring_pages": min(-(-(reach + CHUNK_ROWS) // BLOCK) + 1, 2**24), **self._sizes}

    def heads(self, layer: int, terms: Sequence[Tensor | None], spec: AttentionSpec) -> Heads:
        """Describe an attention with these float32 sinks, slopes and biases, which the caller keeps alive.

        `spec` is the step's own for that layer, or what `with_shorts` makes of it.
        """
        if (owner := self._step.owners[layer]) == layer:
            size = spec.kv_heads * BLOCK * _slot_bytes(spec, self._step.cache_dtype)
            self._caches[layer] = spec.cache_bits, self._take("window_bytes" if spec.reach else "page_bytes", size)
        bits, offset = self._caches[owner]
        heads = _heads(replace(spec, cache_bits=bits), offset, terms)
        self.states += [heads] * (owner == layer)
        return heads

    def recurrence(self, node: Node) -> int:
        """The offset of a recurrence's state."""
        size = torch.float32.itemsize * sum(map(math.prod, state_shapes(node)))
        self.states.append(offset := self._take("state_bytes", size + -size % _LINE))
        return offset

    def _take(self, kind: str, size: int) -> int:
        self._sizes[kind] += size
        return self._sizes[kind] - size


def with_shorts(spec: AttentionSpec, isa: Isa) -> AttentionSpec:
    """Hold keys and values as 16-bit integers in place of floats, where `isa` multiplies those faster.

    It is for models whose linears round their inputs, which changes queries, keys and values far more.
    """
    gains = "avx2" in isa.features and spec.key_width >= _SHORTS_WIDTH
    return replace(spec, cache_bits=16) if gains and not spec.cache_bits else spec


def fixed_heads(layers: Sequence[AttentionSpec], dtype: torch.dtype) -> tuple[list[Heads], int]:
    """Describe layers whose fixed keys share pages. Also gives the bytes of one sequence's page."""
    sizes = (x.kv_heads * BLOCK * _slot_bytes(x, dtype) for x in layers)
    *offsets, size = itertools.accumulate(sizes, initial=HEADER_BYTES)
    return list(map(_heads, layers, offsets)), size


def _heads(spec: AttentionSpec, offset: int, terms: Sequence[Tensor | None] = ()) -> Heads:
    sizes = spec.heads, spec.kv_heads, spec.key_width, spec.value_width, spec.window, spec.chunk, spec.cache_bits
    pointers = (None if x is None else x.data_ptr() for x in terms)
    return Heads(*sizes, spec.biases, spec.scale, spec.softcap, offset, *pointers)


def _slot_bytes(spec: AttentionSpec, dtype: torch.dtype) -> int:
    """The bytes that one token of one head takes in the cache."""
    bits = spec.cache_bits
    values = spec.value_width + -spec.value_width % (32 if bits == 4 else 16)
    if not bits:
        return (spec.key_width + values) * dtype.itemsize
    if bits == 16:
        return 2 * (spec.key_width + spec.key_width % 2 + values) + 4
    return packed_bytes(spec.key_width, bits) + packed_bytes(values, bits) + 8
