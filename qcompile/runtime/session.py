"""The step graph of a causal model, and the base class of the sessions that run it and keep its states."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec
from qcompile.errors import QCompileError
from qcompile.ir.encodings.bits import word_count
from qcompile.ir.nodes import args_of, has_cacheable_mask, is_call
from qcompile.ir.ops import qc
from qcompile.ir.program import is_tensor, shape_of
from qcompile.ir.state import RECURRENCES, STATE_OPS, State
from qcompile.system.memory import free_memory

T = TypeVar("T")

DRAWING = threading.Lock()
"""Hold this to draw from a GPU's default generator, which cannot be used while another thread begins a capture."""


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, layer: int, *terms: Tensor | None, chosen: Tensor | None = None
) -> Tensor:
    """Marks where a step appends `k` and `v` to the cache of `layer`, and attends over it. Sessions supply the work.

    Shapes are those of `ops.attention`, for the new tokens alone, with any strides. `terms` are its `sinks`, `slopes`
    and `biases`, which depend on no token. Sparse attention sees only the keys that a `cached_top_keys` has `chosen`.
    """
    raise TypeError("a step graph runs only inside a session")


def cached_top_keys(q: Tensor, k: Tensor, weights: Tensor, layer: int, count: int) -> Tensor:
    """Marks where a step appends `k` to the cache of `layer`, which has no values, and runs `top_keys` over it."""
    raise TypeError("a step graph runs only inside a session")


CACHED = (cached_attention, cached_top_keys)


def appended_by(node: Node) -> tuple[Node, ...]:
    """The keys of a node in `CACHED`, and its values if it has any."""
    return args_of(node)[1 : 3 if node.target is cached_attention else 2]


def cross_attention(q: Tensor, number: int) -> Tensor:
    """Marks where a step attends over the keys and values `number` of `Session.attend_to`. Its `meta` has a spec."""
    raise TypeError("a step graph runs only inside a session")


def causal_attention(node: Node, *, may_be_sparse: bool = False) -> tuple[AttentionSpec, Node, Node, Node] | None:
    """The spec, `q`, `k` and `v` of a `qcompile::attention` node, or `None` if a KV cache cannot serve it."""
    q, k, v, _, mask, scale, _, window, softcap, chunk, sinks, slopes, biases = args_of(node)
    if not has_cacheable_mask(node) or shape_of(k)[2] != shape_of(q)[2]:
        return None
    if mask and (window or chunk or not may_be_sparse):
        return None
    heads, bits = (shape_of(q)[1], shape_of(k)[1], shape_of(k)[3], shape_of(v)[3]), 0
    if is_call(k, qc.round_cache.default) and is_call(v, qc.round_cache.default) and k.args[1] == v.args[1]:
        (k, bits), v = args_of(k), v.args[0]  # the cache rounds them as it packs them
    terms = bool(sinks), bool(slopes), shape_of(biases)[1] if biases else 0
    return AttentionSpec(*heads, scale, window, softcap, bits, chunk, *terms), q, k, v


def state_shapes(recurrence: Node) -> list[tuple[int, ...]]:
    """The shape of each float32 tensor in a recurrence's state, for one sequence."""

    def example(x: Node) -> Tensor:
        return torch.empty([size if isinstance(size, int) else 1 for size in shape_of(x)], device="meta")

    state = STATE_OPS[recurrence.target].empty(*(example(x) if is_tensor(x) else x for x in args_of(recurrence)))
    return [tuple(x.shape[1:]) for x in state]


