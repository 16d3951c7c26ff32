"""Put the attention kernels in a bound graph, in place of attention and of what prepares its queries and keys."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton.attention import HeadTransform, PagedSpec
from qcompile.codegen.triton.platform import Platform
from qcompile.ir.nodes import args_of, is_call, remove_dead
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import copy_graph, shape_of, type_of
from qcompile.passes.lower import launch
from qcompile.runtime.gpu.attention import Inputs, oracle, prefill, prepare
from qcompile.runtime.gpu.launch import is_capturing, platform_of
from qcompile.runtime.gpu.pages import PagedCache
from qcompile.runtime.session import causal_attention
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.target import KernelBuildError

FUSED_ATTENTION = "the fused attention kernels"
"""What the report calls them, if they fail."""

_HEADS_FIRST = [0, 2, 1, 3]


class Heads(NamedTuple):
    """Queries or keys before their `HeadTransform`."""

    x: Node
    transform: HeadTransform = HeadTransform()
    angles: tuple[Node, ...] = ()
    norm: Node | None = None  # the kernel call that holds the gain
    is_transposed: bool = False  # `x` is [B, L, H, D]


class Match(NamedTuple):
    """An attention node, with the nodes before it that its kernels take over."""

    spec: PagedSpec
    q: Heads
    k: Heads
    v: Node

    def inputs(self, graph: fx.Graph) -> list[Node | None]:
        """Give the nodes of `Inputs`. New ones go at the graph's point of insertion."""
        both = self.q, self.k
        heads = [
            graph.call_function(aten.permute.default, (x.x, _HEADS_FIRST)) if x.is_transposed else x.x for x in both
        ]
        gains = [x.norm and graph.get_attr(f"{x.norm.target}.gain") for x in both]
        return [*heads, self.v, *gains, *self.q.angles]


def match(layer: AttentionSpec, q: Node, k: Node, v: Node) -> Match:
    """Take over as much as is done alike to the queries and the keys."""
    pairs = zip(_undone(q), _undone(k), strict=False)
    *_, (queries, keys) = ((a, b) for a, b in pairs if (a.transform, a.angles) == (b.transform, b.angles))
    return Match(PagedSpec(layer, type_of(q).dtype, queries.transform), queries, keys, v)


def _undone(x: Node) -> Iterator[Heads]:
    """Yield `x`, and then what it was before each step of a `HeadTransform`, from the last step to the first."""
    yield (heads := Heads(x))
    source, row = _row_call(x)
    if row.hadamard and row == RowTransform(hadamard=row.hadamard):
        yield (heads := Heads(source, HeadTransform(hadamard=row.hadamard)))
    if rope := _rope(heads.x):
        source, cos, sin = rope
        transform = replace(heads.transform, rope=int(shape_of(cos)[-1]), angle_dtype=type_of(cos).dtype)
        yield (heads := Heads(source, transform, (cos, sin)))
    is_transposed = is_call(heads.x, aten.permute.default) and list(args_of(heads.x)[1]) == _HEADS_FIRST
    source, row = _row_call(norm := args_of(heads.x)[0] if is_transposed else heads.x)
    if row == RowTransform(Norm.RMS, row.eps, gain=True):
        yield Heads(source, replace(heads.transform, norm_eps=row.eps), heads.angles, norm, is_transposed)


def _row_call(node: Node) -> tuple[Node, RowTransform]:
    """The input and the transform of a row kernel, bound or only lowered. Any other node gives itself and none."""
    spec, *args = node.args if node.target is launch else (node.meta.get("spec"), *node.args)
    return (args[0], spec.transform) if isinstance(spec, RowSpec) else (node, RowTransform())  # type: ignore[return-value]


