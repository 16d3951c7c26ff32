"""Progress bars on stderr. They show on a terminal, and stay out of logs and pipes."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a bar while the block runs, and give the function that advances it. With no total, the bar pulses."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda: bar.advance(task)


@contextmanager
def progress_if_slow(description: str) -> Iterator[None]:
    """Show a pulsing bar once the block has run for a second. Until then, rich is not even imported."""

    def show() -> None:
        if not is_done.wait(1) and sys.stderr.isatty():
            with progress(description):
                is_done.wait()

    is_done = threading.Event()
    (thread := threading.Thread(target=show)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def note(message: str) -> None:
    """Print a remark on stderr. Unlike a bar, it shows in logs too."""
    print(message, file=sys.stderr, flush=True)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate over `items` while showing a bar."""
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance()
