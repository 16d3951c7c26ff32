"""How many threads to run: torch's count, but no more than the process has cores for.

Threads beyond a CPU quota or an affinity mask do no more work, and those that wait for them spend the quota spinning.
"""

import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import torch

from qcompile.errors import QCompileError
from qcompile.system import openmp
from qcompile.system.cgroups import cpu_quota

P = ParamSpec("P")
T = TypeVar("T")

_LIFETIME = 0.5  # seconds after which the limits are read again
_LEAST_FRACTION = 0.25  # of a core, that is worth one more thread
_PROCESSOR_GROUP = 64  # the most cores that an affinity mask of Windows describes


class Limit(NamedTuple):
    threads: float
    why: str


class _Latest(threading.local):  # each thread has an affinity mask of its own
    limit, expires = Limit(math.inf, ""), -math.inf


_latest = _Latest()


def thread_count() -> int:
    """The threads that a kernel runs on."""
    asked = torch.get_num_threads()
    return asked if asked == 1 or asked <= (most := _limit().threads) else int(most)


def core_count() -> int:
    """How many other jobs, such as compilers, may run side by side. torch's count does not bound it."""
    return int(min(os.cpu_count() or 1, _limit().threads))


def threads_left_out() -> tuple[str, str] | None:
    """How many of torch's threads are not used, and why, if there are any."""
    asked, used = torch.get_num_threads(), thread_count()
    return (f"{asked - used} of {asked} threads", _limit().why) if used < asked else None


def within_cpu_limits(function: Callable[P, T]) -> Callable[P, T]:
    """Hold torch's own ops to `thread_count` while a function runs."""

    @functools.wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or (used := thread_count()) == torch.get_num_threads():
            return function(*args, **kwargs)
        with openmp.torch_threads(used):
            return function(*args, **kwargs)

    return limited


def _limit() -> Limit:
    if (now := time.monotonic()) >= _latest.expires:
        _latest.limit, _latest.expires = _read_limit(), now + _LIFETIME
    return _latest.limit


def _read_limit() -> Limit:
    if given := os.environ.get("QCOMPILE_CORES"):
        if not (given.isdecimal() and len(given) < 10 and int(given)):
            raise QCompileError(f"QCOMPILE_CORES is {given!r:.40}. Set it to a whole number from 1 up, or unset it.")
        return Limit(int(given), f"QCOMPILE_CORES is {given}")
    cores, quota = _allowed_cores(), cpu_quota()
    if quota < cores:
        return Limit(max(1, math.floor(quota + 1 - _LEAST_FRACTION)), f"the CPU quota is {_cores(quota)}")
    return Limit(cores, f"the process may run on {_cores(cores)}")


def _allowed_cores() -> float:
    if (runtime := openmp.RUNTIME) and runtime.omp_get_proc_bind():
        return runtime.omp_get_num_procs()  # OpenMP has tied this thread to one of them
    if sys.platform == "win32":
        import psutil

        return math.inf if (cores := len(psutil.Process().cpu_affinity())) >= _PROCESSOR_GROUP else cores
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or math.inf


def _cores(count: float) -> str:
    return f"{count:.3g} core{'s' * (count != 1)}"
