"""An append-only file that holds the results of a run's slow steps, in order.

It lets a quantized weight leave memory as soon as it is made, and an interrupted run resume where it stopped.
A record is its length and its CRC-32, then a line of JSON, then safetensors. A truncated record ends the file.
"""

import itertools
import json
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import safetensors.torch
from torch import Tensor

from qcompile.calibration.ranks import ALONE, Ranks
from qcompile.errors import QCompileError

_HEAD = struct.Struct("<QI")

Result = tuple[Any, Sequence[Mapping[str, Tensor]]]
"""Data that JSON can hold, and some sets of tensors."""


@dataclass(frozen=True)
class Kept:
    """A step's result, whose tensors may be on disk."""

    data: Any
    tensors: Callable[[int], Mapping[str, Tensor]]  # reads one of the sets


class Journal:
    """Stores each step's result, in memory if there is no file. Ranks each need a file, and get rank 0's results."""

    def __init__(self, file: IO[bytes] | None = None, folder: Path | None = None, ranks: Ranks = ALONE) -> None:
        self.ranks, self._file, self._folder, self._end = ranks, file, folder, 0
        if file:
            weakref.finalize(self, file.close)

    def scratch(self) -> "Journal":
        """A temporary journal, for work that only this rank does and that is not worth resuming."""
        return Journal(tempfile.TemporaryFile(dir=self._folder), self._folder) if self._folder else Journal()

    def begin(self, key: str) -> bool:
        """Start the run named by `key`, dropping any other run's records. Returns whether there are some to resume."""
        if self._next_record() != (record := _encoded((None, []), key)):
            self._append(record)
            return False
        self._end += _HEAD.size + len(record)
        return bool(self._next_record())

    def keep(self, step: Callable[[], Result], label: str = "") -> Kept:
        """Return the next stored result if it has this label. Otherwise run `step`, and store its result."""
        if self._file is None:
            data, sets = step()
            return Kept(data, [{name: x.cpu() for name, x in tensors.items()} for tensors in sets].__getitem__)
        if (found := self._next_record()) and json.loads(_json_line(found))[0] != label:
            found = b""
        record = self.ranks.from_first(found) or self.ranks.from_first(_encoded(step(), label))
        _, data, lengths = json.loads(line := _json_line(record))
        edges = list(itertools.accumulate(lengths, initial=len(line)))
        start = self._end + _HEAD.size
        if record == found:
            self._end = start + len(record)
        else:
            self._append(record)
        return Kept(data, lambda i: safetensors.torch.load(self._read(start + edges[i], lengths[i])))

    def _read(self, start: int, length: int) -> bytes:
        assert self._file
        self._file.seek(start)
        return self._file.read(length)

    def _next_record(self) -> bytes:
        """The first record that this run has not yet used, or nothing if it is missing or damaged."""
        if self._file is None or len(head := self._read(self._end, _HEAD.size)) < _HEAD.size:
            return b""
        length, checksum = _HEAD.unpack(head)
        record = self._read(self._end + _HEAD.size, min(length, self._file.seek(0, 2)))
        return record if zlib.crc32(record) == checksum else b""

    def _append(self, record: bytes) -> None:
        assert self._file
        try:
            self._file.truncate(self._file.seek(self._end))
            self._file.writelines([_HEAD.pack(len(record), zlib.crc32(record)), record])
            self._file.flush()
        except OSError as error:
            raise QCompileError(
                f"The quantized weights cannot be kept in {self._folder}: {error.strerror}. Make room and run again to "
                "resume, or set QCOMPILE_CACHE to another folder."
            ) from error
        self._end += _HEAD.size + len(record)


def _json_line(record: bytes) -> bytes:
    return record[: record.index(b"\n") + 1]


def _encoded(result: Result, label: str) -> bytes:
    data, sets = result
    parts = [safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()}) for tensors in sets]
    return b"".join([json.dumps([label, data, list(map(len, parts))]).encode(), b"\n", *parts])
