"""Memory for weights and caches, on huge pages where the system grants them: streaming is then faster."""

import contextlib
import mmap
import os
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 128 << 20
# A forked child must get a copy. Windows has no forks, and would set aside room for the pages twice.
_PRIVATE = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE


def zeroed_pages(size: int, *, huge: bool) -> Tensor:
    """Map `size` zero bytes. They take no memory until they are touched, and are unmapped with their last user."""
    return torch.frombuffer(_mapping(size, huge), dtype=torch.uint8)


def _mapping(size: int, huge: bool) -> memoryview:
    pages = mmap.mmap(-1, size + _HUGE_PAGE, access=_PRIVATE)
    start = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel that was built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(pages)[start : start + max(size, 1)]


class Arena:
    """Allocates weights end to end in large mappings, since most are smaller than a huge page."""

    def __init__(self, slab: int = _SLAB) -> None:
        self._free, self._slab = memoryview(b""), slab
        self._lock = threading.Lock()

    def take(self, size: int) -> Tensor:
        """Allocate `size` zero bytes, as a tensor with a storage of its own."""
        with self._lock:
            if len(self._free) < size:
                self._free = _mapping(size + self._slab, huge=True)
            taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return torch.frombuffer(taken, dtype=torch.uint8)


def on_huge_pages(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors end to end into one mapping."""
    arena = Arena(sum(x.nbytes + 64 for x in tensors))
    return [arena.take(x.nbytes).view(x.dtype).view(x.shape).copy_(x) for x in tensors]
