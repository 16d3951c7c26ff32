"""A session that runs each step in one native call, whatever the lengths of its sequences and of their new tokens."""

import array
import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.state import State
from qcompile.runtime.cpu.attention import KeyStore
from qcompile.runtime.cpu.instructions import BLOCK, CHUNK_ROWS, Heads
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.cpu.plan import plan_step
from qcompile.runtime.paged import PagedSession, Pages, Pool
from qcompile.runtime.session import CachedSequence, Run, Tokens
from qcompile.runtime.step_graph import Step
from qcompile.system.threads import thread_count

_NO_CROSS = None, 0, 0  # or a `KeyStore`, the address of a sequence's table in it, and the count of its keys
_LEAST_ROWS = 32  # of scratch memory, or each longer draft would map it again and fault its pages in
_RUN_FIELDS, _LENGTH_FIELD = 8, 5  # of `Run` in native/run.h


@dataclass(slots=True)
class _Decoding:
    """A call that gave each sequence one token, kept so that it can be made again.

    A step pushes Python's code out of the processor's caches, so each line before the next step, and above all each
    call of torch, takes many times as long as usual. The other threads wait for it.
    """

    ids: Tensor
    positions: Tensor
    tables: list[Any]  # each sequence's `Pages.tables`, which are replaced when its pages change
    runs: array.array
    logits: Tensor | None = None
    arguments: tuple[Any, ...] = ()  # of `qc_advance`


