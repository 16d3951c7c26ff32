"""What the decode loop drives: a step graph, and a session that runs it over a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, fx

from qcompile.codegen.spec import AttentionSpec
from qcompile.ir.encodings.bits import word_count
from qcompile.ir.language import LanguageModel


def cached_attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    """Marks where a step appends `k` and `v` to the cache of `layer`, and attends over it. Sessions supply the work.

    Shapes are those of `ops.attention`, for the new tokens alone, with any strides.
    """
    raise TypeError("a step graph runs only inside a session")


@dataclass(frozen=True, eq=False)
class Step:
    """A causal model's graph for prefill and decode alike, derived from its forward graph and sharing its weights.

    `module` maps `input_ids [B, L]` and `position_ids [B, L]` to the last position's logits, `[B, 1, V]`. Its nodes are
    `KernelCall` modules, `cached_attention`, `qcompile::rope`, `qcompile::activation`, constants, arithmetic on sizes,
    and whichever ATen ops the model has besides. Every node but attention treats each position on its own.
    """

    module: fx.GraphModule
    layers: tuple[AttentionSpec, ...]
    vocabulary: int
    cache_dtype: torch.dtype  # the model's own, though the activations are float32 on a CPU
    device: torch.device

    def cache_bytes(self, batch: int, capacity: int) -> int:
        def row(width: int, bits: int) -> int:
            return 4 * (word_count(width, bits) + 1) if bits else width * self.cache_dtype.itemsize

        slot = sum(
            x.kv_heads * (row(x.key_width, x.cache_bits) + row(x.value_width, x.cache_bits)) for x in self.layers
        )
        return batch * capacity * slot


class Cached(Protocol):
    """A step of any kind, such as a package's."""

    def cache_bytes(self, batch: int, capacity: int) -> int: ...


class Session(Protocol):
    """One batch being decoded. Each kind is made as `Kind(step, batch, capacity)`, with an empty cache."""

    def advance(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Append int64 `tokens [B, L]` to the cache, and give float32 logits `[B, V]`, valid until the next call.

        Where the boolean `mask [B, L]` is false, the token is padding, and is hidden from this and all later calls. A
        sliding window counts cache slots, padding included.
        """


@dataclass(frozen=True)
class Decoder:
    """All that `generate` needs of a model."""

    limits: LanguageModel
    device: torch.device
    step: Cached | None  # None where the model runs with no cache
    open: Callable[[int, int], Session]  # the fastest kind of session that works here, for a batch and a capacity
