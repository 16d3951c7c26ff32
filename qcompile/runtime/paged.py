"""States in pages, as both the CPU and the GPU keep them.

Nothing writes to a full page, so forks share those, and copy only the page that is being filled. A window's pages are
dropped once no query can see them. So a saved copy of a window costs no copying: it only keeps those pages alive.
"""

import bisect
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcompile.runtime.session import LONGEST_DRAFT, CachedSequence, Run, Session, Tokens

_SLAB_PAGES, _SLAB_BYTES = 16, 64 << 20  # the most that is allocated at a time, unless one page is larger
_SPARE_SLOTS = LONGEST_DRAFT  # that a window keeps beyond its reach, so that a short step back needs no saved copy


class Pool(NamedTuple):
    """A kind of page. Layers that keep equally many tokens share one, and each has a part of every page."""

    page_bytes: int
    reach: int = 0  # unless 0, the most slots that a query sees
    is_recurrent: bool = False  # a sequence has one page, which each token overwrites


class Page:
    """A row of a slab. Its last reference gives it back to its allocator, and a slab is freed with its last page."""

    __slots__ = ("_allocator", "_place", "_slab", "address")

    def __init__(self, allocator: "Allocator", slab: Tensor, row: int) -> None:
        self._allocator, self._slab, self._place = allocator, slab, (weakref.ref(slab), row)
        self.address = slab.data_ptr() + row * slab.shape[1]
        allocator.taken.add(id(self))

    @property
    def memory(self) -> Tensor:
        return self._slab[self._place[1]]

    def __del__(self) -> None:
        self._allocator.taken.discard(id(self))
        self._allocator.free.append(self._place)