def _rope(node: Node) -> tuple[Node, Node, Node] | None:
    """The input, `cos` and `sin` of a rope that is alike in all heads. It may turn only the first channels."""
    turned, rest = node, None
    if is_call(node, aten.cat.default) and len(args_of(node)[0]) == 2 and args_of(node)[1] in (-1, 3):
        turned, rest = args_of(node)[0]
    turned = args_of(turned)[0] if is_call(turned, aten._to_copy.default) else turned  # after wider angles
    if not is_call(turned, qc.rope.default):
        return None
    x, cos, sin = args_of(turned)
    shape, width = shape_of(cos), shape_of(x)[-1]
    if type_of(cos) != type_of(sin) or shape[-1:] != (width,) or shape[-3:-2] not in ((), (1,)):
        return None
    if rest is not None:
        if not is_call(rest, aten.slice.Tensor) or not is_call(x, aten.slice.Tensor):
            return None
        whole = args_of(rest)[0]
        if (args_of(x), args_of(rest)) != ((whole, 3, 0, width, 1), (whole, 3, width, shape_of(whole)[-1], 1)):
            return None
        x = whole
    return (x, cos, sin) if type_of(x) == type_of(node) and type_of(cos).dtype.is_floating_point else None


def is_served(layer: AttentionSpec) -> bool:
    return not (layer.chunk or layer.sinks or layer.slopes or layer.biases)


def matches(graph: fx.Graph) -> dict[Node, Match]:
    """Find each attention of a forward graph that the kernels compute."""
    nodes = graph.find_nodes(op="call_function", target=qc.attention.default)
    return {node: match(*found) for node in nodes if (found := causal_attention(node)) and is_served(found[0])}


def with_fused_attention(module: fx.GraphModule, device: torch.device, slowed: Slowdowns) -> fx.GraphModule:
    """Make a forward graph's causal attention run on the kernels, as the prefill of a cache that each layer reuses."""
    if not matches(module.graph):
        return module
    fused = fx.GraphModule(module, copy_graph(module.graph))
    graph, found = fused.graph, matches(fused.graph)
    platform = platform_of(device)
    fused.add_module("scratch_cache", _ScratchCache([x.spec for x in found.values()], platform, slowed))
    caches: dict[Any, Node] = {}
    for index, (node, attention) in enumerate(found.items()):
        padding, (batch, _, length, _) = args_of(node)[3], shape_of(node)
        fused.add_module(f"fused_attention_{index}", _FusedAttention(attention.spec, platform))
        with graph.inserting_before(node):
            if (key := (padding, batch, length)) not in caches:
                caches[key] = graph.call_module("scratch_cache", (attention.v, padding))
            arguments = caches[key], padding, *attention.inputs(graph)
            node.replace_all_uses_with(graph.call_module(f"fused_attention_{index}", arguments))
    remove_dead(graph)
    fused.recompile()
    return fused


class _ScratchCache(nn.Module):
    """Makes the cache for one forward call, or gives `None` where the kernels cannot run."""

    def __init__(self, specs: list[PagedSpec], platform: Platform, slowed: Slowdowns) -> None:
        super().__init__()
        self._specs, self._platform, self._slowed = specs, platform, slowed
        self._page_bytes = max(spec.page_bytes for spec in self._specs)
        self._is_checked = False

    def forward(self, v: Tensor, padding: Tensor | None) -> PagedCache | None:
        if torch.compiler.is_compiling() or FUSED_ATTENTION in self._slowed or not v.numel():
            return None  # a tracer's tensors have no addresses
        if not self._is_checked and not is_capturing(v):
            try:
                prepare(self._specs, self._platform, v.device, decodes=False)
            except KernelBuildError as error:
                self._slowed.warn(FUSED_ATTENTION, f"{error}, so attention runs on plain torch")
                return None
            self._is_checked = True
        batch, _, length, _ = v.shape
        cache = PagedCache(batch, length, self._page_bytes, v.device)
        cache.reserve(length)
        if padding is not None:
            cache.set_padding(padding)
        return cache


class _FusedAttention(nn.Module):
    def __init__(self, spec: PagedSpec, platform: Platform) -> None:
        super().__init__()
        self._spec, self._platform = spec, platform

    def forward(self, cache: PagedCache | None, padding: Tensor | None, *inputs: Any) -> Tensor:
        if cache is None:
            return oracle(self._spec, Inputs(*inputs), padding)
        return prefill(self._spec, self._platform, cache.sequences, 0, Inputs(*inputs))
