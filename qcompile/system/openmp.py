"""torch's OpenMP runtime, whose threads run both its own ops and the CPU kernels."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from qcompile.system.torch_private import EXTENSION_FILE

_PAUSE_SOFT = 1  # omp_pause_soft in omp.h
_POOLS = ctypes.c_void_p()  # the list of native/pool.h


def _candidates() -> Iterator[ctypes.CDLL]:
    """The loaded libraries in which torch may have found OpenMP, in the order in which it looked."""
    if sys.platform == "win32":  # a search for a symbol covers one library, and not those that it links to
        loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        loaded.restype = ctypes.c_void_p
        if handle := loaded(name := "libiomp5md.dll"):
            yield ctypes.CDLL(name, handle=handle)
    else:
        if sys.platform != "darwin":
            yield ctypes.CDLL(None)  # which has a runtime that was given in LD_PRELOAD
        yield ctypes.CDLL(EXTENSION_FILE)


RUNTIME = next((x for x in _candidates() if torch.backends.openmp.is_available() and hasattr(x, "omp_get_level")), None)
_SET_MKL_THREADS = getattr(ctypes.CDLL(EXTENSION_FILE), "MKL_Set_Num_Threads_Local", None)  # gives the count it had


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run this thread's ops on so many threads. `torch.set_num_threads` would also set that of each new thread."""
    with ExitStack() as stack:
        if RUNTIME:
            stack.callback(RUNTIME.omp_set_num_threads, torch.get_num_threads())
            RUNTIME.omp_set_num_threads(count)
        if _SET_MKL_THREADS:
            stack.callback(_SET_MKL_THREADS, _SET_MKL_THREADS(count))
        yield


def give_threads(library: ctypes.CDLL) -> None:
    """Make a library that includes native/openmp.h run on torch's threads, or with no `RUNTIME` on a shared pool."""
    library.qc_share_pools(ctypes.byref(_POOLS))
    library.qc_use_openmp(ctypes.c_void_p(RUNTIME._handle if RUNTIME else None))


def end_threads_before_forks() -> None:
    """Make forking safe: a child has none of its parent's threads, and would wait for them for ever."""
    if RUNTIME and hasattr(os, "fork"):
        os.register_at_fork(before=lambda: RUNTIME.omp_pause_resource_all(_PAUSE_SOFT))
