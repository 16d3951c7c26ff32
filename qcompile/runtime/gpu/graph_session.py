"""A session over a paged cache, whose one-token step is a CUDA graph that the model keeps for all its sessions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx

from qcompile.codegen.triton.attention import PagedSpec
from qcompile.ir.nodes import args_of, remove_dead
from qcompile.ir.program import copy_graph
from qcompile.runtime.gpu.angles import with_angle_table
from qcompile.runtime.gpu.attention import Inputs, decode, prefill, prepare
from qcompile.runtime.gpu.attention_nodes import is_served, match
from qcompile.runtime.gpu.capture import Graph, replays_on
from qcompile.runtime.gpu.launch import building, platform_of
from qcompile.runtime.gpu.pages import PagedCache, page_count
from qcompile.runtime.session import Session, Step, cached_attention
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.target import KernelBuildError

_KEPT_GRAPHS = 8  # the batch sizes that were used last
_CAPTURE = "a CUDA graph"


class PagedStep:
    """A step on the attention kernels, with its graphs. Raises `KernelBuildError` if those kernels fail."""

    def __init__(self, step: Step) -> None:
        _, mask, _, slots = step.module.graph.find_nodes(op="placeholder")
        if mask.users or slots.users or len(step.states) != len(step.layers) or not all(map(is_served, step.layers)):
            raise KernelBuildError("the step has a state that no Triton kernel serves")
        self._platform = platform_of(step.device)
        self._layers: list[tuple[PagedSpec, int]] = []  # with where each one's part of a page begins
        self.page_bytes = 0
        self._module = self._rewritten(step)
        self._graphs: dict[int, Graph] = {}  # by batch size, the latest last
        prepare((spec for spec, _ in self._layers), self._platform, step.device, decodes=True)

    def _rewritten(self, step: Step) -> fx.GraphModule:
        """Give the step's module one more input: the function that attends."""
        module = fx.GraphModule(step.module, copy_graph(step.module.graph))
        graph, angles = module.graph, list[fx.Node]()
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            attend = graph.placeholder("attend")
        for node in graph.find_nodes(op="call_function", target=cached_attention):
            q, k, v, layer, *_ = args_of(node)
            found = match(step.layers[layer], q, k, v)
            with graph.inserting_before(node):
                arguments = attend, len(self._layers), *found.inputs(graph)
                node.replace_all_uses_with(graph.call_method("__call__", arguments), propagate_meta=True)
            self._layers.append((found.spec, self.page_bytes))
            self.page_bytes += found.spec.page_bytes
            angles += found.q.angles
        if step.context:
            with_angle_table(module, angles, step.context, step.device)
        remove_dead(graph)
        module.recompile()
        return module

    def run(self, tokens: Tensor, positions: Tensor, sequences: Tensor) -> Tensor:
        """Append tokens to `PagedCache.sequences`, launching each kernel from Python. Gives the last ones' logits."""
        attend = partial(self._attend, decode if tokens.shape[1] == 1 else prefill, sequences)
        return self._module(tokens, None, positions, None, attend)[0][:, -1]

    def _attend(self, kernel: Callable[..., Tensor], sequences: Tensor, layer: int, *inputs: Tensor) -> Tensor:
        spec, offset = self._layers[layer]
        return kernel(spec, self._platform, sequences, offset, Inputs(*inputs))

    def replay(self, tokens: Tensor, positions: Tensor, sequences: Tensor, slowed: Slowdowns) -> Tensor:
        """`run` for one token, under this batch size's graph. The first call runs uncaptured, and then captures."""
        batch, device = len(tokens), tokens.device
        parts, lock = (sequences.view(-1), tokens[:, 0], positions[:, 0]), replays_on(device).lock
        with lock:
            if graph := self._graphs.pop(batch, None):
                self._graphs[batch] = graph
                return graph(parts)
        logits = self._run_flat(flat := torch.cat(parts)).float()  # this builds and checks the kernels
        with lock:
            if batch not in self._graphs and _CAPTURE not in slowed:
                try:
                    with building("the decode step cannot be captured"):
                        self._graphs[batch] = Graph(self._run_flat, len(flat), device)
                except KernelBuildError as error:
                    slowed.warn(_CAPTURE, f"{error}, so generate launches each kernel from Python")
            if len(self._graphs) > _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        return logits

    def _run_flat(self, flat: Tensor) -> Tensor:
        tokens, positions = flat.view(5, -1, 1)[3:]
        return self.run(tokens, positions, flat)  # the kernels read only the rows of `sequences`, which come first


class GraphSession(Session):
    """Runs a step on Triton kernels. A step is queued without waiting for the GPU.

    Raises `KernelBuildError` if it cannot serve `step`. A capture that fails is recorded in `slowed`.
    """

    @torch.inference_mode(False)  # the cache is written to in whichever mode a later call has
    def __init__(self, step: Step, batch: int, capacity: int, slowed: Slowdowns) -> None:
        self._step, self._slowed = step.derived(PagedStep), slowed
        super().__init__(batch, capacity, step.device, batch * page_count(capacity) * self._step.page_bytes)
        self._cache = PagedCache(batch, capacity, self._step.page_bytes, step.device)

    def _set_mask(self, slots: slice, real: Tensor | bool) -> None:
        super()._set_mask(slots, real)
        self._cache.set_padding(self.mask)

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        count, sequences = tokens.shape[1], self._cache.sequences
        self._cache.reserve(self.length + count)
        if count == 1 and tokens.is_cuda:
            logits = self._step.replay(tokens, positions, sequences, self._slowed)
        else:
            logits = self._step.run(tokens, positions, sequences).float()
        self._cache.advance(count)
        return logits