@dataclass(frozen=True, eq=False)
class Step:
    """A causal model's graph for prefill and decode alike, derived from its forward graph and sharing its weights.

    `module` maps the new tokens' `input_ids`, `attention_mask` and `position_ids`, all `[B, L]`, and their `slots [L]`
    to the last position's logits, `[B, 1, V]`. A *slot* is a token's place in its padded row. The nodes are
    `KernelCall` modules, those of `CACHED`, `qcompile::` ops, constants, arithmetic on sizes, and whichever ATen ops
    the model has besides. A recurrence goes on from the session's state. Every other node but attention treats each
    position on its own.
    """

    module: fx.GraphModule
    layers: tuple[AttentionSpec, ...]  # an indexer is one too, with values of width 0
    owners: tuple[int, ...]  # for each layer, the first with its keys and values. Only that one has a cache
    vocabulary: int
    cache_dtype: torch.dtype  # the model's own, though the activations are float32 on a CPU
    device: torch.device
    context: int | None  # the positions that the model has
    end_position: int | None = None  # where the next phase (`ir/phases.py`) starts, which has another step
    _derived: dict[object, Any] = field(default_factory=dict, init=False)

    def derived(self, derive: Callable[["Step"], T]) -> T:
        """Return `derive(self)`, which is computed once for all of this step's sessions."""
        if derive not in self._derived:
            self._derived.setdefault(derive, derive(self))  # if two threads derive it, both get the first
        return self._derived[derive]

    @property
    def states(self) -> list[Node]:
        """The nodes that have a state, in order: each of `CACHED` that owns its cache, and each recurrence."""
        nodes = self.module.graph.nodes
        return [x for x in nodes if x.target in RECURRENCES or (x.target in CACHED and x.args[3] in self.owners)]

    @property
    def crosses(self) -> list[AttentionSpec]:
        """The spec of each `cross_attention`, which only an encoder-decoder has."""
        return [node.meta["spec"] for node in self.module.graph.find_nodes(op="call_function", target=cross_attention)]

    def cache_bytes(self, batch: int, capacity: int) -> int:
        def row(width: int, bits: int) -> int:
            return 4 * (word_count(width, bits) + 1) if bits else width * self.cache_dtype.itemsize

        def cache(x: AttentionSpec) -> int:
            slot = x.kv_heads * (row(x.key_width, x.cache_bits) + row(x.value_width, x.cache_bits))
            return slot * min(capacity, x.reach or capacity)

        return batch * (sum(cache(self.layers[layer]) for layer in set(self.owners)) + self.derived(_recurrent_bytes))


def _recurrent_bytes(step: Step) -> int:
    shapes = (shape for node in step.states if node.target in RECURRENCES for shape in state_shapes(node))
    return torch.float32.itemsize * sum(map(math.prod, shapes))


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
        clamped there, so the caller checks them. A GPU also changes its states in place. If a call fails after it may
        have begun to, the session refuses all further calls.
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

    def attend_to(self, tensors: Sequence[State], padding: Tensor) -> None:
        """Store the keys and values `[B, G, S, width]` of each of `Step.crosses`. Do this before the first `advance`.

        A key is hidden where `padding [B, S]` is 0.
        """
        raise TypeError(f"a {type(self).__name__} has no cross-attention")

    def restore(self, states: Sequence[State], mask: Tensor) -> None:
        """Start a new session after a text that has been run elsewhere, whose real tokens `mask [B, T]` shows.

        `states` has one entry for each of `Step.states`, as `ir/state/` defines them, on this session's device.
        Attention's keys and values are those of the last slots, and cover all that a later query sees.
        """
        if self.length or mask.shape[0] != self.batch or mask.shape[1] > self.capacity:
            raise ValueError(f"only a new session can be restored, to {self.batch} rows of up to {self.capacity} slots")
        self._set_mask(slice(mask.shape[1]), mask != 0)
        self.length, self.is_padded = mask.shape[1], True
        self._restore(states)

    def _restore(self, states: Sequence[State]) -> None:
        """Take over checked `states`. `length` and `mask` already cover their text."""
        raise TypeError(f"a {type(self).__name__} cannot take over states")

    def _set_mask(self, slots: slice, real: Tensor | bool) -> None:
        self.mask[:, slots] = real

    @abstractmethod
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Run checked tokens in the slots from `length` on, and give the last one's logits. `mask` covers them."""
