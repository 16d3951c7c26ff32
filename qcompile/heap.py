"""The C library's heap."""

import ctypes
import platform


def trim_heap() -> None:
    """Return freed memory to the system. Weights get pages of their own, so nothing would reuse what glibc keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
