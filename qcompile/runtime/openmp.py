"""torch's OpenMP runtime, whose threads run both its own ops and the CPU kernels."""

import ctypes
import os
from typing import Any

import torch

_PAUSE_SOFT = 1  # omp_pause_soft in omp.h


def function(name: str) -> Any:
    """Raises `AttributeError` if torch was built without OpenMP."""
    return ctypes.CDLL(torch._C.__file__)[name]  # the loader also searches what this extension links to


def end_threads_before_forks() -> None:
    """A fork copies no threads, and a child would wait for ever for its parent's. Each process starts new ones."""
    if torch.backends.openmp.is_available() and hasattr(os, "fork"):
        os.register_at_fork(before=lambda: function("omp_pause_resource_all")(_PAUSE_SOFT))
