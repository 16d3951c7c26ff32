"""Run a model's own code over all batches at once, pausing wherever the caller wants to look.

This is `calibration.walk` for code with no graph. Each batch has a thread, and only one of them runs at a time. So
memory holds just the values that are live at the pause, and each layer runs once.
"""

import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from qcompile.system.torch_private import HIGHER_ORDER_PACKAGE


class _Stopped(BaseException):
    """Unwinds a run that is no longer needed. The model's own `except Exception` does not catch it."""


class _Run(threading.Thread):
    def __init__(self, body: Callable[[], object], turn: threading.Semaphore) -> None:
        super().__init__(daemon=True)
        self.body, self.turn, self.resumed = body, turn, threading.Semaphore(0)
        self.waiting: tuple[Hashable, Any] | None = None
        self.error: BaseException | None = None
        self.is_stopped = False

    def run(self) -> None:
        try:
            with torch.no_grad():
                self.body()
        except _Stopped:
            pass
        except BaseException as error:  # noqa: BLE001  (it is raised again in the caller's thread)
            self.error = error
        finally:
            self.turn.release()


def can_pause() -> bool:
    """Whether this thread is outside `torch.cond` and its like, whose global settings must be undone in order."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return not any(name.startswith(HIGHER_ORDER_PACKAGE) for name in modules)


def pause(place: Hashable, value: object) -> None:
    """Wait at `place` until `in_lockstep` has yielded `value`. This is called from within the model's code."""
    if isinstance(run := threading.current_thread(), _Run):
        if not run.is_stopped:
            run.waiting = place, value
            run.turn.release()
            run.resumed.acquire()
        if run.is_stopped:
            raise _Stopped


def in_lockstep(
    bodies: Sequence[Callable[[], object]], order: Callable[[Any], int]
) -> Iterator[tuple[Any, dict[int, Any]]]:
    """Run `bodies`, and yield each place where some pause, with their values. The least place in `order` goes first."""
    turn = threading.Semaphore(0)
    runs = [_Run(body, turn) for body in bodies]

    def advance(run: _Run) -> None:
        run.waiting = None
        run.resumed.release() if run.ident else run.start()
        turn.acquire()
        if run.error:
            raise run.error

    try:
        for run in runs:
            advance(run)
        while waiting := {index: run.waiting for index, run in enumerate(runs) if run.waiting}:
            place = min((place for place, _ in waiting.values()), key=order)
            here = [index for index, (at, _) in waiting.items() if at is place]
            values = {index: waiting[index][1] for index in here}
            del waiting
            yield place, values
            values.clear()
            for index in here:
                advance(runs[index])
    finally:
        for run in runs:
            run.is_stopped = True
            run.resumed.release()
        for run in runs:
            if run.ident:
                run.join()
