"""A session over pages on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qcompile.codegen.triton.attention import PAGE, PagedSpec
from qcompile.ir.state import State
from qcompile.runtime.gpu.attention import as_pages
from qcompile.runtime.gpu.paged_step import Layer, PagedStep
from qcompile.runtime.gpu.pages import Tables, page_count
from qcompile.runtime.paged import Allocator, Page, PagedSession, Pages, Pool
from qcompile.runtime.session import CachedSequence, Run, Tokens, by_rectangles
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.step_graph import Step
from qcompile.runtime.transfer import upload


@dataclass(eq=False)
class _Cross:
    """An encoder's keys and values. Queries take the slots after those and count as padding, so each sees all."""

    pages: list[Page]
    real: np.ndarray
    tables: Tables | None = None


class GraphSession(PagedSession):
    """Runs a step on Triton kernels. A step is queued without waiting for the GPU.

    Sequences of any lengths that each get one token run under one CUDA graph. Raises `KernelBuildError` if it cannot
    serve `step`. A capture that fails is recorded in `slowed`.
    """

    page, piece, stores_padding = PAGE, 2048, False

    def __init__(self, step: Step, slowed: Slowdowns) -> None:
        self._step, self._slowed = step.derived(PagedStep), slowed
        for error in self._step.rowwise_errors:
            slowed.warn("a kernel for row-wise ops", f"{error}, so torch launches each of those ops")
        self._allocate = partial(torch.empty, dtype=torch.uint8, device=step.device)
        super().__init__(step.device, self._step.pools, self._allocate)

    def _run_paged(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        return by_rectangles(runs, tokens, self._run_rectangle, lambda x: self._step.reads_slots and x.length)

    @torch.no_grad()
    def _run_rectangle(self, sequences: list[CachedSequence], new: Tokens, keep: int) -> Tensor:
        count, start = new.ids.shape[1], sequences[0].length
        rows = np.array([self._rows(x, count) for x in sequences], np.int64).reshape(len(sequences), -1, 4)
        parts = rows.swapaxes(0, 1), new.mask.numpy(), new.positions.numpy(), np.arange(start, start + count)
        flat = upload(torch.from_numpy(np.concatenate(parts, None, dtype=np.int64)), self.device)
        ids = upload(new.ids, self.device)
        if count == 1 and ids.is_cuda:
            return self._step.replay(flat, ids, self._slowed)
        return self._step.run(flat, ids, keep).float()

    def _rows(self, sequence: CachedSequence, count: int) -> list[tuple[int, ...]]:
        """The sequence's row of `sequences` in each pool, for `count` new tokens."""
        pages, end = sequence.states, sequence.length + count
        if pages.tables is None or pages.tables.slots < end:
            real = np.ones(page_count(end + 1) * PAGE + PAGE, bool)
            real[list(pages.padding)] = False
            pages.tables = Tables(pages.addresses(), real, self.device)
        rows = [(*row, sequence.length) for row in pages.tables.rows]
        if cross := pages.cross:
            if cross.tables is None or cross.tables.slots < len(cross.real) + count:
                seen = np.append(cross.real, np.zeros(count, bool))
                cross.tables = Tables([[x.address for x in cross.pages]], seen, self.device)
            rows.append((*cross.tables.rows[0], len(cross.real)))
        return rows

    def attend_to(self, sequences: Sequence[CachedSequence], tensors: Sequence[State], padding: Tensor) -> None:
        allocator, real = Allocator(Pool(self._step.cross_bytes), self._allocate), (padding != 0).cpu()
        filled = self._filled(allocator, list(zip(self._step.crosses, tensors, strict=True)), real, [0] * len(real))
        for sequence, pages, own in zip(sequences, filled, real.numpy(), strict=True):
            self._pages_of(sequence).cross = _Cross(pages, own)

    def restore(self, states: Sequence[State], real: Tensor) -> list[CachedSequence]:
        sequences, length = [CachedSequence() for _ in real], real.shape[1]
        batch: list[Pages] = [self._record_padding(x, own) for x, own in zip(sequences, real, strict=True)]
        for number, (pool, allocator) in enumerate(zip(self._pools, self._allocators, strict=True)):
            layers = [pair for pair in zip(self._step.states, states, strict=True) if pair[0].pool == number]
            firsts = [self._first_seen(pool, pages, length) for pages in batch]
            for pages, first, filled in zip(batch, firsts, self._filled(allocator, layers, real, firsts), strict=True):
                pages.pools[number] = [*[None] * first, *filled]
        for sequence in sequences:
            sequence.length = length
        return sequences

    @torch.no_grad()
    def _filled(
        self, allocator: Allocator, layers: Sequence[tuple[Layer, State]], real: Tensor, firsts: Sequence[int]
    ) -> list[list[Page]]:
        """Each sequence's pages from number `firsts` on, with the states of `layers` for the slots that are `real`."""
        (batch, length), is_recurrent = real.shape, allocator.pool.is_recurrent
        counts = [1 if is_recurrent else page_count(int(x.sum())) - at for x, at in zip(real, firsts, strict=True)]
        width = max(1, *counts)
        rows = torch.tensor(firsts, device="cpu")[:, None] * PAGE + torch.arange(width * PAGE, device="cpu")
        slots = real.int().argsort(dim=1, descending=True, stable=True).gather(1, rows.clamp(max=length - 1))
        slab, slots = allocator.slab(batch * width), upload(slots, self.device)
        for (spec, _, offset), state in layers:
            if isinstance(spec, PagedSpec):  # a row that no query will see may hold any token
                places = (slots - (length - state[0].shape[2])).clamp(min=0)[:, None, :, None]
                data = as_pages(spec, *(x.take_along_dim(places, 2) for x in state)).flatten(0, 1)
            else:
                data = state[0].float().reshape(batch, -1).contiguous().view(torch.uint8)
            slab[:, offset : offset + data.shape[1]] = data
        return [[Page(allocator, slab, row * width + at) for at in range(count)] for row, count in enumerate(counts)]
