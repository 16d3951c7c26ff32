"""torch's OpenMP runtime, whose threads run both its own ops and the CPU kernels."""

import ctypes
import os

import torch

from qcompile.system.torch_private import EXTENSION_FILE

TORCH = ctypes.CDLL(EXTENSION_FILE)  # a search for a symbol also covers what this links to, such as OpenMP
_PAUSE_SOFT = 1  # omp_pause_soft in omp.h


def end_threads_before_forks() -> None:
    """Make forking safe: a child has none of its parent's threads, and would wait for them for ever."""
    if torch.backends.openmp.is_available() and hasattr(os, "fork"):
        os.register_at_fork(before=lambda: TORCH.omp_pause_resource_all(_PAUSE_SOFT))
