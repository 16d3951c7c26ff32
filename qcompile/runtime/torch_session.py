"""A session in plain torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qcompile.ir import ops
from qcompile.ir.nodes import args_of, replace_node
from qcompile.ir.program import copy_graph
from qcompile.ir.state import RECURRENCES, STATE_OPS, State, StateOp, attention, indexer
from qcompile.runtime.cache import packed, unpacked
from qcompile.runtime.session import CachedSequence, Run, Session, Tokens, by_rectangles
from qcompile.runtime.step_graph import (
    CACHED,
    Step,
    cached_attention,
    cached_top_keys,
    cross_attention,
    with_kept_positions,
)
from qcompile.runtime.transfer import upload


def with_session_input(step: Step) -> fx.GraphModule:
    """Give the step's module two more inputs: `keep`, and a `_Call`, whose methods replace the state ops."""
    with_kept_positions(graph := copy_graph(step.module.graph))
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


class _States(NamedTuple):
    """One sequence's states, as a batch of one, or those of a batch. Nothing writes to them."""

    mask: Tensor  # [B, slots]
    ops: Sequence[State] = ()  # in the order of `Step.states`. There are none before the first token
    crosses: Sequence[State] = ()  # the keys, values and padding of each of `Step.crosses`

    def row(self, row: int) -> "_States":
        def cut(states: Sequence[State]) -> list[State]:
            return [tuple(x[row, None] for x in state) for state in states]

        return _States(self.mask[row, None], cut(self.ops), cut(self.crosses))

    @staticmethod
    def stacked(rows: Sequence["_States"]) -> "_States":
        def stack(each: Sequence[Sequence[State]]) -> list[State]:
            return [tuple(map(torch.cat, zip(*states, strict=True))) for states in zip(*each, strict=True)]

        masks, states, crosses = zip(*rows, strict=True)
        return rows[0] if len(rows) == 1 else _States(torch.cat(masks), stack(states), stack(crosses))


class TorchSession(Session):
    """Runs a step node by node, on any device and any kernels. Only sequences of one length run as a batch."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.device, forgets=step.forgets)
        self._step, self._module = step, step.derived(with_session_input)
        self._ops = [STATE_OPS.get(node.target) for node in step.states]  # `None` for those in `CACHED`
        self._empty = _States(torch.zeros(1, 0, dtype=torch.int64, device=step.device))

    def _run(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        results: dict[CachedSequence, _States] = {}  # which replace the old states once every run is done

        @torch.no_grad()
        def run_rectangle(sequences: list[CachedSequence], new: Tokens, keep: int) -> Tensor:
            ids, positions, mask = (upload(x, self.device) for x in (new.ids, new.positions, new.mask.long()))
            states = _States.stacked([x.states or self._empty for x in sequences])
            states = states._replace(mask=torch.cat([states.mask, mask], 1))
            slots = torch.arange(sequences[0].length, states.mask.shape[1], device=self.device)
            logits = self._module(ids, mask, positions, slots, keep, call := _Call(self._step, self._ops, states))
            states = states._replace(ops=[call.next[number] for number in range(len(self._ops))])
            results.update((sequence, states.row(row)) for row, sequence in enumerate(sequences))
            return logits[0][:, 0].float()

        logits = by_rectangles(runs, tokens, run_rectangle)
        for sequence, states in results.items():
            sequence.states = states
        return logits

    def _reaches(self, sequence: CachedSequence, length: int) -> bool:
        return not any(self._ops) and not any(0 < x.reach < sequence.length for x in self._step.layers)

    def _forked(self, sequence: CachedSequence, length: int) -> _States:
        mask, states, crosses = sequence.states
        if length < sequence.length:
            states = [tuple(x[:, :, :length] for x in state) for state in states]
        return _States(mask[:, :length], states, crosses)

    def bytes_for(self, length: int) -> int:
        return self._step.cache_bytes(length)

    def restore(self, states: Sequence[State], real: Tensor) -> list[CachedSequence]:
        def stored(node: fx.Node, state: State) -> State:
            if node.target not in CACHED:
                return state
            bits = self._step.layers[args_of(node)[3]].cache_bits
            return tuple(packed(x, bits) if bits else x.to(self._step.cache_dtype) for x in state)

        batch = _States(upload(real.long(), self.device), [*map(stored, self._step.states, states)])
        return [CachedSequence(real.shape[1], batch.row(row)) for row in range(len(real))]

    def attend_to(self, sequences: Sequence[CachedSequence], tensors: Sequence[State], padding: Tensor) -> None:
        def stored(x: Tensor, bits: int) -> Tensor:
            return ops.round_cache(x, bits) if bits else x.to(self._step.cache_dtype).to(x.dtype)

        pairs = zip(self._step.crosses, tensors, strict=True)
        crosses = [(*(stored(x, spec.cache_bits) for x in pair), padding) for spec, pair in pairs]
        for row, sequence in enumerate(sequences):
            sequence.states = _States(self._empty.mask.expand(len(sequences), 0), (), crosses).row(row)


class _Call:
    """One run of a step on a batch. The step's module calls these methods."""

    def __init__(self, step: Step, state_ops: Sequence[StateOp | None], states: _States) -> None:
        self._step, self._ops, self._mask, self._crosses = step, state_ops, states.mask, states.crosses
        self._states, self.next = dict(enumerate(states.ops)), dict[int, State]()

    def cross_attend(self, q: Tensor, number: int) -> Tensor:
        """Do the work of `cross_attention`."""
        spec, (k, v, padding) = self._step.crosses[number], self._crosses[number]
        return ops.attention(q, k, v, padding, None, spec.scale, False, 0, spec.softcap)

    def recur(self, number: int, *arguments: Any) -> Tensor:
        """Do the work of a recurrence."""
        op = self._ops[number]
        assert op is not None
        y, self.next[number] = op.resume(self._states.get(number) or op.empty(*arguments), *arguments)
        return y

    def choose(self, number: int, q: Tensor, k: Tensor, weights: Tensor, layer: int, count: int) -> Tensor:
        """Do the work of `cached_top_keys`."""
        state = self._states.get(number) or tuple(x.to(self._step.cache_dtype) for x in indexer.empty(q, k))
        chosen, self.next[number] = indexer.resume(state, q, k, weights, self._mask, None, count)
        return chosen

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor, layer: int, *terms: Any, chosen: Tensor | None = None
    ) -> Tensor:
        """Do the work of `cached_attention`."""
        spec = self._step.layers[layer]
        settings: Any = self._mask, chosen, spec.scale, True, spec.window, spec.softcap, spec.chunk, *terms
        if not (bits := spec.cache_bits):
            state = self._states.get(number) or tuple(x.to(self._step.cache_dtype) for x in attention.empty(q, k, v))
            y, state = attention.resume(state, q, k, v, *settings)
        else:
            state = packed(k, bits), packed(v, bits)
            if number in self._states:
                state = tuple(torch.cat(pair, 2) for pair in zip(self._states[number], state, strict=True))
            k, v = (unpacked(words, bits, x.shape[3]).to(q.dtype) for words, x in zip(state, (k, v), strict=True))
            y, state = ops.attention(q, k, v, *settings), tuple(x[:, :, -spec.reach :] for x in state)
        self.next.setdefault(number, state)
        return y
