"""Read and write `qcompile.json`, which holds the format's version and a checksum of every file, itself included."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from qcompile.errors import QCompileError
from qcompile.formats.artifact import records
from qcompile.formats.artifact.records import Malformed, Record, shown
from qcompile.system.digests import Recalled, file_digest

MANIFEST = "qcompile.json"
ARCHIVE = "model.pt2"  # listed in place of a graph by an ahead-of-time package
VERSION = 3
MAX_FILES = 10_000
MAX_FILE_BYTES = 2**26  # of any file but a shard

_FORMAT = "qcompile"
_BLANK = "0" * 64
_NAME = re.compile(r"(\w[\w.+ -]{0,199}/)?\w[\w.+ -]{0,199}", re.ASCII)


class FileRecord(Record):
    name: str
    bytes: int
    sha256: str

    def check(self, path: Path) -> bool:
        """Raise `Malformed` for a damaged file. False if only a part was read, as `Recalled` describes."""
        if (size := size_of(path)) != self.bytes:
            raise Malformed(f"it has {size:,} bytes, not {self.bytes:,}")
        if (digest := file_digest(path)) != self.sha256:
            raise Malformed("its checksum is wrong")
        return not isinstance(digest, Recalled)

    def is_intact(self, path: Path) -> bool:
        return path.is_file() and file_digest(path) == self.sha256


class Manifest(Record):
    format: str
    version: Annotated[int, Meta(ge=1)]
    sha256: str  # of this file, computed with these 64 digits set to 0
    files: list[FileRecord]
    source: str | None = None
    commit: str | None = None
    checkpoint: str | None = None

    @property
    def origin(self) -> dict[str, Any]:
        """As in `Assets`."""
        return {"source": self.source, "commit": self.commit, "checkpoint": self.checkpoint}


def write_manifest(folder: Path, names: Iterable[str], **origin: str | None) -> None:
    files = [FileRecord(name, size_of(folder / name), file_digest(folder / name)) for name in sorted(names)]
    blank = records.encode(Manifest(_FORMAT, VERSION, _BLANK, files, **origin))
    (folder / MANIFEST).write_bytes(blank.replace(_BLANK.encode(), hashlib.sha256(blank).hexdigest().encode(), 1))


def read_manifest(path: Path) -> Manifest:
    content = read_small(path)
    data = records.decode(content, object)  # a later version may have other fields
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise Malformed("it is not the manifest of a qcompile artifact")
    if records.is_number(version := data.get("version")) and version > VERSION:  # type: ignore[operator]
        raise QCompileError(
            f"{path} has format version {version}, and this qcompile reads up to version {VERSION}. Upgrade qcompile."
        )
    manifest = records.decode(content, Manifest)
    blank = content.replace(manifest.sha256.encode(errors="replace"), _BLANK.encode(), 1)
    if hashlib.sha256(blank).hexdigest() != manifest.sha256:
        raise Malformed("its checksum is wrong")
    check_names([MANIFEST, *(file.name for file in manifest.files)])
    return manifest


def check_names(names: list[str]) -> None:
    """Refuse a name that leaves the folder, or that clashes with another on a file system that ignores case."""
    if len(names) > MAX_FILES:
        raise Malformed(f"there are {len(names):,} files, over the limit of {MAX_FILES:,}")
    taken = {name.lower().partition("/")[0] for name in names if "/" in name}
    for name in names:
        if not _NAME.fullmatch(name):
            raise Malformed(f"{shown(name)} is not the name of a file inside the folder")
        if name.lower() in taken:
            raise Malformed(f"the name {shown(name)} is used twice")
        taken.add(name.lower())


def size_of(path: Path) -> int:
    if not path.is_file():  # a pipe or a device is refused too, since reading one may never end
        raise Malformed("the file is missing")
    return path.stat().st_size


def read_small(path: Path) -> bytes:
    if (size := size_of(path)) > MAX_FILE_BYTES:
        raise Malformed(f"it has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
    return path.read_bytes()
