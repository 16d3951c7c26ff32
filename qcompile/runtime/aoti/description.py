"""The files of a package's folder, and `package.json`, which says how to call the archive."""

import os
from contextlib import suppress
from pathlib import Path

from qcompile.formats.artifact.folder import is_artifact, locate
from qcompile.formats.artifact.manifest import ARCHIVE, MANIFEST, read_manifest
from qcompile.formats.artifact.records import Malformed, Record
from qcompile.formats.artifact.signature import SignatureRecord

DESCRIPTION, REPORT = "package.json", "report.json"
OWN_FILES = ARCHIVE, DESCRIPTION, REPORT
FORWARD, STEP = "model", "step"  # the archive's programs. torch's loaders take the first by default.


class CachePage(Record):
    """The KV cache is a uint8 tensor `[batch, pages, bytes]`."""

    tokens: int
    bytes: int

    def shape(self, batch: int, capacity: int) -> tuple[int, int, int]:
        return batch, -(-capacity // self.tokens), self.bytes


class Description(Record):
    torch: str
    platform: str
    instructions: str
    exact_activations: bool
    library: str  # that holds the native ops
    dtype: str  # the model's own
    output_dtypes: list[str]
    signature: SignatureRecord
    page: CachePage | None = None  # None where the archive has no step


def is_package(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` was written by `export(format="aoti")`. It may since have been damaged."""
    folder = Path(os.path.expanduser(folder))
    if not is_artifact(folder):
        return False
    with suppress(Malformed, OSError):
        return any(file.name == ARCHIVE for file in read_manifest(locate(folder, MANIFEST)).files)
    return locate(folder, ARCHIVE).is_file()
