"""A session whose one-token step is a CUDA graph: one launch from Python for each token."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from qcompile.codegen.triton.attention import DecodeSpec
from qcompile.ir import ops
from qcompile.ir.program import copy_graph
from qcompile.runtime.gpu.attention import Cache, check_decode, decode
from qcompile.runtime.gpu.launch import building, is_interpreted, platform_of
from qcompile.runtime.session import Step, cached_attention
from qcompile.runtime.target import KernelBuildError
from qcompile.runtime.torch_session import TorchSession

_MODULES: WeakKeyDictionary[Step, fx.GraphModule] = WeakKeyDictionary()
_STREAMS: dict[torch.device, torch.cuda.Stream] = {}  # one for all captures: cuBLAS keeps a workspace for each stream


def _decoding(step: Step) -> fx.GraphModule:
    """The step's module with a session as its last input, whose `decode` does attention and the rope before it."""
    if step not in _MODULES:
        graph = copy_graph(step.module.graph)
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            session = graph.placeholder("session")
        for node in graph.find_nodes(op="call_function", target=cached_attention):
            q, k, v, layer = node.args
            ropes = [x for x in dict.fromkeys((q, k)) if x.target is ops.qc.rope.default]
            fuses = len(ropes) == 2 and q.args[1:] == k.args[1:]
            inputs = (q.args[0], k.args[0], v, *q.args[1:]) if fuses else (q, k, v)
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method("decode", (session, layer, *inputs)))
            graph.erase_node(node)
            for rope in ropes:
                if not rope.users:
                    graph.erase_node(rope)
        _MODULES[step] = fx.GraphModule(step.module, graph)
    return _MODULES[step]


class GraphSession(TorchSession):
    """Prefill is `TorchSession`'s. A step of one token reads and writes fixed buffers, so that it can be replayed.

    In Triton's interpreter the same step runs uncaptured. Raises `KernelBuildError` if it cannot serve `step`.
    """

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        self._platform = platform_of(step.device)
        self._is_compiled = not is_interpreted()
        self._step = _decoding(step)
        if not self._is_compiled and step.cache_dtype == torch.bfloat16:
            step = replace(step, cache_dtype=torch.float32)
        super().__init__(step, batch, capacity)
        self._cache_dtype = step.cache_dtype
        self._real = self._real.int()  # Triton prefetches nothing narrower
        self._length = self._real.new_zeros(1)
        self._tokens, self._positions = (self._real.new_zeros(batch, 1, dtype=torch.int64) for _ in range(2))
        self._graph: torch.cuda.CUDAGraph | None = None
        if self._is_compiled:
            self._capture(self._real.device)

    @torch.no_grad()
    def advance(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        if tokens.shape[1] > 1 or self._end == self._real.shape[1]:  # prefill, or the error for a full cache
            logits = super().advance(tokens, positions, mask)
            self._length.fill_(self._end)
            return logits
        if mask is not None:
            self._real[:, self._end] = mask[:, 0] != 0
            self._is_padded = True
        self._end += 1
        self._tokens.copy_(tokens)
        self._positions.copy_(positions)
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._logits

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor, *angles: Tensor) -> Tensor:
        """What the step calls for attention."""
        if not all(x.shape[1:] == (1, 1, q.shape[-1]) and x.dtype == angles[0].dtype for x in angles):
            q, k, angles = ops.rope(q, *angles), ops.rope(k, *angles), ()
        cache = Cache(self._keys[layer], self._values[layer], self._real, self._length)
        dtype = torch.promote_types(q.dtype, angles[0].dtype) if angles else q.dtype
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise KernelBuildError(f"there is no attention kernel for {dtype}")
        spec = DecodeSpec(self._layers[layer], dtype, self._cache_dtype, angles[0].dtype if angles else None)
        if self._is_compiled:
            check_decode(spec, self._platform, q.device)  # once for each spec, which is before any capture
        return decode(spec, self._platform, cache, q.to(dtype), k.to(dtype), v.to(dtype), *angles)

    def _run(self) -> Tensor:
        logits = self._step(self._tokens, self._positions, self)
        self._length += 1
        return (logits if isinstance(logits, Tensor) else logits[0])[:, -1].float()

    @torch.no_grad()
    def _capture(self, device: torch.device) -> None:
        """The step first runs as it is, which compiles and checks its kernels. The slot that it fills is given back."""
        if device not in _STREAMS:
            _STREAMS[device] = torch.cuda.Stream(device)
        stream, graph = _STREAMS[device], torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            self._run()
            self._length.zero_()
            with (
                building("the model's decode step cannot be captured in a CUDA graph"),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                self._logits = self._run()
        torch.cuda.current_stream(device).wait_stream(stream)
        self._graph = graph
