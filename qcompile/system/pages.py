"""Fresh memory from the system, on huge pages where it grants them. This needs no torch."""

import contextlib
import ctypes
import mmap
import os

ALIGNMENT = 64  # of the tensors that share a mapping
_HUGE_PAGE = 2 << 20
# A forked child must get a copy. Windows has no forks, and would set aside room for the pages twice.
_PRIVATE = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE


def new_pages(size: int, *, huge: bool) -> memoryview:
    """Map `size` zero bytes. They take no memory until they are touched, and are unmapped with their last user."""
    pages = mmap.mmap(-1, size + _HUGE_PAGE, access=_PRIVATE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _HUGE_PAGE
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel that was built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(pages)[start : start + max(size, 1)]
