"""Keep Python's garbage collector from scanning objects that all survive, as those of an import do."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused(*, freeze: bool = False) -> Iterator[None]:
    """Pause garbage collection. A command may also `freeze` all that exists by then, so that it is never scanned."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
            atexit.register(_unfreeze_for_triton)
        if was_enabled:
            gc.enable()


def _unfreeze_for_triton() -> None:
    if sys.modules.get("triton"):  # whose bindings would report what was frozen as leaked
        gc.unfreeze()
