"""The states of a session on a GPU: pages that are taken as the text grows, and the tables by which kernels find them.

A *slot* is a place in a padded row of the batch. The pages hold only real tokens, so sequences differ in length, and
attention does no work for padding. Everything is reached by address, so a CUDA graph is tied to no one cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.codegen.triton.attention import PAGE
from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.runtime.target import KernelBuildError


class Pool(NamedTuple):
    """A kind of page. Layers that keep equally many tokens share one, and each has a part of every page."""

    page_bytes: int
    ring: int = 0  # unless 0, a sequence has at most this many pages, and its table names them again and again

    def pages(self, slots: int) -> int:
        """Count the pages that a sequence of `slots` slots has."""
        return min(page_count(slots), self.ring or slots)


class PagedCache:
    """The pages of a batch of sequences, each of up to `capacity` slots. No method waits for the device.

    A kernel is given only its pool's part of `sequences [pools, B, 4]`, with a row of int64 for each sequence:

    - the address of its page table, which has the int64 address of each page;
    - the address of its int32 counts of the real tokens before each slot, which say where in the pages a token lies;
    - the address of the int32 slot of each real token;
    - its slots in use.
    """

    def __init__(self, batch: int, capacity: int, pools: Sequence[Pool], device: torch.device) -> None:
        self._pools = pools
        self.pages: list[list[Tensor]] = [[] for _ in pools]  # each is [B, pages, page_bytes]
        self._reserved = 0  # the slots that have pages
        self._tables = torch.empty(len(pools), batch, page_count(capacity), dtype=torch.int64, device=device)
        unpadded = torch.arange(capacity + 1, dtype=torch.int32, device=device)
        self._counts, self._places = unpadded.repeat(2, batch, 1)
        self.sequences = self._tables.new_zeros(len(pools), batch, 4)
        for rows, tables in zip(self.sequences, self._tables, strict=True):
            rows[:, :3] = torch.stack([_row_addresses(x) for x in (tables, self._counts, self._places)], 1)

    def reserve(self, slots: int) -> None:
        """Take the pages that `slots` slots need if none is padding, which only the device knows."""
        for pool, tables, held in zip(self._pools, self._tables, self.pages, strict=True):
            if (needed := pool.pages(slots)) > (taken := pool.pages(self._reserved)):
                shape = len(tables), needed - taken
                held.append(pages := tables.new_empty(*shape, pool.page_bytes, dtype=torch.uint8))
                tables[:, taken:needed] = _row_addresses(pages.flatten(0, 1)).view(shape)
                if needed == pool.ring:
                    tables.copy_(tables[:, :needed].repeat(1, -(-tables.shape[1] // needed))[:, : tables.shape[1]])
        self._reserved = max(self._reserved, slots)

    def set_padding(self, mask: Tensor) -> None:
        """Take the slots where `mask [B, capacity]` is 0 for padding. It must not change for slots in use."""
        is_real = (mask != 0).int()
        self._counts[:, 1:] = is_real.cumsum(1)
        self._places[:, :-1] = is_real.argsort(dim=1, descending=True, stable=True)

    def start_at(self, slot: int) -> None:
        """Make the kernels take their tokens for those from `slot` on."""
        self.sequences[..., 3].fill_(slot)

    def held_slots(self, pool: Pool, slots: int) -> Tensor:
        """Give the slot whose token each row of the pages holds after `slots`, `[B, rows]`. An idle row gets any."""
        rows = torch.arange(size := pool.pages(slots) * PAGE, device=self._counts.device)
        latest = rows + (self._counts[:, slots, None] - 1 - rows) // size * size
        return self._places.gather(1, latest.clamp(min=0)).long()


def page_count(slots: int) -> int:
    return -(-slots // PAGE)


def require_addresses(platform: Platform, device: torch.device) -> None:
    """Raise `KernelBuildError` where kernels cannot reach pages."""
    if platform == INTERPRETER and device.type != "cpu":
        raise KernelBuildError("Triton's interpreter cannot follow the addresses of pages on a GPU")


def _row_addresses(x: Tensor) -> Tensor:
    """The address of each row of a contiguous matrix. The device computes them, so nothing is copied to it."""
    return torch.arange(x.data_ptr(), x.data_ptr() + x.nbytes, x[0].nbytes, device=x.device)
