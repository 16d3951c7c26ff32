"""JSON to and from frozen dataclasses, whose annotations say what a file may hold. Nothing else gets through."""

import dataclasses
import json
import math
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any, int], Any]

MAX_DEPTH = 64


class Malformed(ValueError):
    """What a file holds is not what the format allows. The message gains its place on the way up."""


@contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise Malformed(f"{place}: {error}") from None


def shown(value: object) -> str:
    """A value from a file, made short and safe to print."""
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else f"{value!a:.80}"


def encode(record: object) -> bytes:
    """A record as JSON. Fields at their default are left out, and each item of a top-level list has its own line."""

    def line(value: object) -> str:
        return json.dumps(value, default=_fields, allow_nan=False, separators=(",", ":"))

    def lines(value: object) -> str:
        is_table = isinstance(value, list) and value and dataclasses.is_dataclass(value[0])
        return "[\n" + ",\n".join(map(line, value)) + "\n]" if is_table else line(value)  # type: ignore[call-overload]

    return ("{\n" + ",\n".join(f'"{key}": {lines(value)}' for key, value in _fields(record).items()) + "\n}\n").encode()


def _fields(record: Any) -> dict[str, object]:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != _default(field)}


def _default(field: dataclasses.Field) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def parse(content: bytes) -> Any:
    try:
        return json.loads(content.decode())
    except RecursionError:
        raise Malformed(f"it is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise Malformed(f"it is not JSON ({error})") from None


def decode(value: object, kind: type[T], *, skip_unknown: bool = False) -> T:
    """The record of type `kind` that parsed JSON stands for."""
    return _reader(kind, skip_unknown)(value, 0)  # type: ignore[arg-type]


def is_number(value: object) -> bool:
    """Whether `value` is an int64 or a finite float."""
    return -(2**63) <= value < 2**63 if type(value) is int else type(value) is float and math.isfinite(value)


def _json_types(kind: Any) -> tuple[type, ...]:
    if dataclasses.is_dataclass(kind):
        return (dict,)
    origin = typing.get_origin(kind) or kind
    return {tuple: (list,), float: (float, int)}.get(origin, (origin,))


@cache
def _reader(kind: Any, skip_unknown: bool) -> _Reader:
    """A function that checks a value against an annotation. A graph has thousands of records, so it is built once."""
    if kind is Any:
        return lambda value, depth: value
    options = typing.get_args(kind) if typing.get_origin(kind) in (UnionType, typing.Union) else (kind,)
    readers = {found: _contents(option, skip_unknown) for option in options for found in _json_types(option)}
    expected = " or ".join("null" if found is NoneType else found.__name__ for found in readers)

    def read(value: Any, depth: int) -> Any:
        if type(value) not in readers:
            raise Malformed(f"expected {expected}, found {shown(value)}")
        if depth > MAX_DEPTH:
            raise Malformed(f"it is nested more than {MAX_DEPTH} deep")
        return readers[type(value)](value, depth + 1)

    return read


def _contents(kind: Any, skip_unknown: bool) -> _Reader:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)

    def item(key: object, part: Any, value: Any, depth: int) -> Any:
        try:
            return _reader(part, skip_unknown)(value, depth)
        except Malformed as error:
            raise Malformed(f"[{shown(key)}]{'' if str(error)[0] == '[' else ': '}{error}") from None

    def as_list(value: list, depth: int) -> list:
        return [item(index, parts[0], entry, depth) for index, entry in enumerate(value)]

    def as_dict(value: dict, depth: int) -> dict:
        return {key: item(key, parts[1], entry, depth) for key, entry in value.items()}

    def as_tuple(value: list, depth: int) -> tuple:
        if parts[-1] is not ... and len(value) != len(parts):
            raise Malformed(f"expected {len(parts)} items, found {len(value)}")
        return tuple(as_list(value, depth))

    def as_record(value: dict, depth: int) -> object:
        hints, required = _layout(kind)
        if not skip_unknown and (unknown := value.keys() - hints.keys()):
            raise Malformed(f"the field {shown(min(unknown))} is unknown")
        if missing := required - value.keys():
            raise Malformed(f"the field {min(missing)!r} is missing")
        return kind(**{key: item(key, hints[key], entry, depth) for key, entry in value.items() if key in hints})

    def as_scalar(value: Any, depth: int) -> Any:
        if type(value) in (int, float) and not is_number(value):
            raise Malformed(f"the number {shown(value)} is out of range")
        return value

    containers: dict[object, _Reader] = {list: as_list, dict: as_dict, tuple: as_tuple}
    return as_record if dataclasses.is_dataclass(kind) else containers.get(origin, as_scalar)


@cache
def _layout(kind: type) -> tuple[dict[str, Any], frozenset[str]]:
    required = (field.name for field in dataclasses.fields(kind) if _default(field) is dataclasses.MISSING)
    return typing.get_type_hints(kind), frozenset(required)
