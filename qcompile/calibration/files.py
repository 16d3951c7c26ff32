"""Calibration files: running text, and records in JSON, JSON Lines and Parquet."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import TextIO

from qcompile.errors import QCompileError

Records = Iterator[tuple[str, object]]
"""Each record, after the words that say where it stands."""

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # what UTF-16, or a byte that is not UTF-8, decodes to
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_SEPARATOR = re.compile(r"[\s,]*")


def is_running_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def read_text(path: Path, characters: int = -1) -> str:
    """The start of a UTF-8 file, or all of it."""
    with _opened(path) as file:
        return _checked(file.read(characters), path, 1)


def read_records(path: Path) -> Records:
    """A file's records, read only as far as they are asked for."""
    if reader := _READERS.get(path.suffix.lower()):
        return reader(path)
    raise QCompileError(
        f"{path} is not a kind of file that qcompile reads. Its name must end in .txt, {', '.join(_READERS)}."
    )


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise QCompileError(f"{path} cannot be read: {error.strerror}.") from error


def _checked(text: str, path: Path, first_line: int) -> str:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        if found.group() == "\0":
            raise QCompileError(f"{path}, line {line}: there is a NUL, as in UTF-16. Save it as UTF-8, with none.")
        raise QCompileError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text


def _malformed(path: Path, line: int, error: json.JSONDecodeError, remedy: str) -> QCompileError:
    return QCompileError(f"{path}, line {line}: this is not JSON ({error.msg}: column {error.colno}). {remedy}")


def _json_lines(path: Path) -> Records:
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            line = _checked(line, path, number).rstrip("\n")
            try:
                values = list(_values(line, 0, len(line), _SPACE))
            except json.JSONDecodeError as error:
                remedy = "Each line must hold a whole record, unless the file is named .json."
                raise _malformed(path, number, error, remedy) from error
            yield from ((f"{path}, line {number}", value) for _, value in values)


def _json(path: Path) -> Records:
    """An array of records, or records one after another, which is what `datasets` writes under this suffix."""
    text = read_text(path)
    try:
        values = list(_values(text, 0, len(text), _SPACE))
    except json.JSONDecodeError as error:
        raise _malformed(path, error.lineno, error, "Correct it there.") from error
    if len(values) == 1 and isinstance(array := values[0][1], list) and not is_one_sample(array):
        values = list(_values(text, text.index("[") + 1, text.rindex("]"), _SEPARATOR))
    line, counted = 1, 0
    for start, value in values:
        line, counted = line + text.count("\n", counted, start), start
        yield f"{path}, line {line}", value


def _values(text: str, start: int, end: int, between: re.Pattern[str]) -> Iterator[tuple[int, object]]:
    """The JSON values in `text[start:end]`, each with its offset."""
    decoder = json.JSONDecoder()
    while (gap := between.match(text, start)) and gap.end() < end:
        try:
            value, start = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):  # the second is Python's limit on an integer's digits
            raise json.JSONDecodeError("a value is nested too deeply or too long", text, gap.end()) from None
        yield gap.end(), value


def is_one_sample(items: list | tuple) -> bool:
    """Whether a list is the ids of one text or the messages of one chat, and so not a list of samples."""
    first = items[0] if items else None
    return (isinstance(first, Integral) and not isinstance(first, bool)) or (
        isinstance(first, dict) and "role" in first
    )


def _parquet(path: Path) -> Records:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise QCompileError(f"Reading {path} needs pyarrow: pip install 'qcompile[parquet]'.") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise QCompileError(f"{path} cannot be read as Parquet: {error}") from error


_READERS: dict[str, Callable[[Path], Records]] = {".json": _json, ".jsonl": _json_lines, ".parquet": _parquet}
