"""Sessions in plain torch: one over a KV cache, and one for a model that has none."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from qcompile.codegen.spec import AttentionSpec
from qcompile.ir import ops
from qcompile.ir.nodes import replace_node
from qcompile.ir.program import copy_graph
from qcompile.runtime.cache import Slots
from qcompile.runtime.session import Session, Step, cached_attention


def with_session_input(step: Step) -> fx.GraphModule:
    """Give the step's module one more input, a session, whose `attend` method replaces `cached_attention`."""
    graph = copy_graph(step.module.graph)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        session = graph.placeholder("session")
    for node in graph.find_nodes(op="call_function", target=cached_attention):
        with graph.inserting_before(node):
            replace_node(node, graph.call_method("attend", (session, *node.args)))
    return fx.GraphModule(step.module, graph)


class TorchSession(Session):
    """Runs a step node by node, on any device and any kernels."""

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        def cache(layer: AttentionSpec, width: int) -> Slots:
            shape = batch, layer.kv_heads, capacity, width
            return Slots.empty(shape, layer.cache_bits, step.cache_dtype, step.device)

        super().__init__(batch, capacity, step.device, step.cache_bytes(batch, capacity))
        self._module = step.derived(with_session_input)
        self._layers = step.layers
        self._key_cache = [cache(layer, layer.key_width) for layer in step.layers]
        self._value_cache = [cache(layer, layer.value_width) for layer in step.layers]

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return last_logits(self._module(tokens, positions, self))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        """Do the work of `cached_attention`. The step's module calls this."""
        spec, start, end = self._layers[layer], self.length, self.length + q.shape[2]
        self._key_cache[layer].write(slice(start, end), k)
        self._value_cache[layer].write(slice(start, end), v)
        live = slice(max(0, start + 1 - spec.window) if spec.window else 0, end)
        k, v = (cache[layer].read(live).to(q.dtype) for cache in (self._key_cache, self._value_cache))
        padding = self.mask[:, live] if self.is_padded else None
        several = end - start > 1  # a lone query sees every live key, and needs no mask
        return ops.attention(q, k, v, padding, None, spec.scale, several, spec.window if several else 0, spec.softcap)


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
