"""A session that runs each step in one native call."""

import ctypes
import functools

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.runtime.cpu.instructions import BLOCK, Integers
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.cpu.plan import plan_step
from qcompile.runtime.session import Session, Step


class NativeSession(Session):
    """Runs a step on generated C++ kernels. Raises `KernelBuildError` for a step with a node that it cannot run."""

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        super().__init__(batch, capacity, step.device, step.cache_bytes(batch, capacity))
        self._plan = step.derived(plan_step)
        self._library, self._native = self._plan.library, self._plan.for_positions(range(capacity))
        self._pages = -(-capacity // BLOCK)
        page_bytes = self._native.page_bytes + BLOCK  # keys and values, and a padding flag for each slot
        self._cache = zeroed_pages(batch * self._pages * page_bytes, huge=True)
        self._logits = torch.empty(batch, step.vocabulary, dtype=torch.float32, device="cpu")
        self._opened_for = 0, 0  # the count of tokens, and of threads

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        count = tokens.shape[1]
        if self._opened_for != (count, torch.get_num_threads()):
            self._open(count)
        cache = self._cache.data_ptr(), self._pages, self.length
        inputs = Integers(tokens.data_ptr(), *tokens.stride()), Integers(positions.data_ptr(), *positions.stride())
        mask = Integers(self.mask.data_ptr() + self.length * torch.int64.itemsize, self.capacity, 1)
        if self._library.qc_advance(self._scratch.data_ptr(), *cache, count, *inputs, mask, self._logits.data_ptr()):
            return self._logits

        native = self._native
        if tokens.min() < 0 or tokens.max() >= native.embedding_rows:
            raise QCompileError(f"A token lies outside the embedding table. Use 0 to {native.embedding_rows - 1}.")
        first, last = map(int, positions.aminmax())  # a position lies outside the tables, so they grow
        needed = range(min(first, native.first_position), max(last + 1, native.end_position))
        self._native = self._plan.for_positions(needed)
        self._open(count)
        return self._run(tokens, positions)

    def _open(self, count: int) -> None:
        """Map new scratch memory for calls of `count` tokens. This frees a prompt's scratch when decoding starts."""
        threads = torch.get_num_threads()
        lay_out = functools.partial(self._library.qc_open, ctypes.byref(self._native), self.batch, count, threads)
        self._scratch = zeroed_pages(lay_out(None), huge=False)
        lay_out(self._scratch.data_ptr())
        self._opened_for = count, threads
