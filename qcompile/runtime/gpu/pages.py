"""The GPU's KV cache: pages that are taken as the text grows, and the tables by which the kernels find them.

A *slot* is a place in a padded row of the batch. The pages hold only real tokens, so sequences differ in length, and
attention does no work for padding. Everything is reached by address, so a CUDA graph is tied to no one cache.
"""

import torch
from torch import Tensor

from qcompile.codegen.triton.attention import PAGE


class PagedCache:
    """The keys and values of a batch of sequences, each of up to `capacity` slots. No method waits for the device.

    `sequences` is all that a kernel is given. It has a row of three int64 for each sequence:

    - the address of its page table, which has the int64 address of each page;
    - the address of its int32 counts of the real tokens before each slot, which say where in the pages a token lies;
    - its slots in use.
    """

    def __init__(self, batch: int, capacity: int, page_bytes: int, device: torch.device) -> None:
        self._page_bytes = page_bytes
        self._pages: list[Tensor] = []  # each is [B, pages, page_bytes]
        self._reserved = 0  # the pages that each sequence has
        self._tables = torch.empty(batch, page_count(capacity), dtype=torch.int64, device=device)
        self._counts = torch.arange(capacity + 1, dtype=torch.int32, device=device).repeat(batch, 1)
        tables, counts = _row_addresses(self._tables), _row_addresses(self._counts)
        self.sequences = torch.stack([tables, counts, torch.zeros_like(tables)], 1)

    def reserve(self, slots: int) -> None:
        """Take the pages that `slots` slots need if none is padding, which only the device knows."""
        if (needed := page_count(slots)) > self._reserved:
            shape = len(self._tables), needed - self._reserved
            self._pages.append(pages := self._tables.new_empty(*shape, self._page_bytes, dtype=torch.uint8))
            self._tables[:, self._reserved : needed] = _row_addresses(pages.flatten(0, 1)).view(shape)
            self._reserved = needed

    def set_padding(self, mask: Tensor) -> None:
        """Take the slots where `mask [B, capacity]` is 0 for padding. It must not change for slots in use."""
        self._counts[:, 1:] = (mask != 0).cumsum(1)

    def advance(self, slots: int) -> None:
        """Count `slots` more as in use, once every layer has appended them."""
        self.sequences[:, 2].add_(slots)


def page_count(slots: int) -> int:
    return -(-slots // PAGE)


def _row_addresses(x: Tensor) -> Tensor:
    """The address of each row of a contiguous matrix. The device computes them, so nothing is copied to it."""
    return torch.arange(x.data_ptr(), x.data_ptr() + x.nbytes, x[0].nbytes, device=x.device)