class Allocator:
    """Hands out the pages of one pool. `allocate` gives so many bytes on the device."""

    def __init__(self, pool: Pool, allocate: Callable[[int], Tensor]) -> None:
        self.pool, self._allocate = pool, allocate
        self.taken: set[int] = set()
        self.free: list[tuple[weakref.ref[Tensor], int]] = []

    def take(self) -> Page:
        while self.free:
            reference, row = self.free.pop()
            if (slab := reference()) is not None:
                return Page(self, slab, row)
        slab = self.slab(max(1, min(_SLAB_PAGES, _SLAB_BYTES // self.pool.page_bytes)))
        self.free += [(weakref.ref(slab), row) for row in range(len(slab) - 1, 0, -1)]
        return Page(self, slab, 0)

    @torch.inference_mode(False)  # it is written to in whichever mode a later call has
    def slab(self, pages: int) -> Tensor:
        return self._allocate(pages * self.pool.page_bytes).view(pages, self.pool.page_bytes)


@dataclass(slots=True)
class Pages:
    """One sequence's states."""

    pools: list[list[Page | None]]  # `None` where a window has moved on
    padding: tuple[int, ...] = ()  # the slots that have no row in the pages, in order
    cross: Any = None  # an encoder's keys and values
    tables: Any = None  # the addresses as kernels take them, or `None` after a change

    def rows(self, slots: int) -> int:
        """Count the rows that the first `slots` slots take."""
        return max(0, slots - bisect.bisect_left(self.padding, slots))

    def addresses(self) -> list[list[int]]:
        return [[page.address if page else 0 for page in pages] for pages in self.pools]


class PagedSession(Session):
    """Takes, shares and drops the pages. A subclass runs tokens on sequences that have pages for them."""

    page: int  # the rows of a page
    piece: int  # the most tokens that a sequence with a window takes at a time, which bounds its pages
    stores_padding: bool

    def __init__(self, device: torch.device, pools: Sequence[Pool], allocate: Callable[[int], Tensor]) -> None:
        super().__init__(device, forgets=any(pool.reach or pool.is_recurrent for pool in pools))
        self._pools, self._allocators = pools, [Allocator(pool, allocate) for pool in pools]
        self._has_windows = any(pool.reach for pool in pools)
        self.overwrites = any(pool.is_recurrent for pool in pools)

    @abstractmethod
    def _run_paged(self, runs: Sequence[Run], tokens: Tokens) -> Tensor: ...

    def _run(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        if not self._has_windows or all(run.count <= self.piece for run in runs):
            return self._run_piece(runs, tokens)
        results, start, tokens = [], 0, tokens.flat()
        for run in runs:
            for done in range(0, run.count, self.piece):
                count = min(self.piece, run.count - done)
                piece = Run(run.sequence, count, max(0, min(count, done + count + run.keep - run.count)))
                results.append(self._run_piece([piece], tokens.cut(start, start := start + count)))
                run.sequence.length += count
        return torch.cat(results)

    def _run_piece(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        start = 0
        for sequence, count, _, _ in runs:
            real = None if tokens.real is None else tokens.real.view(-1)[start : (start := start + count)]
            if not (self.stores_padding and 0 < sequence.length % self.page <= self.page - count):  # or it has the page
                self._reserve(sequence, sequence.length + count, real)
        logits = self._run_paged(runs, tokens)
        for run in runs if self._has_windows else ():
            self._drop_unseen(run.sequence.states, run.sequence.length + run.count)
        return logits

    def _pages_of(self, sequence: CachedSequence) -> Pages:
        sequence.states = sequence.states or Pages([[] for _ in self._pools])
        return sequence.states

    def _record_padding(self, sequence: CachedSequence, real: Tensor | None) -> Pages:
        """Note which slots after the sequence's length have no row. A call that failed may have left some there."""
        pages, start = self._pages_of(sequence), sequence.length
        if not self.stores_padding and (real is not None or pages.padding[-1:] >= (start,)):
            new = [] if real is None else (start + (~real).nonzero()[:, 0]).tolist()
            pages.padding, pages.tables = (*pages.padding[: start - pages.rows(start)], *new), None
        return pages

    def _reserve(self, sequence: CachedSequence, end: int, real: Tensor | None) -> None:
        pages = self._record_padding(sequence, real)
        count = -(-pages.rows(end) // self.page)
        for pool, allocator, held in zip(self._pools, self._allocators, pages.pools, strict=True):
            while len(held) < (1 if pool.is_recurrent else count):
                pages.tables, page = None, allocator.take()
                if pool.is_recurrent:
                    page.memory.zero_()
                held.append(page)

    def _first_seen(self, pool: Pool, pages: Pages, length: int) -> int:
        """The first page that a query after `length` slots may see."""
        return pages.rows(length + 1 - pool.reach) // self.page if pool.reach else 0

    def _drop_unseen(self, pages: Pages, length: int) -> None:
        for pool, held in zip(self._pools, pages.pools, strict=True):
            end = self._first_seen(pool, pages, length - _SPARE_SLOTS)
            if end and held[end - 1]:
                held[:end] = [None] * end

    def _reaches(self, sequence: CachedSequence, length: int) -> bool:
        pages, count = sequence.states, -(-sequence.states.rows(length) // self.page)
        return not any(
            pool.is_recurrent or not all(held[self._first_seen(pool, pages, length) : count][:1])
            for pool, held in zip(self._pools, pages.pools, strict=True)
        )

    def _forked(self, sequence: CachedSequence, length: int) -> Pages:
        pages, pools = sequence.states, []
        full, rest = divmod(rows := pages.rows(length), self.page)
        for pool, allocator, held in zip(self._pools, self._allocators, pages.pools, strict=True):
            pools.append([] if pool.is_recurrent else held[:full])
            if pool.is_recurrent or rest:
                pools[-1].append(page := allocator.take())
                page.memory.copy_(held[0 if pool.is_recurrent else full].memory)
        return replace(pages, pools=pools, padding=pages.padding[: length - rows], tables=None)

    def checkpoint(self, sequence: CachedSequence) -> CachedSequence | None:
        """Only the recurrent states are copied. Keys and values are taken back by lowering the length."""
        if not self.overwrites:
            return None
        copies = {}
        for number, (pool, allocator) in enumerate(zip(self._pools, self._allocators, strict=True)):
            if pool.is_recurrent:
                copies[number] = page = allocator.take()
                page.memory.copy_(sequence.states.pools[number][0].memory)
        return CachedSequence(sequence.length, copies)

    def rewind(self, sequence: CachedSequence, length: int, checkpoint: CachedSequence | None) -> None:
        if length >= sequence.length:
            return
        pages, sequence.length = sequence.states, checkpoint.length if checkpoint else length
        count = -(-pages.rows(sequence.length) // self.page)
        for number, held in enumerate(pages.pools):
            if checkpoint and number in checkpoint.states:
                held[0], pages.tables = checkpoint.states[number], None
            elif len(held) > count:
                held[count:], pages.tables = [], None

    def bytes_for(self, length: int) -> int:
        def count(pool: Pool) -> int:
            kept = min(length, pool.reach + _SPARE_SLOTS + self.page) if pool.reach else length
            return min(length, 1) if pool.is_recurrent else -(-kept // self.page)

        return sum(count(pool) * pool.page_bytes for pool in self._pools)

    def bytes_held(self, sequences: Iterable[CachedSequence]) -> int:
        return sum(len(x.taken) * x.pool.page_bytes for x in self._allocators)
