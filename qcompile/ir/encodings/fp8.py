"""The encoding "fp8": each code is an E4M3 float, with a scale for each tensor, row or block."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from qcompile.ir.encodings.base import EncodingError, Tensors
from qcompile.ir.encodings.grouped import LookupEncoding, Zero
from qcompile.ir.encodings.levels import E4M3


@dataclass(frozen=True)
class Fp8Encoding(LookupEncoding):
    """Every row stores its scales, even where they repeat, so that rows can be selected and stacked freely.

    `group_rows` says how many consecutive rows had equal scales when the weight was made, or 0 for all of them. It
    tells an export which layout to write, and no kernel relies on it.
    """

    name = "fp8"
    setting_names = ("bits", "group_size", "group_rows")
    levels = E4M3

    group_rows: int = field(default=1, kw_only=True)

    @classmethod
    def of(cls, rows: int, columns: int, group_size: int | None, group_rows: int, scale_dtype: torch.dtype) -> Self:
        width = min(group_size or columns, columns)
        return cls(rows, columns, 8, width, Zero.IMPLIED, scale_dtype, group_rows=group_rows)

    @classmethod
    def from_stored(
        cls, rows: int, columns: int, settings: Mapping[str, int], dtypes: Mapping[str, torch.dtype], shared: Tensors
    ) -> Self:
        encoding = super().from_stored(rows, columns, settings, dtypes, shared)
        if encoding.bits != 8 or encoding.zero is not Zero.IMPLIED or settings["group_rows"] < 0:
            raise EncodingError("FP8 has 8 bits, no zero points, and no negative group_rows")
        return replace(encoding, group_rows=settings["group_rows"])

    def describe(self) -> str:
        if self.group_rows > 1:
            return f"FP8 {self.group_rows}x{self.group_size}"
        return f"FP8 g{self.group_size}" if self.groups > 1 else "FP8 per-row" if self.group_rows else "FP8 per-tensor"
