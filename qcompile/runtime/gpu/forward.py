"""Run a forward graph's state ops on the kernels of a step, as the prefill of a cache that each layer reuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from qcompile.codegen.triton.attention import PagedSpec
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.recurrence import RecurrenceSpec
from qcompile.errors import KernelBuildError
from qcompile.ir.nodes import args_of, remove_dead
from qcompile.ir.program import copy_graph, shape_of
from qcompile.runtime.gpu import attention, attention_nodes, recurrence
from qcompile.runtime.gpu.launch import is_capturing, platform_of
from qcompile.runtime.gpu.pages import PagedCache
from qcompile.runtime.paged import Pool
from qcompile.runtime.slowdowns import Slowdowns


def with_state_kernels(module: fx.GraphModule, device: torch.device, slowed: Slowdowns) -> fx.GraphModule:
    """Make causal attention and recurrences run on their kernels. A module that has neither is returned as it is."""
    if not attention_nodes.matches(module.graph) and not recurrence.matches(module.graph):
        return module
    fused = fx.GraphModule(module, copy_graph(module.graph))
    for replace in (_replace_attention, _replace_recurrences):
        replace(fused, platform_of(device), slowed)
    remove_dead(fused.graph)
    fused.recompile()
    return fused


def _replace_attention(module: fx.GraphModule, platform: Platform, slowed: Slowdowns) -> None:
    if not (found := attention_nodes.matches(graph := module.graph)):
        return
    specs, caches = [x.spec for x in found.values()], dict[Any, Node]()
    pool, prepare = Pool(max(x.page_bytes for x in specs)), partial(attention.prepare, specs, platform, decodes=False)
    module.add_module("scratch_cache", _ScratchCache("the fused attention kernels", pool, prepare, slowed))
    for index, (node, match) in enumerate(found.items()):
        padding, (batch, _, length, _) = args_of(node)[3], shape_of(node)
        module.add_module(name := f"fused_attention_{index}", _FusedAttention(match.spec, platform))
        with graph.inserting_before(node):
            if (key := (padding, batch, length)) not in caches:
                caches[key] = graph.call_module("scratch_cache", (match.v, 2, padding))
            result = graph.call_module(name, (caches[key], padding, *match.inputs(graph)))
        node.replace_all_uses_with(result, propagate_meta=True)


def _replace_recurrences(module: fx.GraphModule, platform: Platform, slowed: Slowdowns) -> None:
    if not (found := recurrence.matches(graph := module.graph)):
        return
    specs, caches = [x.spec for x in found.values()], dict[Any, Node]()
    pool = Pool(max(x.state_bytes for x in specs), is_recurrent=True)
    prepare = partial(recurrence.prepare, specs, platform)
    module.add_module("scratch_state", _ScratchCache("the recurrences' kernels", pool, prepare, slowed))
    for index, (node, match) in enumerate(found.items()):
        module.add_module(name := f"fused_recurrence_{index}", _FusedRecurrence(match.spec, platform))
        with graph.inserting_before(node):
            if (key := shape_of(node)[:2]) not in caches:
                caches[key] = graph.call_module("scratch_state", (node.args[0], 1, None))
            result = graph.call_module(name, (caches[key], *args_of(node)))
        match.result.replace_all_uses_with(result, propagate_meta=True)


class _ScratchCache(nn.Module):
    """Makes the cache for one forward call, or gives `None` where the kernels, which the report calls `name`, fail."""

    def __init__(self, name: str, pool: Pool, prepare: Callable[[torch.device], None], slowed: Slowdowns) -> None:
        super().__init__()
        self._name, self._pool, self._prepare, self._slowed = name, pool, prepare, slowed
        self._is_checked = False

    def forward(self, x: Tensor, token_axis: int, padding: Tensor | None) -> PagedCache | None:
        if torch.compiler.is_compiling() or self._name in self._slowed or not x.numel():
            return None  # a tracer's tensors have no addresses
        if not self._is_checked and not is_capturing(x):
            try:
                self._prepare(x.device)
            except KernelBuildError as error:
                self._slowed.warn(self._name, f"{error}, so those ops run on plain torch")
                return None
            self._is_checked = True
        cache = PagedCache(
            len(x), x.shape[token_axis], self._pool.page_bytes, x.device, is_recurrent=self._pool.is_recurrent
        )
        if padding is not None:
            cache.set_padding(padding)
        return cache


class _FusedAttention(nn.Module):
    def __init__(self, spec: PagedSpec, platform: Platform) -> None:
        super().__init__()
        self._spec, self._platform = spec, platform

    def forward(self, cache: PagedCache | None, padding: Tensor | None, *inputs: Any) -> Tensor:
        if cache is None:
            return attention.oracle(self._spec, attention.Inputs(*inputs), padding)
        return attention.prefill(self._spec, self._platform, cache.sequences, 0, attention.Inputs(*inputs))


class _FusedRecurrence(nn.Module):
    def __init__(self, spec: RecurrenceSpec, platform: Platform) -> None:
        super().__init__()
        self._spec, self._platform = spec, platform

    def forward(self, cache: PagedCache | None, *inputs: Tensor | None) -> Tensor:
        if cache is None:
            return recurrence.oracle(self._spec, inputs)
        return recurrence.recur(self._spec, self._platform, cache.sequences, 0, inputs)
