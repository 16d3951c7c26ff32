"""A session that runs each step in one native call."""

import ctypes
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.codegen.cpu.layout import FLOAT_TYPES
from qcompile.errors import QCompileError
from qcompile.runtime.cpu.assembler import Rows
from qcompile.runtime.cpu.instructions import BLOCK, Buffer, Cache, State
from qcompile.runtime.cpu.library import thread_count
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.cpu.plan import Plan, plan_step
from qcompile.runtime.session import Step
from qcompile.system.memory import trim_heap

CHUNK_ROWS = 128  # tokens run at a time: enough to hide the reading of the weights, few enough to stay in cache
_PLANS: WeakKeyDictionary[Step, Plan] = WeakKeyDictionary()


class NativeSession:
    """A `Session` on generated C++ kernels. It raises `KernelBuildError` for a step with a node that it cannot run."""

    @torch.no_grad()
    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        if is_first := step not in _PLANS:
            _PLANS[step] = plan_step(step)
        self._plan = plan = _PLANS[step]
        self._batch, self._capacity, self._threads = batch, capacity, 0
        pages, chunk = -(-capacity // BLOCK), max(1, min(capacity, CHUNK_ROWS // batch))
        self._pages = zeroed_pages(pages * batch * plan.page_bytes, huge=True)
        self._real = torch.ones(batch, pages * BLOCK, dtype=torch.bool, device="cpu")
        self._finished = zeroed_pages(4 * batch * max(layer.kv_heads for layer in step.layers), huge=False)
        self._buffers = (Buffer * len(plan.buffers))()
        self._tensors: dict[int, Tensor] = {}
        for number, storage in enumerate(plan.buffers):
            if isinstance(storage, Tensor):
                self._set_buffer(number, storage, 0)
            elif isinstance(storage, Rows) and not storage.tall:
                self._set_buffer(number, _matrix(batch, storage.width), storage.width)

        cache_type = list(FLOAT_TYPES).index(step.cache_dtype)
        self._state = State(
            instructions=ctypes.addressof(plan.instructions),
            instruction_count=len(plan.instructions),
            tail=plan.tail,
            buffers=ctypes.addressof(self._buffers),
            cache=Cache(self._pages.data_ptr(), plan.page_bytes, self._real.data_ptr(), *self._real.shape, cache_type),
            finished=self._finished.data_ptr(),
            vocabulary=plan.tokens,
            chunk=chunk,
        )
        plan.library.qc_measure(ctypes.addressof(self._state))
        self._tabulate(range(capacity))
        if is_first:
            trim_heap()

    def advance(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        state, (batch, count) = self._state, tokens.shape
        if batch != self._batch or not count or positions.shape != tokens.shape or not _are_indices(tokens, positions):
            raise ValueError(f"tokens and positions must be int64 [{self._batch}, length] on the CPU, and not empty")
        if state.length + count > self._capacity:
            raise ValueError(f"the cache holds only {self._capacity} tokens")
        if (threads := thread_count()) > self._threads:
            self._map_scratch(threads)

        if mask is not None:
            self._real[:, state.length : state.length + count] = mask
            state.padded = state.padded or not mask.all()
        inputs = (tokens.data_ptr(), *tokens.stride(), positions.data_ptr(), *positions.stride())
        while not self._plan.library.qc_advance(ctypes.addressof(state), *inputs, count, threads):
            if tokens.min() < 0 or tokens.max() >= state.vocabulary:
                self._real[:, state.length :] = True
                raise QCompileError(f"A token lies outside the embedding table. Use 0 to {state.vocabulary - 1}.")
            first, last = map(int, positions.aminmax())
            self._tabulate(range(min(first, state.first_position), max(last + 1, state.end_position)))
        if 2 * count > state.chunk > 1:
            self._map_scratch(threads)  # gives a prompt's pages back: decoding touches few of them
        return self._tensors[self._plan.logits]

    def _map_scratch(self, threads: int) -> None:
        state = self._state
        self._workspace = zeroed_pages(state.common_bytes + threads * state.thread_bytes, huge=False)
        self._threads, state.workspace = threads, self._workspace.data_ptr()
        for number, storage in enumerate(self._plan.buffers):
            if isinstance(storage, Rows) and storage.tall:
                lines = -(-storage.width // 16) | 1  # odd, so that a column of rows falls in all of the cache's sets
                self._set_buffer(number, _matrix(self._batch * state.chunk, 16 * lines), 16 * lines, tall=True)

    def _set_buffer(self, number: int, tensor: Tensor, stride: int, *, tall: bool = False) -> None:
        self._tensors[number] = tensor
        self._buffers[number] = Buffer(tensor.data_ptr(), stride, tall)

    def _tabulate(self, positions: range) -> None:
        tables = {
            number: self._plan.tabulate(node, positions)
            for number, node in enumerate(self._plan.buffers)
            if isinstance(node, Node)
        }
        for number, table in tables.items():
            self._set_buffer(number, table, table.shape[1])
        self._state.first_position, self._state.end_position = positions.start, positions.stop


def _matrix(rows: int, columns: int) -> Tensor:
    return zeroed_pages(4 * rows * columns, huge=False).view(torch.float32).view(rows, columns)


def _are_indices(tokens: Tensor, positions: Tensor) -> bool:
    return tokens.dtype is positions.dtype is torch.int64 and tokens.is_cpu and positions.is_cpu
