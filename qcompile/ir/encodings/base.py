"""`Encoding` says how a quantized matrix is stored, and `PackedWeight` is an encoding with its tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
TensorTypes = dict[str, tuple[tuple[int, ...], torch.dtype]]  # a shape and a dtype for each name

ENCODINGS: dict[str, type["Encoding"]] = {}
"""Every subclass of `Encoding` that has a `name`."""


class EncodingError(ValueError):
    """Settings or tensors that an encoding cannot have."""


@dataclass(frozen=True)
class Encoding(ABC):
    """How one `[rows, columns]` matrix is stored. It holds no tensors, and is the weight's part of a kernel spec.

    Each stored tensor has the matrix's rows as its first axis, except those named in `shared`.
    """

    name: ClassVar[str]  # in artifacts and messages
    setting_names: ClassVar[tuple[str, ...]] = ()  # the integer fields that an artifact records
    shared: ClassVar[tuple[str, ...]] = ()  # the small tensors that all rows use

    rows: int
    columns: int

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and ENCODINGS.setdefault(cls.name, cls) is not cls:
            raise TypeError(f"There is already an encoding named {cls.name!r}.")

    @abstractmethod
    def tensor_types(self) -> TensorTypes:
        """The shape and dtype of each stored tensor. Kernels rely on them, so a loaded artifact is checked too."""

    @abstractmethod
    def dequantize(self, tensors: Tensors) -> Tensor:
        """Return the matrix in float32. Every kernel must match this definition."""

    @abstractmethod
    def describe(self) -> str:
        """A short description for the report, such as "W4 g64 asym"."""

    @classmethod
    def from_stored(
        cls, rows: int, columns: int, settings: Mapping[str, int], dtypes: Mapping[str, torch.dtype], shared: Tensors
    ) -> Self:
        """Rebuild an encoding from its `settings`, its tensors' dtypes and its shared tensors.

        They may come from a file, so an override raises `EncodingError` for any that it cannot have.
        """
        return cls(rows, columns, **settings)

    @property
    def settings(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.setting_names}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensor_types().values())

    def stacking_key(self) -> Hashable | None:
        """A key that is equal for weights that can be stacked. `None` forbids it, as shared tensors may differ."""
        return None if self.shared else replace(self, rows=0)

    def holding(self, tensors: Tensors) -> "PackedWeight":
        """Make a weight of this shape and these settings from `tensors`, whose dtypes may be wider than planned."""
        dtypes, shared = {name: x.dtype for name, x in tensors.items()}, {name: tensors[name] for name in self.shared}
        return PackedWeight(self.from_stored(self.rows, self.columns, self.settings, dtypes, shared), tensors)

    def select(self, tensors: Tensors, rows: slice | Tensor) -> "PackedWeight":
        """Select or reorder rows. An encoding whose tensors have a row for each block of rows overrides this."""
        selected = {name: x[rows] for name, x in tensors.items() if name not in self.shared}
        return PackedWeight(replace(self, rows=len(next(iter(selected.values())))), {**tensors, **selected})

    def stack(self, parts: Sequence["PackedWeight"]) -> "PackedWeight":
        """Concatenate `parts` along their rows. Tensors of different dtypes are promoted to the widest."""
        first = parts[0].tensors
        if not all(torch.equal(part.tensors[name], first[name]) for part in parts[1:] for name in self.shared):
            raise EncodingError(f"weights that differ in their {' or '.join(self.shared)} cannot be stacked")
        joined = {name: torch.cat([part.tensors[name] for part in parts]) for name in first if name not in self.shared}
        return replace(self, rows=sum(part.encoding.rows for part in parts)).holding({**first, **joined})


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A quantized matrix: an encoding and its tensors, in a layout that is the same for every device."""

    encoding: Encoding
    tensors: Tensors  # those of `encoding.tensor_types()`

    def dequantize(self) -> Tensor:
        return self.encoding.dequantize(self.tensors)

    def __getitem__(self, rows: slice | Tensor) -> "PackedWeight":
        return self.encoding.select(self.tensors, rows)

    def chunks(self, count: int) -> list["PackedWeight"]:
        """Split into `count` views with equally many rows."""
        rows = self.encoding.rows // count
        return [self[index * rows : (index + 1) * rows] for index in range(count)]

    def to(self, device: torch.device | str) -> Self:
        return self.with_tensors(**{name: x.to(device) for name, x in self.tensors.items()})

    def with_tensors(self, **tensors: Tensor) -> Self:
        """Replace some tensors by others of the same type."""
        return replace(self, tensors={**self.tensors, **tensors})
