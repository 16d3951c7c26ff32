"""A session over a paged cache, whose one-token step is a CUDA graph that the model keeps for all its sessions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.triton.attention import PAGE, PagedSpec
from qcompile.codegen.triton.recurrence import RecurrenceSpec
from qcompile.errors import QCompileError
from qcompile.ir.nodes import args_of, describe, remove_dead
from qcompile.ir.program import copy_graph
from qcompile.ir.state import RECURRENCES, State
from qcompile.runtime.gpu import attention, recurrence
from qcompile.runtime.gpu.angles import with_angle_table
from qcompile.runtime.gpu.attention import Inputs, decode, prefill
from qcompile.runtime.gpu.attention_nodes import match
from qcompile.runtime.gpu.capture import Graph, replays_on
from qcompile.runtime.gpu.launch import building, platform_of
from qcompile.runtime.gpu.pages import PagedCache, Pool, page_count
from qcompile.runtime.gpu.rowwise_nodes import with_rowwise_kernels
from qcompile.runtime.session import Session, Step, cached_attention, cached_top_keys, cross_attention
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.target import KernelBuildError

_KEPT_GRAPHS = 8  # the batch sizes that were used last
_PIECE = 2048  # the new tokens that a ring has room for, beside those that the first of them sees
_CAPTURE = "a CUDA graph"


class Layer(NamedTuple):
    """A state op's spec, and where its state lies."""

    spec: PagedSpec | RecurrenceSpec
    pool: int
    offset: int  # in bytes, from the start of each page


