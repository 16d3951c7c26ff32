"""The encoding "table": each code is an index into a table of unevenly spaced levels, as in NF4."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from qcompile.ir.encodings.base import EncodingError, PackedWeight, Tensors, TensorTypes
from qcompile.ir.encodings.grouped import LookupEncoding
from qcompile.ir.encodings.levels import IQ4


@dataclass(frozen=True)
class TableEncoding(LookupEncoding):
    name = "table"
    shared = ("table",)

    # The values of the tensor "table", so that two weights' tables can be compared without reading either weight.
    levels: tuple[float, ...] = field(default=(), kw_only=True, repr=False)

    def tensor_types(self) -> TensorTypes:
        return super().tensor_types() | {"table": ((2**self.bits,), torch.float32)}

    @classmethod
    def from_stored(
        cls, rows: int, columns: int, settings: Mapping[str, int], dtypes: Mapping[str, torch.dtype], shared: Tensors
    ) -> Self:
        encoding, table = super().from_stored(rows, columns, settings, dtypes, shared), shared["table"]
        if (table.shape, table.dtype) != encoding.tensor_types()["table"]:
            raise EncodingError(f"its table does not hold {2**encoding.bits} levels in float32")
        return replace(encoding, levels=tuple(table.tolist()))

    def with_codes(self, packed: Tensor, scales: Tensor, zeros: Tensor | None = None, **shared: Tensor) -> PackedWeight:
        shared = shared or {"table": packed.new_tensor(self.levels, dtype=torch.float32)}
        return super().with_codes(packed, scales, zeros, **shared)

    def dequantize(self, tensors: Tensors) -> Tensor:
        codes, scales, zeros = self.unpack(tensors)
        return self.scaled(tensors["table"][codes.int()], scales, zeros)

    def describe(self) -> str:
        return "IQ4_NL" if (self.levels, self.group_size) == (IQ4, 32) else f"W{self.bits} g{self.group_size} table"

    def stacking_key(self) -> Hashable:
        return replace(self, rows=0)  # which includes the levels
