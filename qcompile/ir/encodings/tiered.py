"""The encoding "tiered", for an embedding table or a head: centred, rotated, and with more bits for some rows.

A row is `hadamard(high + low, BLOCK) * column_scales + mean`. `high` is a symmetric "int" matrix. Each *likely* row has
`low_bits` more bits below each of its codes, which `low` holds in fractions of that row's steps. It is 0 elsewhere.
No generator has a kernel for this encoding: `passes/expand_tables.py` runs `high` and `low` as two "int" weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.encodings.base import Encoding, EncodingError, PackedWeight, Tensors, TensorTypes
from qcompile.ir.encodings.grouped import Zero
from qcompile.ir.encodings.integer import IntEncoding
from qcompile.ir.hadamard import hadamard

BLOCK = 64  # of the Hadamard transform


@dataclass(frozen=True)
class TieredEncoding(Encoding):
    """Stores `high`'s `codes` and `scales`, the likely rows' `low_codes` in order, and a flag `likely` for each row."""

    name = "tiered"
    setting_names = ("bits", "group_size", "low_bits")
    shared = ("likely", "mean", "column_scales")  # `likely` is cut by rows, but `from_stored` must count it

    bits: int
    group_size: int
    low_bits: int
    likely_rows: int

    @property
    def high(self) -> IntEncoding:
        return IntEncoding(self.rows, self.columns, self.bits, self.group_size, Zero.IMPLIED)

    @property
    def low(self) -> IntEncoding:
        """It has a row for each likely one, and then a row of zeros, which stands for all the others."""
        return IntEncoding(self.likely_rows + 1, self.columns, self.low_bits, self.group_size, Zero.INTEGER)

    def tensor_types(self) -> TensorTypes:
        vector = (self.columns,), torch.float32
        low_codes = replace(self.low, rows=self.likely_rows).tensor_types()["codes"]
        own = {"low_codes": low_codes, "likely": ((self.rows,), torch.uint8), "mean": vector, "column_scales": vector}
        return self.high.tensor_types() | own

    @classmethod
    def from_stored(
        cls, rows: int, columns: int, settings: Mapping[str, int], dtypes: Mapping[str, torch.dtype], shared: Tensors
    ) -> Self:
        bits, group_size, low_bits = (settings[name] for name in cls.setting_names)
        if not (bits >= 2 and low_bits >= 1 and bits + low_bits <= 8 and 1 <= group_size <= columns):
            raise EncodingError(
                f"a table of {columns} columns cannot have {bits} + {low_bits} bits in groups of {group_size}"
            )
        likely, mean, scales = (shared[name] for name in cls.shared)
        if likely.dtype != torch.uint8 or (flags := likely.cpu().numpy()).max(initial=0) > 1:
            raise EncodingError("its flags for the likely rows are not all bytes of 0 or 1")
        if not all(x.dtype == torch.float32 and x.isfinite().all() for x in (mean, scales)) or not scales.all():
            raise EncodingError("its mean and its column scales are not finite float32s, or a scale is 0")
        return cls(rows, columns, bits, group_size, low_bits, int(flags.sum()))

    def high_part(self, tensors: Tensors) -> PackedWeight:
        return PackedWeight(self.high, {name: tensors[name] for name in self.high.tensor_types()})

    def low_part(self, tensors: Tensors) -> PackedWeight:
        steps = F.pad(tensors["scales"][tensors["likely"].bool()] / 2**self.low_bits, (0, 0, 0, 1), value=1.0)
        return self.low.with_codes(F.pad(tensors["low_codes"], (0, 0, 0, 1)), steps, torch.zeros_like(steps))

    def joined(self, high: PackedWeight, low: PackedWeight, shared: Tensors) -> PackedWeight:
        """The inverse of `high_part` and `low_part`."""
        return PackedWeight(self, {**high.tensors, "low_codes": low.tensors["codes"][:-1], **shared})

    def dequantize(self, tensors: Tensors) -> Tensor:
        rows = self.high_part(tensors).dequantize()
        rows[tensors["likely"].bool()] += self.low_part(tensors).dequantize()[:-1]
        return torch.addcmul(tensors["mean"], hadamard(rows, BLOCK), tensors["column_scales"])

    def describe(self) -> str:
        share = self.likely_rows / self.rows
        return f"W{self.bits} g{self.group_size} tiered, {share:.0%} at {self.bits + self.low_bits}"

    def select(self, tensors: Tensors, rows: slice | Tensor) -> PackedWeight:
        selected = {name: tensors[name][rows] for name in ("codes", "scales", "likely")}
        places = (tensors["likely"].cumsum(0) - 1)[rows][selected["likely"].bool()]
        encoding = replace(self, rows=len(selected["codes"]), likely_rows=len(places))
        return PackedWeight(encoding, {**tensors, **selected, "low_codes": tensors["low_codes"][places]})


def to_rotated(rows: Tensor, column_scales: Tensor) -> Tensor:
    """Take rows that have no mean into the basis in which the codes are stored."""
    return hadamard(rows / column_scales, BLOCK)
