"""Read and write the artifact's JSON files as typed records. msgspec checks each file against their annotations.

The text itself goes through Python's `json`, which unlike msgspec's can hold a file name that is not valid UTF-8.
"""

import json
import math
from functools import partial
from typing import TypeVar

import msgspec

from qcompile.errors import located_at

T = TypeVar("T")

MAX_DEPTH = 64


class Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One JSON object. Its fields' names are the keys on disk, so renaming one changes the format."""


class Malformed(ValueError):
    """A file's content breaks the format. Each enclosing `within` adds its place to the message."""


within = partial(located_at, kind=Malformed)


def shown(value: object) -> str:
    """A value from a file, made short and safe to print."""
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else f"{value!a:.80}"


def encode(record: Record) -> bytes:
    """Write a record as JSON, with a line for each field and for each object in a top-level list."""

    def line(value: object) -> str:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))

    def lines(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(map(line, value)) + "\n]"
        return line(value)

    # msgspec takes no subclass of a number or a string, such as numpy's float64.
    fields = msgspec.to_builtins(record, enc_hook=lambda value: json.loads(line(value)))
    return ("{\n" + ",\n".join(f'"{key}": {lines(value)}' for key, value in fields.items()) + "\n}\n").encode()


def decode(content: bytes, kind: type[T]) -> T:
    """Read JSON as a `kind`. An unknown field is an error in a `Record`, and is skipped in a dataclass."""
    try:
        data = json.loads(content.decode())
    except RecursionError:
        raise Malformed(f"it is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise Malformed(f"it is not JSON ({error})") from None
    _check_limits(data, ())
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, at, place = ascii(str(error))[1:-1].partition(" - at ")  # which may quote the file
        raise Malformed(f"{problem:.200}{at}{place:.200}") from None


def is_number(value: object) -> bool:
    """Whether `value` is an int64 or a finite float."""
    return -(2**63) <= value < 2**63 if type(value) is int else type(value) is float and math.isfinite(value)


def _check_limits(value: object, path: tuple[int | str, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise Malformed(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_plain = type(item) is str or (type(item) is int and -(2**63) <= item < 2**63)  # as most are
            if not is_plain or len(path) == MAX_DEPTH:
                _check_limits(item, (*path, key))
    elif type(value) in (int, float) and not is_number(value):
        raise Malformed(f"the number {shown(value)} is out of range, at {list(path)!a:.200}")
