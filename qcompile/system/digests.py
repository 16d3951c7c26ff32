"""The SHA-256 of a file, which may be computed ahead of time."""

import hashlib
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

from qcompile.system import background


def digest_task(path: Path) -> tuple[Hashable, Callable[[], str]]:
    """The key and the task for `background`. The key changes if the file is written to or replaced."""
    status = path.stat()
    key = path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return key, partial(_digest, path, status.st_size)


def file_digest(path: Path) -> str:
    return background.take(*digest_task(path))


def _digest(path: Path, size: int) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(size + 1, background.CHUNK)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
