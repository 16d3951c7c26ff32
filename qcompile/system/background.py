"""Work that is started early on spare cores, such as while torch is imported, and picked up by whoever needs it.

A task should make few and long calls that release the GIL, since it waits for the GIL after each.
"""

import os
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

CHUNK = 16 << 20  # bytes to read or hash in one call

_started: dict[Hashable, tuple[Future[Any], Callable[[], Any]]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)  # a child has none of the threads


def start(tasks: Mapping[Hashable, Callable[[], object]]) -> None:
    """Run tasks in order, and leave one core to the caller. A key must determine its task's result."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(max(1, cores - 1))
    _started.update({key: (pool.submit(task), task) for key, task in tasks.items()})
    pool.shutdown(wait=False)


def take(key: Hashable, task: Callable[[], T]) -> T:
    """The result of the task that was started under `key`, or else of `task`. One that has not begun runs here."""
    future, task = _started.pop(key, (None, task))
    return task() if future is None or future.cancel() else future.result()


def forget() -> None:
    """Drop the tasks that nobody has taken, and the memory of their results."""
    for key in list(_started):
        if started := _started.pop(key, None):
            started[0].cancel()
