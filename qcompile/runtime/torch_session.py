"""Sessions in plain torch: one over a KV cache, and one for a model that has none."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from qcompile.codegen.spec import AttentionSpec
from qcompile.ir import ops
from qcompile.ir.program import copy_graph
from qcompile.runtime.cache import Slots
from qcompile.runtime.session import Step, cached_attention

_MODULES: WeakKeyDictionary[Step, fx.GraphModule] = WeakKeyDictionary()


def _taking_session(step: Step) -> fx.GraphModule:
    """The step's module with one more input, a session whose `attend` stands in for `cached_attention`."""
    if step not in _MODULES:
        graph = copy_graph(step.module.graph)
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            session = graph.placeholder("session")
        for node in graph.find_nodes(op="call_function", target=cached_attention):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method("attend", (session, *node.args), node.kwargs))
            graph.erase_node(node)
        _MODULES[step] = fx.GraphModule(step.module, graph)
    return _MODULES[step]


class TorchSession:
    """Runs a step node by node, on any device and any kernels."""

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        def cache(layer: AttentionSpec, width: int) -> Slots:
            return Slots.empty(
                (batch, layer.kv_heads, capacity, width), layer.cache_bits, step.cache_dtype, step.device
            )

        self._module = _taking_session(step)
        self._layers = step.layers
        self._keys = [cache(layer, layer.key_width) for layer in step.layers]
        self._values = [cache(layer, layer.value_width) for layer in step.layers]
        self._real = torch.ones(batch, capacity, dtype=torch.bool, device=step.device)
        self._is_padded = False
        self._start = self._end = 0  # the slots of the tokens being run

    @torch.no_grad()
    def advance(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        if self._end + tokens.shape[1] > self._real.shape[1]:
            raise ValueError(f"the cache holds only {self._real.shape[1]} tokens")
        self._start, self._end = self._end, self._end + tokens.shape[1]
        if mask is not None:
            self._real[:, self._start : self._end] = mask
            self._is_padded = True
        logits = self._module(tokens, positions, self)
        return (logits if isinstance(logits, Tensor) else logits[0])[:, -1].float()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        spec, start, end = self._layers[layer], self._start, self._end
        self._keys[layer].write(slice(start, end), k)
        self._values[layer].write(slice(start, end), v)
        live = slice(max(0, start + 1 - spec.window) if spec.window else 0, end)
        k, v = (cache[layer].read(live).to(q.dtype) for cache in (self._keys, self._values))
        padding = self._real[:, live] if self._is_padded else None
        several = end - start > 1  # a lone query sees every live key, and needs no mask
        return ops.attention(q, k, v, padding, None, spec.scale, several, spec.window if several else 0, spec.softcap)


class UncachedSession:
    """Runs `forward(input_ids, attention_mask, position_ids) -> logits` over all the tokens so far, at every step."""

    def __init__(self, forward: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self._forward = forward
        self._inputs: Tensor | None = None  # [3, B, L]

    @torch.no_grad()
    def advance(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        new = torch.stack([tokens, torch.ones_like(tokens) if mask is None else mask.long(), positions])
        self._inputs = new if self._inputs is None else torch.cat([self._inputs, new], -1)
        return self._forward(*self._inputs)[:, -1].float()
