"""Capture a function in a CUDA graph and replay it, whatever other threads and streams are doing.

`torch.cuda.graph` is not used. It waits for the whole device, which breaks another thread's capture, and after a
failure it leaves its stream current and the random generator in capture mode.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from qcompile.runtime.gpu.counters import own_counters
from qcompile.runtime.session import DRAWING
from qcompile.system import torch_private

# cuBLAS keeps a workspace for each thread and stream, so one thread makes every capture. The caller's grad mode,
# autocast and inference mode do not reach it.
_THREAD = ThreadPoolExecutor(1, "qcompile-capture")
_FAILED: list[torch.cuda.CUDAGraph] = []  # torch's allocator of pinned memory goes on pointing at these


class Replays:
    """What the graphs on one GPU share. They run one at a time, so they can have one pool of memory.

    They must, since they have one cuBLAS workspace, which torch gives back to its pool when any of them is destroyed.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self.done = torch.cuda.Event()  # follows the latest work on any graph's memory
        self._device = device
        self.start_pool()

    def start_pool(self) -> None:
        self.stream = torch.cuda.Stream(self._device, priority=-1)  # torch reuses streams, but few ask for these
        self.graphs: WeakSet[Graph] = WeakSet()


@functools.cache
def replays_on(device: torch.device) -> Replays:
    return Replays(device)


class Graph:
    """`function` of an int64 vector of `size` elements, as a CUDA graph. It must have run once, to build its kernels.

    Making one raises `RuntimeError` if the function cannot be captured. Hold the device's `Replays.lock` to make or
    call one.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], size: int, device: torch.device) -> None:
        self._replays, self._device = replays_on(device), device
        _THREAD.submit(self._capture, function, size).result()

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        """Run the function on the concatenation of `parts`, on the current stream. Gives a new float32 tensor."""
        stream, done = torch.cuda.current_stream(self._device), self._replays.done
        stream.wait_event(done)
        try:
            torch.cat(list(parts), out=self._input)
            self._graph.replay()
            return self._output.to(torch.float32, copy=True)
        finally:
            done.record(stream)

    @torch.no_grad()
    def _capture(self, function: Callable[[Tensor], Tensor], size: int) -> None:
        replays, device = self._replays, self._device
        other = next(iter(replays.graphs), None)  # a pool ends with its last graph
        self._pool: Any = other._pool if other else torch.cuda.graph_pool_handle()
        torch.cuda.set_device(device)  # unlike `torch.cuda.device`, this gives a new thread the context of GPU 0 too
        torch.cuda.current_blas_handle()  # which cannot be made during a capture
        replays.stream.wait_event(replays.done)  # the next lines may get the memory of a graph that is gone
        with torch.cuda.stream(replays.stream), own_counters(device) as self._counters:
            self._input = torch.empty(size, dtype=torch.int64, device=device)
            replays.done.record(replays.stream)
            self._graph = torch.cuda.CUDAGraph()
            self._begin()
            try:
                self._output = function(self._input)
            finally:
                self._end()
        replays.graphs.add(self)

    def _begin(self) -> None:
        """Begin the capture. Up to torch 2.11 that bars the generator's state from all threads, so it gets a copy."""
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        with DRAWING:
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:  # "relaxed" lets the garbage collector free another graph meanwhile
                self._graph.capture_begin(self._pool, capture_error_mode="relaxed")
            finally:
                generator.graphsafe_set_state(state)

    def _end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            _FAILED.append(self._graph)
            self._replays.start_pool()
            with suppress(RuntimeError):  # unless torch has ended it, the allocator would never free memory again
                torch_private.end_allocating_to_pool(torch.cuda.current_device(), self._pool)
                torch_private.release_pool(torch.cuda.current_device(), self._pool)
            raise
