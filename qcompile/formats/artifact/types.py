"""Read and write tensor types. A dynamic size is stored only as a name, and equal sizes have the same name."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Annotated

from msgspec import Meta

from qcompile.formats.artifact.records import Record
from qcompile.formats.artifact.vocabulary import DTYPES, lookup, name_in
from qcompile.ir.program import Size, TensorType
from qcompile.ir.sizes import NamedSize

Count = Annotated[int, Meta(ge=0)]
SizeName = Annotated[str, Meta(pattern=r"^s(0|[1-9][0-9]{0,6})\Z")]
RANK_LIMIT = Meta(max_length=64)


class TypeRecord(Record):
    dtype: str
    shape: Annotated[list[Count | SizeName], RANK_LIMIT]


@dataclass
class SizeNames:
    """Names dynamic sizes s0, s1 and so on, in order of first use."""

    _names: dict[Size, str] = field(default_factory=dict)
    _by_text: dict[str, str] = field(default_factory=dict)

    def of(self, size: Size) -> str:
        """Name a sympy expression. Its text, which is what an `Axis` holds, gets the same name."""
        if size not in self._names:
            self._names[size] = self._by_text.setdefault(str(size), f"s{len(self._by_text)}")
        return self._names[size]

    def record(self, type: TensorType) -> TypeRecord:
        shape = [int(size) if isinstance(size, Integral) else self.of(size) for size in type.shape]
        return TypeRecord(name_in(DTYPES, type.dtype), shape)  # type: ignore[arg-type]


def decode_type(record: TypeRecord) -> TensorType:
    shape = (size if isinstance(size, int) else NamedSize(size) for size in record.shape)
    return TensorType(tuple(shape), lookup(DTYPES, record.dtype, "dtype"))
