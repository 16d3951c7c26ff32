"""Memory for weights and caches, on huge pages where the system grants them: streaming is then faster."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.system.pages import ALIGNMENT, new_pages

_SLAB = 128 << 20


def zeroed_pages(size: int, *, huge: bool) -> Tensor:
    """`new_pages`, as a tensor."""
    return torch.frombuffer(new_pages(size, huge=huge), dtype=torch.uint8)


class Arena:
    """Allocates weights end to end in large mappings, since most are smaller than a huge page."""

    def __init__(self, slab: int = _SLAB) -> None:
        self._free, self._slab = memoryview(b""), slab
        self._lock = threading.Lock()

    def take(self, size: int) -> Tensor:
        """Allocate `size` zero bytes, as a tensor with a storage of its own."""
        with self._lock:
            if len(self._free) < size:
                self._free = new_pages(size + self._slab, huge=True)
            taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return torch.frombuffer(taken, dtype=torch.uint8)


def on_huge_pages(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors end to end into one mapping."""
    arena = Arena(sum(x.nbytes + ALIGNMENT for x in tensors))
    return [arena.take(x.nbytes).view(x.dtype).view(x.shape).copy_(x) for x in tensors]
