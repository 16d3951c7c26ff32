"""The disk cache of repacked weights, with one file for each artifact.

A file is named by the checksum of the artifact's manifest, which covers all of the artifact's content. It holds a
header and then the weights end to end. It is read into huge pages and checked, and never mapped: a mapping would decode
more slowly, and would crash if the file were cut short.
"""

import atexit
import ctypes
import hashlib
import os
import shutil
import struct
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from qcompile.errors import QCompileError
from qcompile.system import background
from qcompile.system.code_cache import cache_folder, can_write
from qcompile.system.pages import ALIGNMENT, new_pages

LEAST_BYTES = 16 << 20  # fewer are repacked in a few hundredths of a second
_DEFAULT_LIMIT = 20e9
_DELAY = 3  # seconds from loading to writing, in which the first tokens have the processor to themselves
_ABANDONED = 600  # seconds since a partial file last grew, after which its writer must have been killed
_CHUNK = 64 << 20
_HEADER = struct.Struct("<32sQI")  # the digest of the key, the bytes that follow, and their CRC-32

_writers: list[tuple[threading.Thread, threading.Event]] = []


def read(name: str, key: str) -> memoryview | None:
    """The weights that were written for this artifact and this key, if they are there and whole."""
    finish_writing()
    digest, weights = background.take(*read_task(name)) or (None, None)
    if digest != _digest(key):
        return None
    with suppress(OSError):
        os.utime(_path(name))  # which puts it last in line for eviction
    return weights


def has(name: str) -> bool:
    return bool(_limit()) and os.path.exists(_path(name))


def read_task(name: str) -> tuple[Hashable, Callable[[], tuple[bytes, memoryview] | None]]:
    """The key and the task for `background`. What is read while this process writes is not taken."""
    return (path := _path(name), any(thread.is_alive() for thread, _ in _writers)), partial(_read, path)


def write_later(name: str, key: str, weights: Sequence[memoryview]) -> str | None:
    """Write the weights after a short while, or at exit. If they will not be kept though it would pay, say why."""
    size, limit = sum(_padded(x.nbytes) for x in weights), _limit()
    if size < LEAST_BYTES or not limit:
        return None
    if size > limit:
        return f"they take {size / 1e9:.3g} GB, and QCOMPILE_WEIGHT_CACHE allows {limit / 1e9:.3g}"
    path = _path(name)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not can_write(path.parent):
        return f"{path.parent} cannot be written"
    if shutil.disk_usage(path.parent).free < 2 * size + 1e9:
        return f"they take {size / 1e9:.3g} GB, and the disk of {path.parent} is nearly full"

    def write() -> None:
        is_urgent.wait(_DELAY)
        with suppress(OSError):  # as if the disk has filled meanwhile. The next load repacks, and reports what is wrong
            _evict(path.parent, limit - size)
            _write(path, key, weights)

    is_urgent = threading.Event()
    (thread := threading.Thread(target=write, daemon=True)).start()
    _writers.append((thread, is_urgent))
    return None


@atexit.register
def finish_writing() -> None:
    for thread, is_urgent in list(_writers):
        if thread.is_alive():  # which it is not in a forked child
            is_urgent.set()
            thread.join()
        with suppress(ValueError):
            _writers.remove((thread, is_urgent))


def _limit() -> float:
    given = os.environ.get("QCOMPILE_WEIGHT_CACHE")
    with suppress(ValueError):
        if (limit := float(given) * 1e9 if given else _DEFAULT_LIMIT) >= 0:
            return limit
    raise QCompileError(f"QCOMPILE_WEIGHT_CACHE is {given!r:.40}. Set it to a number of GB, or unset it.")


def _path(name: str) -> Path:
    return cache_folder() / "weights" / f"{_digest(name).hex()[:32]}.bin"


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _chunks(memory: memoryview) -> Iterator[memoryview]:
    return (memory[start : start + _CHUNK] for start in range(0, len(memory), _CHUNK))


def _read(path: Path) -> tuple[bytes, memoryview] | None:
    if not _limit():
        return None
    with suppress(OSError, struct.error), path.open("rb") as file:
        digest, size, expected = _HEADER.unpack(file.read(_HEADER.size))
        if os.fstat(file.fileno()).st_size != _HEADER.size + size:
            return None
        weights, checksum = new_pages(size, huge=True), 0
        for chunk in _chunks(weights):
            # Linux is slow to map pages from within a read, and stalls the process's other threads meanwhile.
            ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(chunk)), 0, len(chunk))
            file.readinto(chunk)
            checksum = zlib.crc32(chunk, checksum)
        return (digest, weights) if checksum == expected else None
    return None


def _write(path: Path, key: str, weights: Sequence[memoryview]) -> None:
    descriptor, partial_name = tempfile.mkstemp(".partial", dir=path.parent)  # which only this user may read
    try:
        with open(descriptor, "wb") as file:
            checksum = 0
            file.seek(_HEADER.size)
            for weight in weights:
                for chunk in (*_chunks(weight), memoryview(bytes(-len(weight) % ALIGNMENT))):
                    file.write(chunk)
                    checksum = zlib.crc32(chunk, checksum)
            size = file.tell() - _HEADER.size
            file.seek(0)
            file.write(_HEADER.pack(_digest(key), size, checksum))
        os.replace(partial_name, path)
    finally:
        Path(partial_name).unlink(missing_ok=True)


def _evict(folder: Path, room: float) -> None:
    """Delete what killed writers have left, and the files that were used longest ago until the rest fit in `room`."""
    files = []
    for path in (path for suffix in ("bin", "partial", "checked") for path in folder.glob(f"*.{suffix}")):
        with suppress(OSError):
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    for used, size, path in sorted(files, reverse=True):
        if (path.suffix == ".partial" and used < time.time() - _ABANDONED) or (room := room - size) < 0:
            with suppress(OSError):  # Windows deletes no file that another process is reading
                path.unlink()
