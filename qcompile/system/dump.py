"""`QCOMPILE_DUMP=dir` writes the graph after each pass, and every generated kernel."""

import os
from collections.abc import Callable
from pathlib import Path

from qcompile.errors import QCompileError


def dump(filename: str, text: Callable[[], str]) -> None:
    """Write `text()` into the dump folder, if one is set."""
    if folder := os.environ.get("QCOMPILE_DUMP"):
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, filename).write_text(text(), encoding="utf-8")
        except OSError as error:
            raise QCompileError(f"QCOMPILE_DUMP={folder} cannot be written ({error}). Pick another folder.") from error
