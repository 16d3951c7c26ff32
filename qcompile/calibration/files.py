"""Files of samples: running text, records, tensors, and pictures or sound. The first three may be gzipped."""

import csv
import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch

from qcompile.calibration.json_stream import JsonStream, MalformedError
from qcompile.calibration.records import without_nulls
from qcompile.errors import QCompileError, first_line

Records = Iterator[tuple[str, object]]
"""Pairs of a place, such as "a.csv, line 3", and the record there."""

_TEXTS = (".txt", ".md")
_MEDIA = dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image")
_MEDIA |= dict.fromkeys((".wav", ".flac", ".ogg", ".mp3"), "audio")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # what UTF-16, or a byte that is not UTF-8, decodes to
_LONGEST_CELL = 2**31 - 1


def is_running_text(path: Path) -> bool:
    return _kind(path) in _TEXTS and not path.is_dir()


def holds_records(path: Path) -> bool:
    return _kind(path) in _READERS or path.suffix.lower() in _MEDIA or path.is_dir()


def read_text(path: Path, characters: int = -1) -> str:
    """Read up to `characters` of a UTF-8 file, or by default all of it."""
    with _opened(path) as file:
        return _Text(file, path).read(characters)


def read_records(path: Path) -> Records:
    """Iterate over a file's records, reading no further than the caller asks."""
    if reader := _READERS.get(_kind(path)):
        return reader(path)
    if path.suffix.lower() in _MEDIA:
        return iter([media_record(path)])
    raise QCompileError(
        f"{path} is not a kind of file that qcompile reads. Its name must end in {', '.join((*_TEXTS, *_READERS))}, "
        f"with or without .gz, or in {', '.join(_MEDIA)}."
    )


def media_files(folder: Path) -> list[Path]:
    """The pictures and recordings in a folder and below it, in order."""
    shown = (x for x in folder.rglob("*") if not any(part.startswith(".") for part in x.relative_to(folder).parts))
    if not (found := sorted(x for x in shown if x.suffix.lower() in _MEDIA and x.is_file())):
        raise QCompileError(f"The folder {folder} has no file that ends in {', '.join(_MEDIA)}. Name a file in it.")
    return found


def media_record(path: Path) -> tuple[str, object]:
    return str(path), {_MEDIA[path.suffix.lower()]: path.absolute()}


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise QCompileError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


class _Text:
    """Decodes a file, with universal newlines. Bytes that are not UTF-8 raise an error that names their line."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        self._path, self._line = path, 1

    def read(self, characters: int) -> str:
        return self._checked(self._file.read(characters))

    def lines(self) -> Iterator[str]:
        return map(self._checked, self._file)

    def _checked(self, text: str) -> str:
        if found := _NOT_TEXT.search(text):
            line = self._line + text.count("\n", 0, found.start())
            if found.group() == "\0":
                raise QCompileError(f"{self._path}, line {line}: there is a NUL, as in UTF-16. Save it as UTF-8.")
            raise QCompileError(f"{self._path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
        self._line += text.count("\n")
        return text


def _json_lines(path: Path) -> Records:
    with _opened(path) as file:
        for number, line in enumerate(_Text(file, path).lines(), 1):
            try:
                values = list(JsonStream(io.StringIO(line.rstrip("\n")).read).values())
            except MalformedError as error:
                raise QCompileError(
                    f"{path}, line {number}: this is not JSON ({error}). Each line must hold a whole record, unless "
                    "the file is named .json."
                ) from error
            yield from ((f"{path}, line {number}", value) for _, value in values)


def _json(path: Path) -> Records:
    """Read an array of records, or records one after another, which is what `datasets` writes under this suffix."""
    with _opened(path) as file:
        try:
            for line, record in JsonStream(_Text(file, path).read).records():
                yield f"{path}, line {line}", record
        except MalformedError as error:
            raise QCompileError(f"{path}, line {error.line}: this is not JSON ({error}). Correct it there.") from error


def _table(path: Path, delimiters: str) -> Records:
    """Read a table whose first row names the columns. The delimiter is the one of `delimiters` that it uses most."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with _opened(path) as file:
        lines, above, start = _Text(file, path).lines(), [], 1
        for line in lines:
            above.append(line)
            if line.strip(delimiters + " \n"):
                break
        delimiter = max(delimiters, key=(header := "".join(above[-1:])).count)
        if stated := re.fullmatch("sep=(.)\n", header):  # as Excel reads it
            delimiter, above[-1] = stated[1], "\n"
        is_spaced, names = f"{delimiter} " in header, None
        rows = csv.reader(itertools.chain(above, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            for row in rows:
                origin, start = f"{path}, line {start}", rows.line_num + 1
                if not any(map(str.strip, row)):
                    continue
                if names is None:
                    names = _column_names(row, origin)
                elif any(map(str.strip, row[len(names) :])):
                    raise QCompileError(
                        f"{origin}: it has {len(row)} cells, and the first row names {len(names)} columns, "
                        f"{names!r:.200}. Put the names first, and quotes around a cell that holds {delimiter!r}."
                    )
                else:
                    yield origin, dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
        except csv.Error as error:
            raise QCompileError(
                f"{path}, line {start}: a quote is out of place ({error}). Put quotes around a cell that holds any, "
                "and double those within it."
            ) from error


def _column_names(row: list[str], origin: str) -> list[str]:
    last = max(index for index, name in enumerate(row) if name.strip())
    names = [name.strip() or f"column {number}" for number, name in enumerate(row[: last + 1], 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise QCompileError(f"{origin}: two columns are named {repeated[0]!r}. The first row must give each a name.")
    return names


def _parquet(path: Path) -> Records:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise QCompileError(f"Reading {path} needs pyarrow: pip install 'qcompile[parquet]'.") from error
    with _opened(path) as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", without_nulls(row)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise QCompileError(f"{path} cannot be read as Parquet: {error}") from error


def _tensors(path: Path) -> Records:
    """Read arrays whose first axis counts the samples. They are arguments by name, or by position if they have none."""
    with _opened(path) as file:
        try:
            is_numpy = _kind(path) != ".safetensors"
            found = np.load(file, allow_pickle=False) if is_numpy else safetensors.torch.load(file.read())
            arrays = {"arr_0": found} if isinstance(found, np.ndarray) else dict(found)
        except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
            raise QCompileError(f"{path} cannot be read as arrays of numbers: {first_line(error)}") from error
    shapes = {name: list(getattr(x, "shape", ())) for name, x in arrays.items()}
    if not all(shapes.values()) or len(counts := {shape[0] for shape in shapes.values()}) != 1:
        raise QCompileError(f"The arrays in {path} need one first axis, which counts the samples: {shapes!r:.200}.")
    is_named = not all(re.fullmatch(r"arr_\d+", name) for name in arrays)
    for index in range(counts.pop()):
        row = {name: x[index : index + 1] for name, x in arrays.items()}
        yield f"{path}, row {index + 1}", row if is_named else tuple(row.values())


_READERS: dict[str, Callable[[Path], Records]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": partial(_table, delimiters=",;\t|"),
    ".tsv": partial(_table, delimiters="\t,;"),
    ".parquet": _parquet,
    **dict.fromkeys((".safetensors", ".npz", ".npy"), _tensors),
}
