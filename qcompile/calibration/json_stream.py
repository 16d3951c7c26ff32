"""Decode a JSON file one record at a time, so that a large file costs only what is read of it.

ijson streams too, but it gives no line numbers, and refuses the NaN that Python writes for a missing value.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from qcompile.calibration.forms import is_one_sample

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_LIST_OF_RECORDS = re.compile(r'\[\s*["{]')
_LISTS = ("text", "data", "train")  # the keys under which one object may hold all the records
_CHUNK = 1 << 16
_MARGIN = 64  # a token that is this near the end of the text so far may have been cut


class MalformedError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class JsonStream:
    """An incremental parser over `read(n)`, which returns up to n more characters."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self._read, self._text, self._at, self._line = read, "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yield each top-level value with its line number."""
        while self._peek():
            yield self._line, self._value()

    def records(self) -> Iterator[tuple[int, Any]]:
        """Like `values`, but yield the items of an array of records, at the top level or under a key of `_LISTS`."""
        while first := self._peek():
            if first == "[":
                yield from self._array()
            elif first == "{":
                yield from self._object()
            else:
                yield self._line, self._value()

    def _array(self) -> Iterator[tuple[int, Any]]:
        items = ((line, self._value()) for line in self._entries("]"))
        for index, (line, item) in enumerate(items):
            yield line, [item, *(x for _, x in items)] if index == 0 and is_one_sample([item]) else item

    def _object(self) -> Iterator[tuple[int, Any]]:
        line, fields, is_record = self._line, {}, True
        for _ in self._entries("}"):
            if self._peek() != '"':
                raise MalformedError(self._line, "Expecting property name enclosed in double quotes")
            key = self._value()
            self._expect(":")
            if key in _LISTS and self._peek() and _LIST_OF_RECORDS.match(self._text, self._at):
                is_record = False
                yield from self._array()
            else:
                fields[key] = self._value()
        if is_record or any(fields.get(key) for key in ("text", "messages", "input_ids")):
            yield line, fields

    def _entries(self, closing: str) -> Iterator[int]:
        """Advance to each entry of the array or object that starts here, and yield its line number."""
        self._move(self._at + 1)
        is_first = True
        while self._peek() != closing:
            if not is_first:
                self._expect(",")
                self._peek()
            is_first = False
            yield self._line
        self._move(self._at + 1)

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise MalformedError(self._line, f"Expecting {mark!r} delimiter")
        self._move(self._at + 1)

    def _peek(self) -> str:
        """Skip spaces and return the next character, or "" at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at > _MARGIN or not self._more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = len(self._text) - error.pos <= _MARGIN or error.msg.startswith("Unterminated")
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (is_cut and self._more()):
                    raise MalformedError(line, error.msg.removesuffix(" at").removesuffix(" starting")) from error
            except (RecursionError, ValueError):  # the second is Python's limit on an integer's digits
                raise MalformedError(self._line, "a value is nested too deeply or too long") from None
            else:
                if len(self._text) - end > _MARGIN or not self._more():
                    self._move(end)
                    return value

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _more(self) -> bool:
        """Read more text. It doubles the pending part, so that retrying a long value takes linear time in all."""
        if more := self._read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
