"""How much memory this process may still take, and giving back what it has freed."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from qcompile.errors import QCompileError

_CGROUP = Path("/sys/fs/cgroup")
_LARGEST_REUSED = 31 << 20


def free_memory(device: torch.device) -> int:
    """The bytes that are still available on `device`. For a CPU they include swap."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if given := os.environ.get("QCOMPILE_MEMORY"):
        try:
            return int(float(given) * 1e9)
        except (ValueError, OverflowError):
            raise QCompileError(f"QCOMPILE_MEMORY is {given!r}. Set it to a number of GB, or unset it.") from None
    return max(0, min([psutil.virtual_memory().available + _free_swap(), *_limits()]))


def _free_swap() -> int:
    try:
        return psutil.swap_memory().free
    except RuntimeError:  # on Windows, where performance counters are turned off
        return 0


def _limits() -> Iterator[int]:
    """The bytes left under each limit on this process: a container's, and `ulimit -v`."""
    used = psutil.Process().memory_info()
    for path in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            yield int(limit) - used.rss
    if hasattr(psutil, "RLIMIT_AS") and (space := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield space - used.vms


def reuse_heap() -> None:
    """Have glibc keep freed tensors' pages for the next ones, which halves the time of a wide model's short run.

    It keeps up to twice the largest block that was freed, up to a limit. This block is never touched.
    """
    torch.empty(_LARGEST_REUSED, dtype=torch.uint8, device="cpu")


def trim_heap() -> None:
    """Return freed memory to the system. Weights get pages of their own, so nothing would reuse what glibc keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
