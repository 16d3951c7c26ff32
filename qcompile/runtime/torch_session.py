"""Sessions in plain torch: one that keeps the states of a step, and one for a model that has no step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qcompile.ir import ops
from qcompile.ir.nodes import args_of, replace_node
from qcompile.ir.program import copy_graph
from qcompile.ir.state import RECURRENCES, STATE_OPS, State, attention, indexer
from qcompile.runtime.cache import packed, unpacked
from qcompile.runtime.session import CACHED, Session, Step, cached_attention, cached_top_keys, cross_attention


def with_session_input(step: Step) -> fx.GraphModule:
    """Give the step's module one more input, a session, whose methods replace the state ops."""
    graph = copy_graph(step.module.graph)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        session = graph.placeholder("session")
    numbers = {node.name: number for number, node in enumerate(step.states)}
    of_layers = {args_of(node)[3]: numbers[node.name] for node in step.states if node.target is cached_attention}
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target is cached_attention:
                number = of_layers[step.owners[args_of(node)[3]]]
                replace_node(node, graph.call_method("attend", (session, number, *node.args), node.kwargs))
            elif node.target is cached_top_keys:
                replace_node(node, graph.call_method("choose", (session, numbers[node.name], *node.args)))
            elif node.target is cross_attention:
                replace_node(node, graph.call_method("cross_attend", (session, *node.args)))
            elif node.target in RECURRENCES:
                replace_node(node, graph.call_method("recur", (session, numbers[node.name], *args_of(node))))
    return fx.GraphModule(step.module, graph)


class TorchSession(Session):
    """Runs a step node by node, on any device and any kernels."""

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        super().__init__(batch, capacity, step.device, step.cache_bytes(batch, capacity))
        self._step, self._module = step, step.derived(with_session_input)
        self._ops = [STATE_OPS.get(node.target) for node in step.states]
        self._states: dict[int, State] = {}  # by their places in `step.states`
        self._next: dict[int, State] = {}  # which replace them once the whole step has run
        self._crosses: list[tuple[Any, ...]] = []  # the arguments of `ops.attention` after the queries

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        end, self._next = self.length + tokens.shape[1], {}
        slots = torch.arange(self.length, end, device=tokens.device)
        logits = last_logits(self._module(tokens, self.mask[:, self.length : end], positions, slots, self))
        self._states = self._next
        return logits

    def _restore(self, states: Sequence[State]) -> None:
        for number, (node, state) in enumerate(zip(self._step.states, states, strict=True)):
            if node.target in CACHED:
                bits = self._step.layers[args_of(node)[3]].cache_bits
                state = tuple(packed(x, bits) if bits else x.to(self._step.cache_dtype) for x in state)
            self._states[number] = state

    def attend_to(self, tensors: Sequence[State], padding: Tensor) -> None:
        def stored(x: Tensor, bits: int) -> Tensor:
            return ops.round_cache(x, bits) if bits else x.to(self._step.cache_dtype).to(x.dtype)

        self._crosses = [
            (*(stored(x, spec.cache_bits) for x in pair), padding, None, spec.scale, False, 0, spec.softcap)
            for spec, pair in zip(self._step.crosses, tensors, strict=True)
        ]

    def cross_attend(self, q: Tensor, number: int) -> Tensor:
        """Do the work of `cross_attention`. The step's module calls this."""
        return ops.attention(q, *self._crosses[number])

    def recur(self, number: int, *arguments: Any) -> Tensor:
        """Do the work of a recurrence. The step's module calls this."""
        op = self._ops[number]
        assert op is not None
        y, self._next[number] = op.resume(self._states.get(number) or op.empty(*arguments), *arguments)
        return y

    def choose(self, number: int, q: Tensor, k: Tensor, weights: Tensor, layer: int, count: int) -> Tensor:
        """Do the work of `cached_top_keys`. The step's module calls this."""
        state = self._states.get(number) or tuple(x.to(self._step.cache_dtype) for x in indexer.empty(q, k))
        padding = self.mask[:, : self.length + q.shape[1]]
        chosen, self._next[number] = indexer.resume(state, q, k, weights, padding, None, count)
        return chosen

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor, layer: int, *terms: Any, chosen: Tensor | None = None
    ) -> Tensor:
        """Do the work of `cached_attention`. The step's module calls this."""
        spec, padding = self._step.layers[layer], self.mask[:, : self.length + q.shape[2]]
        settings: Any = padding, chosen, spec.scale, True, spec.window, spec.softcap, spec.chunk, *terms
        if not (bits := spec.cache_bits):
            state = self._states.get(number) or tuple(x.to(self._step.cache_dtype) for x in attention.empty(q, k, v))
            y, state = attention.resume(state, q, k, v, *settings)
        else:
            state = packed(k, bits), packed(v, bits)
            if number in self._states:
                state = tuple(torch.cat(pair, 2) for pair in zip(self._states[number], state, strict=True))
            k, v = (unpacked(words, bits, x.shape[3]).to(q.dtype) for words, x in zip(state, (k, v), strict=True))
            y, state = ops.attention(q, k, v, *settings), tuple(x[:, :, -spec.reach :] for x in state)
        self._next.setdefault(number, state)
        return y


class UncachedSession(Session):
    """Runs `forward(input_ids, attention_mask, position_ids) -> logits` over all the tokens so far, at every step."""

    def __init__(self, forward: Callable[..., Tensor], device: torch.device, batch: int, capacity: int) -> None:
        super().__init__(batch, capacity, device)
        self._forward = forward
        self._inputs = self.mask.new_empty(2, batch, capacity)  # the tokens, and their positions

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        end = self.length + tokens.shape[1]
        self._inputs[..., self.length : end] = torch.stack([tokens, positions])
        tokens, positions = self._inputs[..., :end].contiguous()
        return last_logits(self._forward(tokens, self.mask[:, :end].contiguous(), positions))


def last_logits(result: Tensor | Sequence[Tensor]) -> Tensor:
    """The last position's logits in float32, from a module's result."""
    return (result if isinstance(result, Tensor) else result[0])[:, -1].float()
