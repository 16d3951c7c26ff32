"""The tables by which a GPU's kernels find a sequence's pages.

A *slot* is a place in a padded row of the batch. The pages hold only real tokens, so attention does no work for
padding. Everything is reached by address, so a CUDA graph is tied to no one cache. A kernel is given
`sequences [B, 4]`, with a row of int64 for each sequence:

- the address of its page table, which has the int64 address of each page;
- the address of its int32 counts of the real tokens before each slot, which say where in the pages a token lies;
- the address of the int32 slot of each real token;
- its slots in use.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qcompile.codegen.triton.attention import PAGE
from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.errors import KernelBuildError
from qcompile.runtime.transfer import upload


class Tables:
    """One sequence's tables on the device, for its pages' `addresses` in each pool, and its `real` slots."""

    def __init__(self, addresses: Sequence[Sequence[int]], real: np.ndarray, device: torch.device) -> None:
        counts, places = np.append(0, real.cumsum()), np.append(np.argsort(~real, kind="stable"), 0)
        parts = [np.array([*pages, 0], np.int64) for pages in addresses]
        parts.append(np.array([counts, places], np.int32).ravel().view(np.int64))
        self._memory = upload(torch.from_numpy(np.concatenate(parts)), device)
        *tables, first = (self._memory.data_ptr() + np.cumsum([0, *(x.nbytes for x in parts[:-1])])).tolist()
        self.rows = [(table, first, first + 4 * len(counts)) for table in tables]  # each pool's, without the length
        self.slots = len(real)


class PagedCache:
    """Pages for a batch of up to `capacity` slots, as a forward call needs them. No method waits for the device.

    With `is_recurrent`, each sequence has one page.
    """

    def __init__(
        self, batch: int, capacity: int, page_bytes: int, device: torch.device, *, is_recurrent: bool = False
    ) -> None:
        shape = batch, 1 if is_recurrent else page_count(capacity)
        self.pages = torch.empty(*shape, page_bytes, dtype=torch.uint8, device=device)
        self._tables = _row_addresses(self.pages.flatten(0, 1)).view(shape)
        self._counts, self._places = torch.arange(capacity + 1, dtype=torch.int32, device=device).repeat(2, batch, 1)
        self.sequences = self._tables.new_zeros(batch, 4)
        self.sequences[:, :3] = torch.stack([_row_addresses(x) for x in (self._tables, self._counts, self._places)], 1)

    def set_padding(self, mask: Tensor) -> None:
        """Take the slots where `mask [B, capacity]` is 0 for padding. It must not change for slots in use."""
        is_real = (mask != 0).int()
        self._counts[:, 1:] = is_real.cumsum(1)
        self._places[:, :-1] = is_real.argsort(dim=1, descending=True, stable=True)

    def start_at(self, slot: int) -> None:
        """Make the kernels take their tokens for those from `slot` on."""
        self.sequences[:, 3].fill_(slot)


def page_count(slots: int) -> int:
    return -(-slots // PAGE)


def require_addresses(platform: Platform, device: torch.device) -> None:
    """Raise `KernelBuildError` where kernels cannot reach pages."""
    if platform == INTERPRETER and device.type != "cpu":
        raise KernelBuildError("Triton's interpreter cannot follow the addresses of pages on a GPU")


def _row_addresses(x: Tensor) -> Tensor:
    """The address of each row of a contiguous matrix. The device computes them, so nothing is copied to it."""
    return torch.arange(x.data_ptr(), x.data_ptr() + x.nbytes, x[0].nbytes, device=x.device)
