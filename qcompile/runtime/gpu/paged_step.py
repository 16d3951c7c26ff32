"""A step on the Triton kernels of its state ops. For one token it is a CUDA graph, which all its sessions share."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.triton.attention import PagedSpec
from qcompile.codegen.triton.recurrence import RecurrenceSpec
from qcompile.errors import KernelBuildError
from qcompile.ir.nodes import args_of, describe, remove_dead
from qcompile.ir.program import copy_graph
from qcompile.ir.state import RECURRENCES
from qcompile.runtime.gpu import attention, recurrence
from qcompile.runtime.gpu.angles import with_angle_table
from qcompile.runtime.gpu.attention import Inputs, decode, prefill
from qcompile.runtime.gpu.attention_nodes import match
from qcompile.runtime.gpu.capture import Graph, replays_on
from qcompile.runtime.gpu.launch import building, platform_of
from qcompile.runtime.gpu.rowwise_nodes import with_rowwise_kernels
from qcompile.runtime.paged import Pool
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.step_graph import Step, cached_attention, cached_top_keys, cross_attention, with_kept_positions

_KEPT_GRAPHS = 64  # the batch sizes that were used last. A server's batch takes every size up to its limit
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
        self.reads_slots = bool(self._module.graph.find_nodes(op="placeholder")[3].users)

    def _rewritten(self, step: Step) -> fx.GraphModule:
        """Give the step's module two more inputs: `keep`, and the function that runs a state op."""
        module = fx.GraphModule(step.module, copy_graph(step.module.graph))
        graph, angles, caches = module.graph, list[Node](), dict[int, Layer]()
        with_kept_positions(graph)
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            run_layer = graph.placeholder("run_layer")
        recurrences = recurrence.matches(graph)
        for node in [x for x in graph.nodes if x.target in (cached_attention, cross_attention, *RECURRENCES)]:
            with graph.inserting_before(node):
                if node.target is cached_attention:
                    q, k, v, number, *terms = args_of(node)
                    found = match(step.layers[number], q, k, v, terms, appends=step.owners[number] == number)
                    if found.spec.appends:
                        caches[number] = self._add(found.spec, Pool(found.spec.page_bytes, found.spec.attention.reach))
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
                    layer = self._add(spec, Pool(spec.state_bytes, is_recurrent=True))
                else:
                    raise KernelBuildError(f"no Triton kernel takes the operands of {describe(node)}")
                call = graph.call_method("__call__", (run_layer, len(self._layers), *inputs))
            result.replace_all_uses_with(call, propagate_meta=True)
            self._layers.append(layer)
        if step.context:
            with_angle_table(module, angles, step.context, step.device)
        remove_dead(graph)
        return module

    def _add(self, spec: PagedSpec | RecurrenceSpec, part: Pool) -> Layer:
        """Give a state its `part` of each page, in the pool of that kind."""
        if part[1:] not in [pool[1:] for pool in self.pools]:
            self.pools.append(part._replace(page_bytes=0))
        number = [pool[1:] for pool in self.pools].index(part[1:])
        self.states.append(layer := Layer(spec, number, self.pools[number].page_bytes))
        self.pools[number] = part._replace(page_bytes=layer.offset + part.page_bytes)
        return layer

    def run(self, flat: Tensor, ids: Tensor, keep: int) -> Tensor:
        """Give the logits for `ids [B, L]`, launching each kernel from Python.

        `flat` has each pool's `sequences`, and then the mask, the positions and the slots.
        """
        (batch, count), pools = ids.shape, len(self.pools) + bool(self.crosses)
        sequences, mask, positions, slots = flat.split([4 * pools * batch, *[batch * count] * 2, count])
        inputs = ids, mask.view_as(ids), positions.view_as(ids), slots, keep  # kernels want the mask aligned
        return self._module(*inputs, partial(self._run_layer, sequences.view(pools, batch, 4)))[0][:, 0]

    def _run_layer(self, sequences: Tensor, number: int, *inputs: Any) -> Tensor:
        spec, pool, offset = self._layers[number]
        if not isinstance(spec, PagedSpec):
            return recurrence.recur(spec, self._platform, sequences[pool], offset, inputs)
        kernel = decode if inputs[0].shape[2] == 1 else prefill
        return kernel(spec, self._platform, sequences[pool], offset, Inputs(*inputs))

    def replay(self, flat: Tensor, ids: Tensor, slowed: Slowdowns) -> Tensor:
        """`run` for one token, under this batch size's graph.

        The first call runs uncaptured, and then captures. A capture runs no kernel, so the states advance only once.
        """
        batch, device = len(ids), ids.device
        parts, lock = (flat, ids[:, 0]), replays_on(device).lock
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
        return self.run(flat[:-batch], flat[-batch:, None], 1)