class PagedStep:
    """A step on the kernels of its state ops, with its graphs. Raises `KernelBuildError` if those kernels fail."""

    def __init__(self, step: Step) -> None:
        for node in step.module.graph.find_nodes(op="call_function", target=cached_top_keys):
            raise KernelBuildError(f"{describe(node)} chooses the keys of sparse attention, which has no Triton kernel")
        self._platform = platform_of(step.device)
        self.pools: list[Pool] = []
        self.states: list[Layer] = []  # one for each of `Step.states`
        self.crosses: list[Layer] = []  # whose keys and values have pages of their own, as one more pool
        self._layers: list[Layer] = []  # all those, and the layers that share a cache
        self.cross_bytes = 0  # of one such page
        self._module = self._rewritten(step)
        self._graphs: dict[int, Graph] = {}  # by batch size, the latest last
        specs = [layer.spec for layer in self._layers]
        attention.prepare((x for x in specs if isinstance(x, PagedSpec)), self._platform, step.device, decodes=True)
        recurrence.prepare((x for x in specs if not isinstance(x, PagedSpec)), self._platform, step.device)
        self.rowwise_errors = with_rowwise_kernels(self._module, self._platform, step.device)
        self._module.recompile()

    def _rewritten(self, step: Step) -> fx.GraphModule:
        """Give the step's module one more input: the function that runs a state op."""
        module = fx.GraphModule(step.module, copy_graph(step.module.graph))
        graph, angles, caches = module.graph, list[Node](), dict[int, Layer]()
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            run_layer = graph.placeholder("run_layer")
        recurrences = recurrence.matches(graph)
        for node in [x for x in graph.nodes if x.target in (cached_attention, cross_attention, *RECURRENCES)]:
            with graph.inserting_before(node):
                if node.target is cached_attention:
                    q, k, v, number, *terms = args_of(node)
                    found = match(step.layers[number], q, k, v, terms, appends=step.owners[number] == number)
                    if found.spec.appends:
                        reach = found.spec.attention.reach
                        caches[number] = self._add(found.spec, found.spec.page_bytes, _ring(reach))
                    layer = caches[step.owners[number]]._replace(spec=found.spec)
                    result, inputs = node, found.inputs(graph)
                    angles += found.q.angles
                elif node.target is cross_attention:
                    found = match(node.meta["spec"], q := args_of(node)[0], q, q, (), appends=False)
                    self.crosses.append(layer := Layer(found.spec, -1, self.cross_bytes))
                    self.cross_bytes += found.spec.page_bytes
                    result, inputs = node, found.inputs(graph)
                elif node in recurrences:
                    (spec, result), inputs = recurrences[node], list(args_of(node))
                    layer = self._add(spec, spec.state_bytes, 1)
                else:
                    raise KernelBuildError(f"no Triton kernel takes the operands of {describe(node)}")
                call = graph.call_method("__call__", (run_layer, len(self._layers), *inputs))
            result.replace_all_uses_with(call, propagate_meta=True)
            self._layers.append(layer)
        if step.context:
            with_angle_table(module, angles, step.context, step.device)
        remove_dead(graph)
        return module

    def _add(self, spec: PagedSpec | RecurrenceSpec, size: int, ring: int) -> Layer:
        """Give a state `size` bytes of each page, in the pool with that `ring`."""
        if ring not in [pool.ring for pool in self.pools]:
            self.pools.append(Pool(0, ring))
        number = [pool.ring for pool in self.pools].index(ring)
        self.states.append(layer := Layer(spec, number, self.pools[number].page_bytes))
        self.pools[number] = Pool(layer.offset + size, ring)
        return layer

    def run(self, sequences: Tensor, *inputs: Tensor) -> Tensor:
        """Run `Step.module`'s inputs on `PagedCache.sequences`, launching each kernel from Python. Gives the logits."""
        return self._module(*inputs, partial(self._run_layer, sequences))[0][:, -1]

    def _run_layer(self, sequences: Tensor, number: int, *inputs: Any) -> Tensor:
        spec, pool, offset = self._layers[number]
        if not isinstance(spec, PagedSpec):
            return recurrence.recur(spec, self._platform, sequences[pool], offset, inputs)
        kernel = decode if inputs[0].shape[2] == 1 else prefill
        return kernel(spec, self._platform, sequences[pool], offset, Inputs(*inputs))

    def replay(self, sequences: Tensor, inputs: Sequence[Tensor], slowed: Slowdowns) -> Tensor:
        """`run` for one token, under this batch size's graph.

        The first call runs uncaptured, and then captures. A capture runs no kernel, so the states advance only once.
        """
        tokens, mask, positions, slots = inputs
        batch, device = len(tokens), tokens.device
        parts, lock = (sequences.view(-1), mask[:, 0], tokens[:, 0], positions[:, 0], slots), replays_on(device).lock
        with lock:
            if graph := self._graphs.pop(batch, None):
                self._graphs[batch] = graph
                return graph(parts)
        run_flat = partial(self._run_flat, batch)
        logits = run_flat(flat := torch.cat(parts)).float()  # this builds and checks the kernels
        with lock:
            if batch not in self._graphs and _CAPTURE not in slowed:
                try:
                    with building("the decode step cannot be captured"):
                        self._graphs[batch] = Graph(run_flat, len(flat), device)
                except KernelBuildError as error:
                    slowed.warn(_CAPTURE, f"{error}, so generate launches each kernel from Python")
            if len(self._graphs) > _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        return logits

    def _run_flat(self, batch: int, flat: Tensor) -> Tensor:
        sequences, columns, slots = flat.split([len(flat) - 3 * batch - 1, 3 * batch, 1])
        mask, tokens, positions = columns.view(3, batch, 1)  # the mask first, since kernels want it aligned
        return self.run(sequences.view(len(self.pools) + bool(self.crosses), batch, 4), tokens, mask, positions, slots)


def _ring(reach: int) -> int:
    """The `Pool.ring` of a layer whose queries see at most `reach` slots."""
    return page_count(reach + _PIECE) if reach else 0


