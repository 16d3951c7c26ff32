"""A session that runs each step in one native call."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.state import State
from qcompile.runtime.cpu.attention import KeyStore
from qcompile.runtime.cpu.instructions import BLOCK, Heads, Integers
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.cpu.plan import plan_step
from qcompile.runtime.session import Session, Step


class NativeSession(Session):
    """Runs a step on generated C++ kernels. Raises `KernelBuildError` for a step with a node that it cannot run."""

    _cross: KeyStore | None

    def __init__(self, step: Step, batch: int, capacity: int) -> None:
        self._plan, self._pages = step.derived(plan_step), -(-capacity // BLOCK)
        super().__init__(batch, capacity, step.device, size := batch * self._plan.native.cache_bytes(self._pages))
        self._library, self._native = self._plan.library, self._plan.for_positions(range(capacity))
        self._cache = zeroed_pages(size, huge=True)
        self._logits = torch.empty(batch, step.vocabulary, dtype=torch.float32, device="cpu")
        self._opened_for = 0, 0  # the count of tokens, and of threads
        self._step, self._cross = step, None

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

    def attend_to(self, tensors: Sequence[State], padding: Tensor) -> None:
        self._cross = KeyStore(self._library, self._step.crosses, self._step.cache_dtype, tensors, padding)

    def _restore(self, states: Sequence[State]) -> None:
        cache = ctypes.byref(self._native), self._cache.data_ptr(), self.batch, self._pages, self.length
        restore = functools.partial(self._library.qc_restore, *cache, Integers(self.mask.data_ptr(), self.capacity, 1))
        restore(None, 0, None, None)
        for place, state in zip(self._plan.states, states, strict=True):
            tensors = [x.float().contiguous() for x in state]
            if isinstance(place, Heads):
                restore(ctypes.byref(place), tensors[0].shape[2], tensors[0].data_ptr(), tensors[-1].data_ptr())
            else:
                values = torch.cat([x.flatten(1) for x in tensors], 1).view(torch.uint8).flatten()
                self._cache[self.batch * place :][: len(values)] = values

    def _open(self, count: int) -> None:
        """Map new scratch memory for calls of `count` tokens. This frees a prompt's scratch when decoding starts."""
        threads = torch.get_num_threads()
        if self._cross:
            self._native.cross = self._cross.native
        lay_out = functools.partial(self._library.qc_open, ctypes.byref(self._native), self.batch, count, threads)
        self._scratch = zeroed_pages(lay_out(None), huge=False)
        lay_out(self._scratch.data_ptr())
        self._opened_for = count, threads
