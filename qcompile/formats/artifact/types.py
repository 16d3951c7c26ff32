"""Tensor types in a file. A dynamic size keeps only its identity: sizes that were equal get the same name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import sympy

from qcompile.formats.artifact.records import Malformed, shown
from qcompile.formats.artifact.vocabulary import DTYPES, lookup, name_in
from qcompile.ir.program import Size, TensorType

MAX_RANK = 64

_SIZE_NAME = re.compile(r"s(0|[1-9][0-9]{0,6})")


@dataclass(frozen=True)
class TypeRecord:
    dtype: str
    shape: list[int | str]


@dataclass
class SizeNames:
    """Names dynamic sizes s0, s1 and so on, in the order that they come."""

    _names: dict[Size, str] = field(default_factory=dict)
    _by_text: dict[str, str] = field(default_factory=dict)

    def of(self, size: Size) -> str:
        """The name of an expression, or of an axis, which the signature knows by its expression's text."""
        if size not in self._names:
            self._names[size] = self._by_text.setdefault(str(size), f"s{len(self._by_text)}")
        return self._names[size]

    def record(self, type: TensorType) -> TypeRecord:
        shape = [int(size) if _is_fixed(size) else self.of(size) for size in type.shape]
        return TypeRecord(name_in(DTYPES, type.dtype), shape)  # type: ignore[arg-type]


def _is_fixed(size: Size) -> bool:
    return isinstance(size, int | sympy.Integer)


def decode_type(record: TypeRecord) -> TensorType:
    return TensorType(decode_shape(record.shape), lookup(DTYPES, record.dtype, "dtype"))


def decode_shape(shape: Sequence[int | str]) -> tuple[Size, ...]:
    if len(shape) > MAX_RANK:
        raise Malformed(f"a tensor has {len(shape)} axes, over the limit of {MAX_RANK}")
    return tuple(map(_size, shape))


@lru_cache(maxsize=1024)
def _size(size: int | str) -> Size:
    if isinstance(size, int) and size >= 0:
        return size
    if isinstance(size, str) and _SIZE_NAME.fullmatch(size):
        return sympy.Symbol(size, integer=True, positive=True)
    raise Malformed(f"{shown(size)} is not a size")
