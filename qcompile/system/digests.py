"""The SHA-256 of a file, which may be computed ahead of time."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from qcompile.system import background
from qcompile.system.code_cache import cache_folder


class Recalled(str):
    """A shard's digest, from an earlier load. Only its header and its small tensors have been checked again."""


def is_small(shape: Sequence[Any]) -> bool:
    """Whether a tensor is a vector or a little table, such as a norm's gain. The repacked weights hold the others."""
    return len(shape) < 2 or math.prod(shape) <= max(1024, *shape)


def digest_task(path: Path) -> tuple[Hashable, Callable[[], str]]:
    """The key and the task for `background`. The key changes if the file is written to or replaced."""
    status = path.stat()
    key = path.absolute(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return key, partial(_digest, path, status.st_size)


def remembering_task(path: Path, expected: str, *, may_skip: bool) -> tuple[Hashable, Callable[[], str]]:
    """A shard's `digest_task`, which notes a match with `expected`. If unchanged since one, it `may_skip` the matrices.

    Only the system sets a file's ctime, at each change. Windows has none, and there every file is read.
    """
    (key, task), changed = digest_task(path), path.stat().st_ctime_ns
    tick = 0.05 if changed % 10**9 else 2  # seconds, within which a later change might get the same ctime
    if os.name != "posix" or time.time() < changed / 1e9 + tick or not (small := _digest_of_small_tensors(path)):
        return key, task
    name = hashlib.sha256(ascii((key, expected, small)).encode()).hexdigest()[:32]
    note = cache_folder() / "weights" / f"{name}.checked"

    def remembering() -> str:
        if may_skip and os.path.exists(note):
            return Recalled(expected)
        if (digest := task()) == expected:
            with suppress(OSError):
                note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                note.touch()
        return digest

    return key, remembering


def file_digest(path: Path) -> str:
    return background.take(*digest_task(path))


def _digest_of_small_tensors(path: Path) -> str | None:
    """With the header. `None` for a damaged header, or where there is too much to read."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError), path.open("rb", 0) as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), background.CHUNK))
        tensors = (x for name, x in json.loads(header).items() if name != "__metadata__")
        spans = [range(*x["data_offsets"]) for x in tensors if is_small([*map(int, x["shape"][:8])])]
        if sum(map(len, spans)) <= background.CHUNK:
            contents = (os.pread(file.fileno(), len(x), 8 + len(header) + x.start) for x in spans)
            return hashlib.sha256(b"".join([header, *contents])).hexdigest()
    return None


def _digest(path: Path, size: int) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(size + 1, background.CHUNK)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()
