"""The state that Dynamo and `torch.export` keep for the whole process, and that other threads therefore see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo.convert_frame

COMPILE_LOCK = torch._dynamo.convert_frame.compile_lock
"""Held while Dynamo traces. Export must not run meanwhile, so the backend holds it while it makes a program."""


@contextmanager
def exporting() -> Iterator[None]:
    """Export runs FX's tracer, during which a compiled function in any thread raises, unless this flag is set."""
    old, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = old


def lift_recompile_limit() -> None:
    """After 8 graphs for a function, Dynamo runs it as written, which here means in float.

    Threads that bring one new shape together each add a graph. Only the default changes, so a user's limit holds.
    """
    entries: Any = torch._dynamo.config._config  # type: ignore[attr-defined]
    entries["recompile_limit"].default = entries["accumulated_recompile_limit"].default
