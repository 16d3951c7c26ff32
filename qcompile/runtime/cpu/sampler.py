"""The calls of native/parts/sampler.cpp, which edit scores and choose tokens."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import Toolchain
from qcompile.runtime.cpu.library import shared_library
from qcompile.runtime.filters import Filters
from qcompile.runtime.processors import Bias, Edit, Mask, Penalty
from qcompile.runtime.session import DRAWING
from qcompile.system.threads import thread_count

_SCRATCH_ARRAYS = 4  # as in native/sampler.h
_SHARED_SCORES = 1 << 16  # fewer are not worth starting a team for


class _Rows(Structure):
    _fields_ = (
        *((name, c_int) for name in ("count", "width", "threads", "top_k")),
        *((name, c_float) for name in ("sharpness", "tail", "reach")),
        *((name, c_void_p) for name in ("scratch", "tokens")),
    )


class _Edit(Structure):
    _fields_ = (
        ("kind", c_int),
        *((name, c_float) for name in ("repetition", "presence", "frequency")),
        *((name, c_int64) for name in ("start", "count")),
        *((name, c_void_p) for name in ("real", "tokens", "amounts")),
        ("bits", ctypes.c_char_p),
    )


class Texts(NamedTuple):
    """Where the tokens so far lie, as contiguous int64 `[rows, room]`."""

    address: int
    rows: int
    room: int


class NativeSampler:
    """Works on contiguous float32 scores of one `shape`, which are given by their address. One thread may use it."""

    def __init__(self, isa: Isa, filters: Filters | None, shape: tuple[int, int]) -> None:
        self._library, self.shape = shared_library(Toolchain.find(isa)), shape
        count, width = shape
        threads = _threads_for(count, width)
        floats = min(count, threads) * _SCRATCH_ARRAYS * (width + -width % 64)  # of which few are ever touched
        self._scratch, self._tokens = torch.empty(floats, dtype=torch.float32, device="cpu"), (c_int * count)()
        self._rows = rows = _Rows(count, width, threads)
        rows.scratch, rows.tokens = self._scratch.data_ptr(), ctypes.addressof(self._tokens)
        if filters:
            rows.top_k, rows.tail = filters.top_k if filters.top_k < width else 0, 1 - filters.top_p
            rows.sharpness = min(max(1 / filters.temperature, 1e-30), 1e30)  # so that no product is 0 times infinity
            rows.reach = -math.log(filters.min_p) * filters.temperature if filters.min_p else math.inf
        self._address, self._edits = ctypes.addressof(rows), dict[Edit, _Edit]()

    def edit(self, edit: Edit, scores: int, texts: Texts, length: int) -> None:
        if not 0 < length <= texts.room:
            raise ValueError("the texts have no room for their length")
        if length >= edit.until_length:
            return
        native = self._edits.get(edit) or self._edits.setdefault(edit, self._translated(edit))
        if isinstance(edit, Mask):
            last = c_int64.from_address(texts.address + 8 * (length - 1)).value
            native.bits = edit.allowed(last).ljust(self.shape[1] // 8 + 2, b"\0")
        self._library.qc_edit(self._address, scores, ctypes.addressof(native), texts.address, texts.room, length)

    def choose(self, scores: int, generator: torch.Generator | None) -> list[int]:
        """Sample with the generator, or without one take the best tokens."""
        if generator is None:
            self._library.qc_choose_best(self._address, scores)
        else:
            with DRAWING:  # or two threads could draw the same noise
                state = generator.get_state()
                self._library.qc_choose(self._address, scores, state.data_ptr())
                generator.set_state(state)
        return self._tokens[:]

    @staticmethod
    def choose_each(calls: Sequence[tuple["NativeSampler", int, torch.Generator | None]]) -> list[int]:
        """Share out calls of `choose` among the threads. Each has one row, and a sampler and a generator of its own."""
        states, table = [generator.get_state() if generator else None for _, _, generator in calls], array("q")
        for (native, scores, _), state in zip(calls, states, strict=True):
            table.extend((native._address, scores, 0 if state is None else state.data_ptr()))
        first = calls[0][0]
        first._library.qc_choose_each(table.buffer_info()[0], len(calls), _threads_for(len(calls), first.shape[1]))
        for (_, _, generator), state in zip(calls, states, strict=True):
            if generator and state is not None:
                generator.set_state(state)
        return [native._tokens[0] for native, _, _ in calls]

    def _translated(self, edit: Edit) -> _Edit:
        match edit:
            case Penalty(repetition, presence, frequency, start, None):
                return _Edit(0, repetition, presence, frequency, start)
            case Penalty(repetition, presence, frequency, start, Tensor() as real):
                if len(real) != self.shape[0] or not real.is_contiguous():
                    raise ValueError("a penalty needs a contiguous row of its mask for each text")
                return _Edit(0, repetition, presence, frequency, start, real.shape[1], real.data_ptr())
            case Bias(tokens, amounts):
                added = None if amounts is None else amounts.data_ptr()
                return _Edit(1, count=len(tokens), tokens=tokens.data_ptr(), amounts=added)
        return _Edit(2)


def _threads_for(rows: int, width: int) -> int:
    return thread_count() if rows * width >= _SHARED_SCORES else 1
