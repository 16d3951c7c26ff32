"""The disk cache of generated and compiled code, in `$QCOMPILE_CACHE` or the user's cache folder."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from qcompile.errors import KernelBuildError
from qcompile.system.dump import dump


def cache_folder() -> Path:
    return Path(os.environ.get("QCOMPILE_CACHE") or user_cache_path("qcompile")).expanduser().absolute()


def cached_path(key: str, suffix: str) -> Path:
    """Where the file for `key` is, if it has been made."""
    return cache_folder() / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)


def cached_file(key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """Give the file for `key`, calling `make` if it is missing or damaged. The key must determine the content.

    A checksum lies beside each file, and processes that want the same one take turns.
    """
    path = cached_path(key, suffix)
    checksum = Path(f"{path}.sha256")

    def is_whole() -> bool:
        return path.exists() and checksum.exists() and checksum.read_bytes() == _digest(path)

    try:
        if not is_whole():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not is_whole():
                    partial = path.with_suffix(".partial" + suffix)
                    make(partial)
                    checksum.write_bytes(_digest(partial))
                    partial.replace(path)  # a process that has mapped the old file keeps it
    except OSError as error:
        raise KernelBuildError(
            f"the kernel cache {path.parent} cannot be written ({error}); set QCOMPILE_CACHE to a folder that can"
        ) from error
    return path


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def cached_source(source: str, suffix: str) -> Path:
    """Write generated source to the cache, and to `$QCOMPILE_DUMP` if that is set."""
    path = cached_file(source, suffix, lambda partial: partial.write_text(source, encoding="utf-8"))
    dump(f"kernel-{path.name}", lambda: source)
    return path
