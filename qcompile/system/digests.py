"""The SHA-256 of a file, which may be computed ahead of time."""

import hashlib
import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path

from qcompile.system import background
from qcompile.system.code_cache import cache_folder


def digest_task(path: Path) -> tuple[Hashable, Callable[[], str]]:
    """The key and the task for `background`. The key changes if the file is written to or replaced."""
    status = path.stat()
    key = path.absolute(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return key, partial(_digest, path, status.st_size)


def remembering_task(path: Path, expected: str, *, may_skip: bool) -> tuple[Hashable, Callable[[], str]]:
    """A `digest_task` that notes a match with `expected`. It `may_skip` a file that has not changed since one.

    Only the system sets a file's ctime, at each change. Windows has none, and there every file is read.
    """
    (key, task), changed = digest_task(path), path.stat().st_ctime_ns
    note = cache_folder() / "weights" / f"{hashlib.sha256(ascii((key, expected)).encode()).hexdigest()[:32]}.checked"
    tick = 0.05 if changed % 10**9 else 2  # seconds, within which a later change might get the same ctime
    if os.name != "posix" or time.time() < changed / 1e9 + tick:
        return key, task

    def remembering() -> str:
        if may_skip and os.path.exists(note):
            return expected
        if (digest := task()) == expected:
            with suppress(OSError):
                note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                note.touch()
        return digest

    return key, remembering


def file_digest(path: Path) -> str:
    return background.take(*digest_task(path))


def _digest(path: Path, size: int) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(size + 1, background.CHUNK)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
