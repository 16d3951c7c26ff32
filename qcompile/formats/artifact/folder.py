"""Replace an artifact atomically, using only `rename`.

Two folders cannot be swapped on every file system, and a mount point cannot be renamed at all. So the new files are
written to `.partial` inside the folder, which becomes `.next` when they are whole. That rename is the commit: readers
prefer a file in `.next` to the one beside it. The files then move up, the manifest last. A save that was killed is
finished, or thrown away, by the next.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qcompile.errors import QCompileError
from qcompile.formats.artifact.manifest import ARCHIVE, MANIFEST, read_manifest
from qcompile.formats.artifact.records import Malformed
from qcompile.formats.assets import CARD

_PARTIAL, _NEXT, _LOCK, _OLD = ".qcompile-partial", ".qcompile-next", ".qcompile-lock", ".qcompile-old-"


def locate(folder: Path, name: str) -> Path:
    """Where the committed version of a file is."""
    return folder / _NEXT / name if (folder / _NEXT / name).is_file() else folder / name


def is_artifact(folder: str | os.PathLike) -> bool:
    """Whether `folder` was written by `save`. It may since have been damaged."""
    folder = Path(os.path.expanduser(folder))
    return os.path.isfile(folder / MANIFEST) or os.path.isfile(folder / _NEXT / MANIFEST)


def is_package(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` was written by `export(format="aoti")`. It may since have been damaged."""
    folder = Path(os.path.expanduser(folder))
    if not is_artifact(folder):
        return False
    with suppress(Malformed, OSError):
        return any(file.name == ARCHIVE for file in read_manifest(locate(folder, MANIFEST)).files)
    return locate(folder, ARCHIVE).is_file()


def users_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` that exist in the folder but belong to the user, and not to the artifact there."""
    own = _own_files(folder)
    present = [name for name in names if name not in own and os.path.lexists(folder / name)]
    _refuse_links(folder, {Path(name).parent for name in present} - {Path()})
    return present


def _own_files(folder: Path) -> set[str]:
    """The files that belong to the folder's artifact. A model card that has been edited counts as the user's."""
    files = read_manifest(folder / MANIFEST).files if (folder / MANIFEST).exists() else []
    return {file.name for file in files if file.name != CARD or file.is_intact(folder / CARD)}


def check_destination(folder: str | os.PathLike) -> None:
    """Raise the error that saving to `folder` would, without changing anything."""
    folder = Path(os.path.expanduser(folder))
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.is_symlink() or path.exists())
        if not existing.is_dir():
            raise QCompileError(f"Cannot save to {folder}: {existing} is not a folder. Pick another place.")
        if existing == folder:
            _check_replaceable(folder)
        probe = existing / f"{_PARTIAL}-{os.getpid()}"
        probe.mkdir(exist_ok=True)
        probe.rmdir()
    except (OSError, ValueError) as error:
        raise QCompileError(
            f"Cannot save to {folder}: {getattr(error, 'strerror', error)}. Pick another place."
        ) from error


def _check_replaceable(folder: Path) -> None:
    if not is_artifact(folder):
        if any(not path.name.startswith(".qcompile-") for path in folder.iterdir()):
            raise QCompileError(
                f"{folder} is not empty and is not a qcompile artifact, so it will not be replaced. Pick another."
            )
        return
    try:
        manifests = [read_manifest(path) for path in (folder / MANIFEST, folder / _NEXT / MANIFEST) if path.exists()]
    except Malformed as error:
        raise QCompileError(
            f"{folder} will not be replaced, because its {MANIFEST} does not say which files are an artifact's: "
            f"{error}. Delete the folder, or pick another."
        ) from None
    inner = {Path(file.name).parent for manifest in manifests for file in manifest.files} - {Path()}
    _refuse_links(folder, [_NEXT, _LOCK, *inner])


def _refuse_links(folder: Path, paths: Iterable[str | Path]) -> None:
    for path in paths:
        if (folder / path).is_symlink():
            raise QCompileError(f"{folder / path} leads out of the folder. Remove that link, or pick another folder.")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write an artifact in. If the block succeeds, it replaces the one in `folder`."""
    from filelock import FileLock, Timeout  # slow to import, and only saving needs it

    is_new = not folder.exists()  # a new folder appears only when it is complete
    home = folder.with_name(f".qcompile-{folder.name[:200]}") if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(home / _LOCK, timeout=0):
            try:
                yield from _replace_within(home)
            except BaseException:
                shutil.rmtree(home if is_new else home / _PARTIAL, ignore_errors=True)
                raise
            finally:
                with suppress(OSError):  # Windows cannot delete an open file, but releasing the lock does it there
                    (home / _LOCK).unlink()
    except Timeout:
        raise QCompileError(f"Another process is saving to {folder}. Wait for it, or pick another folder.") from None
    if is_new:
        home.rename(folder)
        _flush(folder.parent)


def _replace_within(folder: Path) -> Iterator[Path]:
    _move_into_place(folder)
    partial = folder / _PARTIAL
    if partial.exists():
        shutil.rmtree(partial)
    partial.mkdir()
    yield partial
    _refuse_links(folder, (path.name for path in partial.iterdir() if path.is_dir()))
    for path in (*partial.rglob("*"), partial):
        _flush(path)
    partial.rename(folder / _NEXT)
    _flush(folder)
    _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    """Move a committed artifact into place. Any step can be repeated. Files that are the user's own stay."""
    pending = folder / _NEXT
    if (pending / MANIFEST).exists():
        names = [file.name for file in read_manifest(pending / MANIFEST).files]
        for name in _own_files(folder).difference(names):
            try:
                (folder / name).unlink(missing_ok=True)
            except PermissionError:
                _set_aside(folder, name)
        for name in (*names, MANIFEST):
            if (pending / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                try:
                    (pending / name).replace(folder / name)
                except PermissionError:
                    _set_aside(folder, name)
                    (pending / name).replace(folder / name)
        _flush(folder)
    if pending.exists():
        shutil.rmtree(pending)
    for old in folder.glob(f"{_OLD}*"):
        with suppress(OSError):  # it is still in use, so a later save removes it
            old.unlink()


def _set_aside(folder: Path, name: str) -> None:
    """Windows refuses to replace a file that a loaded model has open, but lets it be renamed."""
    (folder / name).rename(folder / f"{_OLD}{os.urandom(8).hex()}")


def _flush(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder, nor flush a file opened for reading
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
