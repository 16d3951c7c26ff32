"""A session whose one-token step is a CUDA graph: one launch from Python for each token."""

from dataclasses import replace

import torch
from torch import Tensor, fx

from qcompile.codegen.triton.attention import DecodeSpec
from qcompile.ir import ops
from qcompile.ir.nodes import remove_dead
from qcompile.ir.program import copy_graph
from qcompile.runtime.gpu.attention import Cache, check_decode, decode
from qcompile.runtime.gpu.launch import building, is_interpreted, platform_of
from qcompile.runtime.session import Step
from qcompile.runtime.target import KernelBuildError
from qcompile.runtime.torch_session import TorchSession, last_logits, with_session_input

_STREAMS: dict[torch.device, torch.cuda.Stream] = {}  # one for all captures: cuBLAS keeps a workspace for each stream


def _decoding(step: Step) -> fx.GraphModule:
    """Build the step's module for one token, which calls the session's `decode` for attention and its rope."""
    graph = copy_graph(step.derived(with_session_input).graph)
    for node in graph.find_nodes(op="call_method", target="attend"):
        session, q, k, v, layer = node.args
        ropes = [x for x in dict.fromkeys((q, k)) if x.target is ops.qc.rope.default]
        fuses = len(ropes) == 2 and q.args[1:] == k.args[1:]
        inputs = (q.args[0], k.args[0], v, *q.args[1:]) if fuses else (q, k, v)
        node.target, node.args = "decode", (session, layer, *inputs)
    remove_dead(graph)
    return fx.GraphModule(step.module, graph)


class GraphSession(TorchSession):
    """Replays a CUDA graph over fixed buffers for a call of one token, and runs longer calls as `TorchSession` does.

    In Triton's interpreter the same step runs uncaptured. Raises `KernelBuildError` if it cannot serve `step`.
    """

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        self._platform = platform_of(step.device)
        self._is_compiled = not is_interpreted()
        self._step = step.derived(_decoding)
        if not self._is_compiled and step.cache_dtype == torch.bfloat16:
            step = replace(step, cache_dtype=torch.float32)
        super().__init__(step, batch, capacity)
        self._cache_dtype = step.cache_dtype
        self.mask = self.mask.int()  # the type that the attention kernel reads
        self._device_length = self.mask.new_zeros(1)  # `length`, where a replayed kernel can read it
        self._tokens, self._positions = (self.mask.new_zeros(batch, 1, dtype=torch.int64) for _ in range(2))
        self._graph: torch.cuda.CUDAGraph | None = None
        if self._is_compiled:
            self._capture(self.mask.device)

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if tokens.shape[1] > 1:
            logits = super()._run(tokens, positions)
            self._device_length.fill_(self.length + tokens.shape[1])
            return logits
        self._tokens.copy_(tokens)
        self._positions.copy_(positions)
        if self._graph is None:
            return self._run_one()
        self._graph.replay()
        return self._logits

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor, *angles: Tensor) -> Tensor:
        """Apply rope, append one token to the cache, and attend over it. The step's module calls this."""
        if not all(x.shape[1:] == (1, 1, q.shape[-1]) and x.dtype == angles[0].dtype for x in angles):
            q, k, angles = ops.rope(q, *angles), ops.rope(k, *angles), ()
        cache = Cache(self._key_cache[layer], self._value_cache[layer], self.mask, self._device_length)
        dtype = torch.promote_types(q.dtype, angles[0].dtype) if angles else q.dtype
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise KernelBuildError(f"there is no attention kernel for {dtype}")
        spec = DecodeSpec(self._layers[layer], dtype, self._cache_dtype, angles[0].dtype if angles else None)
        if self._is_compiled:
            check_decode(spec, self._platform, q.device)  # once for each spec, which is before any capture
        return decode(spec, self._platform, cache, q.to(dtype), k.to(dtype), v.to(dtype), *angles)

    def _run_one(self) -> Tensor:
        logits = self._step(self._tokens, self._positions, self)
        self._device_length += 1
        return last_logits(logits)

    @torch.no_grad()
    def _capture(self, device: torch.device) -> None:
        """Capture the one-token step. A first run compiles and checks its kernels, in a slot that is reused."""
        if device not in _STREAMS:
            _STREAMS[device] = torch.cuda.Stream(device)
        stream, graph = _STREAMS[device], torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            self._run_one()
            self._device_length.zero_()
            with (
                building("the model's decode step cannot be captured in a CUDA graph"),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                self._logits = self._run_one()
        torch.cuda.current_stream(device).wait_stream(stream)
        self._graph = graph