class NativeSession(PagedSession):
    """Runs a step on generated C++ kernels. Raises `KernelBuildError` for a step with a node that it cannot run.

    Its tables, such as that of RoPE's angles, start with `positions` rows, and grow.
    """

    page, piece, stores_padding = BLOCK, 2 * CHUNK_ROWS, True

    def __init__(self, step: Step, positions: int) -> None:
        self._step, self._plan = step, step.derived(plan_step)
        self._library, self._native = self._plan.library, self._plan.for_positions(range(positions))
        native, reach = self._native, max((x.reach for x in step.layers), default=0)
        pools = [Pool(native.page_bytes), Pool(native.window_bytes, reach), Pool(native.state_bytes, is_recurrent=True)]
        self._kinds = [kind for kind, pool in enumerate(pools) if pool.page_bytes]
        super().__init__(step.device, [pools[x] for x in self._kinds], functools.partial(zeroed_pages, huge=True))
        self.is_exact = all(x.value_width for x in step.layers)  # an indexer's ties follow the call's length
        self._opened_for = self._last_sizes = 0, 0, 0, 0  # the arguments of `qc_open`, and those that a call needed
        self._no_logits = torch.empty(0, dtype=torch.float32, device="cpu")
        self._decoding: _Decoding | None = None

    def repeat(self, sequences: Sequence[CachedSequence], ids: Tensor, positions: Tensor) -> Tensor | None:
        last = self._decoding
        if last is None or ids is not last.ids or positions is not last.positions or len(sequences) != len(last.tables):
            return None
        runs, field = last.runs, _LENGTH_FIELD
        for sequence in sequences:  # a new page takes a `run`, which also drops those that a window has left
            length = runs[field] = sequence.length
            if (
                not length % BLOCK
                or sequence.is_spoiled
                or sequence.states.tables is not last.tables[field // _RUN_FIELDS]
            ):
                return None
            field += _RUN_FIELDS
        if last.logits is None:
            logits = self._no_logits.new_empty((len(sequences), self._step.vocabulary))
            given = runs.buffer_info()[0], len(sequences), ids.data_ptr(), positions.data_ptr(), None
            last.arguments, last.logits = (self._scratch.data_ptr(), *given, logits.data_ptr()), logits
        try:
            if not self._library.qc_advance(*last.arguments):
                return None
            for sequence in sequences:
                sequence.length += 1
        except BaseException:  # as in `run`
            for sequence, length in zip(sequences, runs[_LENGTH_FIELD::_RUN_FIELDS], strict=True):
                sequence.length, sequence.is_spoiled = length, self.forgets
            raise
        return last.logits

    def _tables(self, pages: Pages) -> list[int]:
        """The first three fields of `Run` in native/run.h."""
        if pages.tables is None:
            tables, fields = [array.array("q", x) for x in pages.addresses()], [0, 0, 0]
            for kind, pool, table in zip(self._kinds, self._pools, tables, strict=True):
                fields[kind] = table[0] if pool.is_recurrent else table.buffer_info()[0]
            pages.tables = fields, tables
        return pages.tables[0]

    def _run_paged(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        fields, rows, kept, (ids, positions, real) = list[int](), 0, 0, tokens
        for sequence, count, keep, _ in runs:
            fields += *self._tables(sequence.states), *(sequence.states.cross or _NO_CROSS)[1:]
            fields += sequence.length, count, keep
            rows, kept = rows + count, kept + keep
        if (sizes := (rows, kept, len(runs), thread_count())) != self._last_sizes:
            self._open(*(min(x, CHUNK_ROWS) for x in sizes[:3]))
            self._last_sizes = sizes
        logits, table = self._no_logits.new_empty((kept, self._step.vocabulary)), array.array("q", fields)
        call = (
            table.buffer_info()[0],
            len(runs),
            ids.data_ptr(),
            positions.data_ptr(),
            real if real is None else real.data_ptr(),
        )
        if self._library.qc_advance(self._scratch.data_ptr(), *call, logits.data_ptr()):
            if rows == kept == len(runs) and real is None:
                self._decoding = _Decoding(ids, positions, [run.sequence.states.tables for run in runs], table)
            return logits

        native = self._native
        if tokens.ids.min() < 0 or tokens.ids.max() >= native.embedding_rows:
            raise QCompileError(f"A token lies outside the embedding table. Use 0 to {native.embedding_rows - 1}.")
        first, last = map(int, tokens.positions.aminmax())  # a position or a slot lies outside the tables
        needed = max(last + 1, *(run.sequence.length + run.count for run in runs), native.end_position)
        ample = int(min(2 * native.end_position, self._step.context or math.inf))
        self._native = self._plan.for_positions(range(min(first, native.first_position), max(needed, ample)))
        self._opened_for = self._last_sizes = 0, 0, 0, 0
        return self._run_paged(runs, tokens)

    def _open(self, rows: int, kept: int, sequences: int) -> None:
        """Make sure of scratch memory for such a call. It only grows, and what is not touched takes no memory."""
        *sizes, threads = self._opened_for
        if rows <= sizes[0] and kept <= sizes[1] and sequences <= sizes[2] and threads == thread_count():
            return
        rows, kept = max(rows, sizes[0], _LEAST_ROWS), max(kept, sizes[1], _LEAST_ROWS)
        arguments, self._decoding = (rows, kept, max(sequences, sizes[2]), thread_count()), None
        lay_out = functools.partial(self._library.qc_open, ctypes.byref(self._native), *arguments)
        self._opened_for, self._scratch = (0, 0, 0, 0), zeroed_pages(lay_out(None), huge=False)
        lay_out(self._scratch.data_ptr())
        self._opened_for = arguments

    def attend_to(self, sequences: Sequence[CachedSequence], tensors: Sequence[State], padding: Tensor) -> None:
        store = KeyStore(self._library, self._step.crosses, self._step.cache_dtype, tensors, padding)
        for sequence, table in zip(sequences, store.tables, strict=True):
            self._pages_of(sequence).cross = store, table.data_ptr(), padding.shape[1]

    def restore(self, states: Sequence[State], real: Tensor) -> list[CachedSequence]:
        sequences, length, real = [CachedSequence() for _ in real], real.shape[1], real.contiguous()
        for row, sequence in enumerate(sequences):
            self._reserve(sequence, length, None)
            for pool, held in zip(self._pools, sequence.states.pools, strict=True):
                for page in held[self._first_seen(pool, sequence.states, length) :] if pool.reach else ():
                    page.memory.zero_()  # a window's keys start within a page, and an old NaN before them would spread
            sequence.length, (pages, windows, _) = length, self._tables(sequence.states)
            cache = self._native.cache_type, pages, windows, length, real[row].data_ptr()
            self._library.qc_restore(*cache, None, 0, None, None)
            for place, state in zip(self._plan.states, states, strict=True):
                tensors = [x[row].float().contiguous() for x in state]
                if isinstance(place, Heads):
                    keys = tensors[0].shape[1], tensors[0].data_ptr(), tensors[-1].data_ptr()
                    self._library.qc_restore(*cache, ctypes.byref(place), *keys)
                else:
                    values = torch.cat([x.flatten() for x in tensors]).view(torch.uint8)
                    sequence.states.pools[-1][0].memory[place : place + len(values)] = values
            self._drop_unseen(sequence.states, length)
        return sequences
