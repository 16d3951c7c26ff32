"""The step graph of a causal model, and the base class of the sessions that run it over a KV cache."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec
from qcompile.errors import QCompileError
from qcompile.ir.encodings.bits import word_count
from qcompile.ir.nodes import args_of, is_call
from qcompile.ir.ops import qc
from qcompile.ir.program import shape_of
from qcompile.system.memory import free_memory

T = TypeVar("T")

DRAWING = threading.Lock()
"""Hold this to draw from a GPU's default generator, which cannot be used while another thread begins a capture."""


def cached_attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    """Marks where a step appends `k` and `v` to the cache of `layer`, and attends over it. Sessions supply the work.

    Shapes are those of `ops.attention`, for the new tokens alone, with any strides.
    """
    raise TypeError("a step graph runs only inside a session")


def causal_attention(node: Node) -> tuple[AttentionSpec, Node, Node, Node] | None:
    """The spec, `q`, `k` and `v` of a `qcompile::attention` node, or `None` if a KV cache cannot serve it."""
    q, k, v, _, mask, scale, causal, window, softcap = args_of(node)
    if not causal or mask or shape_of(k)[2] != shape_of(q)[2]:
        return None
    heads, bits = (shape_of(q)[1], shape_of(k)[1], shape_of(k)[3], shape_of(v)[3]), 0
    if is_call(k, qc.round_cache.default) and is_call(v, qc.round_cache.default) and k.args[1] == v.args[1]:
        (k, bits), v = args_of(k), v.args[0]  # the cache rounds them as it packs them
    return AttentionSpec(*heads, scale, window, softcap, bits), q, k, v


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
    context: int | None  # the positions that the model has
    _derived: dict[object, Any] = field(default_factory=dict, init=False)

    def derived(self, derive: Callable[["Step"], T]) -> T:
        """Return `derive(self)`, which is computed once for all of this step's sessions."""
        if derive not in self._derived:
            self._derived.setdefault(derive, derive(self))  # if two threads derive it, both get the first
        return self._derived[derive]

    def cache_bytes(self, batch: int, capacity: int) -> int:
        def row(width: int, bits: int) -> int:
            return 4 * (word_count(width, bits) + 1) if bits else width * self.cache_dtype.itemsize

        slot = sum(
            x.kv_heads * (row(x.key_width, x.cache_bits) + row(x.value_width, x.cache_bits)) for x in self.layers
        )
        return batch * capacity * slot


class Session(ABC):
    """A batch of sequences being decoded, with room for `capacity` tokens in each.

    This class checks each call, and keeps the length and the padding. A subclass holds the cache and supplies `_run`.
    """

    def __init__(self, batch: int, capacity: int, device: torch.device, cache_bytes: int = 0) -> None:
        needed = cache_bytes + batch * capacity * torch.int64.itemsize
        if needed > (free := free_memory(device)):
            raise QCompileError(
                f"The KV cache for {batch} x {capacity:,} tokens needs {needed / 1e9:,.2f} GB of memory, but {device} "
                f"has {free / 1e9:,.2f} GB free. Lower max_new_tokens or the batch size."
            )
        self.batch, self.capacity = batch, capacity
        self.length = 0  # the slots in use, padding included
        self.mask = torch.ones(batch, capacity, dtype=torch.int64, device=device)  # 0 where a slot holds padding
        self.is_padded = False  # while this is false, `mask` is all ones and need not be read

    def advance(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Append int64 `tokens [B, L]` to the cache, and give float32 logits `[B, V]`, valid until the next call.

        Where the boolean `mask [B, L]` is false, the token is padding, and is hidden from this and all later calls. A
        sliding window counts cache slots, padding included. A call that fails appends nothing.

        On a GPU, checking the values would wait for the device. A token or a position that the model lacks may be
        clamped there, so the caller checks them.
        """
        shape, device = tokens.shape, self.mask.device
        if len(shape) != 2 or shape[0] != self.batch or not shape[1] or positions.shape != shape:
            raise ValueError(f"tokens and positions must both be [{self.batch}, length], and not empty")
        if (end := self.length + shape[1]) > self.capacity:
            raise ValueError(f"the cache holds only {self.capacity} tokens")
        if not (tokens.dtype is positions.dtype is torch.int64 and tokens.device == positions.device == device):
            raise ValueError(f"tokens and positions must be int64 on {device}")
        if mask is not None:
            self._set_mask(slice(self.length, end), mask != 0)
            self.is_padded = True
        try:
            logits = self._run(tokens, positions)
        except BaseException:
            self._set_mask(slice(self.length, None), True)
            raise
        self.length = end
        return logits

    def _set_mask(self, slots: slice, real: Tensor | bool) -> None:
        self.mask[:, slots] = real

    @abstractmethod
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Run checked tokens in the slots from `length` on, and give the last one's logits. `mask` covers them."""
