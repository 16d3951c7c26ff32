"""The step: a causal model's graph for new tokens, with marks where a session supplies its states."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec
from qcompile.ir.encodings.bits import word_count
from qcompile.ir.nodes import args_of, has_cacheable_mask, is_call
from qcompile.ir.ops import qc
from qcompile.ir.program import is_tensor, shape_of
from qcompile.ir.state import RECURRENCES, STATE_OPS
from qcompile.ir.variants import LAST_POSITION

T = TypeVar("T")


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

    @property
    def forgets(self) -> bool:
        """Whether a state drops what earlier positions needed, as a window's or a recurrence's does."""
        return any(x.reach for x in self.layers) or self.derived(_recurrent_bytes) > 0

    def cache_bytes(self, capacity: int) -> int:
        """The size of one sequence's states."""

        def row(width: int, bits: int) -> int:
            return 4 * (word_count(width, bits) + 1) if bits else width * self.cache_dtype.itemsize

        def cache(x: AttentionSpec) -> int:
            slot = x.kv_heads * (row(x.key_width, x.cache_bits) + row(x.value_width, x.cache_bits))
            return slot * min(capacity, x.reach or capacity)

        return sum(cache(self.layers[layer]) for layer in set(self.owners)) + self.derived(_recurrent_bytes)


def _recurrent_bytes(step: Step) -> int:
    shapes = (shape for node in step.states if node.target in RECURRENCES for shape in state_shapes(node))
    return torch.float32.itemsize * sum(map(math.prod, shapes))


def with_kept_positions(graph: fx.Graph) -> None:
    """Add a last input to a step's graph, `keep`: how many positions' logits it gives, as `[B * keep, 1, V]`."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        keep = graph.placeholder("keep")
    (last,) = (node for node in graph.nodes if node.meta.get(LAST_POSITION))
    last.target, last.args = _last_positions, (last.args[0], keep)


def _last_positions(x: Tensor, keep: int) -> Tensor:
    return x[:, -keep:].reshape(-1, 1, x.shape[2])
