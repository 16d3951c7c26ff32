"""Progress bars on stderr. They show on a terminal, and stay out of logs and pipes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

T = TypeVar("T")


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a bar while the block runs, and give the function that advances it. With no total, the bar pulses."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda: bar.advance(task)


def note(message: str) -> None:
    """Print a remark on stderr. Unlike a bar, it shows in logs too."""
    print(message, file=sys.stderr, flush=True)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate over `items` while showing a bar."""
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance()
