"""The disk cache of generated and compiled code, in `$QCOMPILE_CACHE` or the user's cache folder.

A cache that cannot be written is still read. What it lacks is made in a temporary folder of this process's own.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from qcompile.errors import KernelBuildError, warn
from qcompile.system.dump import dump
from qcompile.system.private_folder import PrivateFolder

_REMEDY = "set QCOMPILE_CACHE to a folder that can be written"
_SPARE = PrivateFolder()


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("QCOMPILE_CACHE") or user_cache_path("qcompile")).expanduser().absolute()
    except RuntimeError:
        return _spare_folder("this user has no home folder for the kernel cache")


def can_write(folder: Path) -> bool:
    """Whether files can be made in a folder, which this creates if it is missing."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (probe := folder / f".probe-{os.urandom(8).hex()}").mkdir()  # `os.access` overlooks Windows' permissions
        probe.rmdir()
        return True
    return False


def writable_folder() -> Path:
    """The cache's folder, or with a warning its temporary stand-in."""
    folder = cache_folder()
    return folder if can_write(folder) else _spare_folder(f"the kernel cache {folder} cannot be written")


def _spare_folder(why: str) -> Path:
    try:
        folder, is_new = _SPARE.get()
    except OSError as error:
        raise KernelBuildError(f"{why}, and no temporary folder can be made ({error}); {_REMEDY}") from error
    if is_new:
        warn(f"Building kernels in a temporary folder, so each run will build them again: {why}; {_REMEDY}.")
    return folder


def cached_path(key: str, suffix: str) -> Path:
    """Where the file for `key` is, if it has been made."""
    name = _name(key, suffix)
    return spare / name if (spare := _SPARE.existing()) and (spare / name).exists() else cache_folder() / name


def cached_file(key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """Give the file for `key`, calling `make` if it is missing or damaged. The key must determine the content.

    `make` gets a path in an empty folder, where it may also leave other files.
    """
    if _is_whole(path := cached_path(key, suffix)):
        return path
    try:
        return _made(cache_folder() / path.name, make)
    except OSError as error:  # also where Windows refuses to replace a damaged library that a process has loaded
        why = f"the kernel cache {cache_folder()} cannot be written ({error.strerror or error})"
    try:
        return _made(_spare_folder(why) / path.name, make)
    except OSError as error:
        raise KernelBuildError(f"{why}, nor can a temporary folder ({error}); {_REMEDY}") from error


def _made(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file and the checksum beside it. Processes that want the same one take turns."""
    from filelock import FileLock  # slow to import, and a warm start needs no lock

    if not can_write(path.parent):  # Windows would have the lock wait for ever
        raise PermissionError("no file can be made there")
    with FileLock(f"{path}.lock"):
        if not _is_whole(path):
            with TemporaryDirectory(prefix=".partial-", dir=path.parent, ignore_cleanup_errors=True) as scratch:
                make(partial := Path(scratch, path.name))
                Path(f"{path}.sha256").write_bytes(_digest(partial))
                partial.replace(path)  # a process that has mapped the old file keeps it
    return path


def _is_whole(path: Path) -> bool:
    with suppress(OSError):
        return Path(f"{path}.sha256").read_bytes() == _digest(path)
    return False


def _name(key: str, suffix: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32] + suffix


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def cached_source(source: str, suffix: str) -> Path:
    """Write generated source to the cache, and to `$QCOMPILE_DUMP` if that is set."""
    path = cached_file(source, suffix, lambda partial: partial.write_bytes(source.encode()))
    dump(f"kernel-{path.name}", lambda: source)
    return path