class GraphSession(Session):
    """Runs a step on Triton kernels. A step is queued without waiting for the GPU.

    Raises `KernelBuildError` if it cannot serve `step`. A capture that fails is recorded in `slowed`.
    """

    @torch.inference_mode(False)  # the cache is written to in whichever mode a later call has
    def __init__(self, step: Step, batch: int, capacity: int, slowed: Slowdowns) -> None:
        self._step, self._slowed = step.derived(PagedStep), slowed
        for error in self._step.rowwise_errors:
            slowed.warn("a kernel for row-wise ops", f"{error}, so torch launches each of those ops")
        pools = self._step.pools
        super().__init__(batch, capacity, step.device, batch * sum(x.pages(capacity) * x.page_bytes for x in pools))
        self._cache = PagedCache(batch, capacity, pools, step.device)
        self._sequences = self._cache.sequences
        self._slots = torch.arange(capacity, device=step.device)
        rings = [pools[x.pool].ring for x in self._step.states if isinstance(x.spec, PagedSpec)]
        self._piece = _PIECE if any(0 < ring * PAGE < capacity for ring in rings) else capacity
        self._has_recurrences, self._is_spoiled = len(rings) < len(self._step.states), False

    def _set_mask(self, slots: slice, real: Tensor | bool) -> None:
        super()._set_mask(slots, real)
        self._cache.set_padding(self.mask)

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self._is_spoiled:
            raise QCompileError("An earlier call failed after it had begun to overwrite this session's states.")
        start, count, sequences = self.length, tokens.shape[1], self._sequences
        self._cache.reserve(start + count)
        self._is_spoiled = start > 0 and (self._has_recurrences or count > self._piece)  # until this call has run
        for first in range(0, count, self._piece):
            new = slice(first, min(first + self._piece, count))
            slots = slice(start + new.start, start + new.stop)
            self._cache.start_at(slots.start)
            ids, mask, rest = tokens[:, new], self.mask[:, slots], (positions[:, new], self._slots[slots])
            if count == 1 and tokens.is_cuda:
                logits = self._step.replay(sequences, (ids, mask, *rest), self._slowed)
            else:
                logits = self._step.run(sequences, ids, mask.contiguous(), *rest).float()
        self._is_spoiled = False
        return logits

    @torch.inference_mode(False)
    @torch.no_grad()
    def attend_to(self, tensors: Sequence[State], padding: Tensor) -> None:
        """The queries take slots that follow the keys' and count as padding, so each sees all the real keys."""
        keys, pool = padding.shape[1], Pool(self._step.cross_bytes)
        self._cross = cache = PagedCache(self.batch, keys + self.capacity, [pool], padding.device)
        cache.reserve(keys)
        cache.set_padding(F.pad(padding, (0, self.capacity)))
        cache.start_at(keys)
        rows = cache.held_slots(pool, keys).clamp(max=keys - 1)[:, None, :, None]
        for (spec, _, offset), pair in zip(self._step.crosses, tensors, strict=True):
            assert isinstance(spec, PagedSpec)
            data = attention.as_pages(spec, *(x.take_along_dim(rows, 2) for x in pair))
            cache.pages[0][0][..., offset : offset + spec.page_bytes] = data
        self._sequences = torch.cat([self._cache.sequences, cache.sequences])
        self._cache.sequences = self._sequences[:-1]

    @torch.no_grad()
    def _restore(self, states: Sequence[State]) -> None:
        if not self.length:
            return
        self._cache.reserve(self.length)
        for (spec, pool, offset), state in zip(self._step.states, states, strict=True):
            if isinstance(spec, PagedSpec):
                given = state[0].shape[2]
                rows = self._cache.held_slots(self._step.pools[pool], self.length) - (self.length - given)
                rows = rows.clamp(0, given - 1)[:, None, :, None]  # a row that no query will see may hold any token
                data = attention.as_pages(spec, *(x.take_along_dim(rows, 2) for x in state))
            else:
                data = state[0].float().reshape(self.batch, 1, -1).contiguous().view(torch.uint8)
            first = 0
            for pages in self._cache.pages[pool]:
                part = data[:, first : (first := first + pages.shape[1])]
                pages[:, : part.shape[1], offset : offset + part.shape[2]] = part
