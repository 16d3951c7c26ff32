"""The encodings whose scales are codes too: "nvfp4", "mxfp4", and GGUF's "k" and "iq4_xs".

A group's scale is `unit * scale_levels[scale code]`, and its offset, if it has one, is `offset unit * offset code`.
All the groups of a *block* share their units.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from qcompile.ir.encodings.base import EncodingError, PackedWeight, Tensors, TensorTypes
from qcompile.ir.encodings.bits import pack_bits, packed_bytes, unpack_bits
from qcompile.ir.encodings.grouped import LookupEncoding, Zero
from qcompile.ir.encodings.levels import E2M1, E4M3, E8M0, IQ4, Table, look_up

SUPER_BLOCK = 256  # columns of GGUF's K-quants and IQ4_XS


@dataclass(frozen=True)
class BlockEncoding(LookupEncoding):
    """Stores packed `codes`, `scale_codes` and `offset_codes`, and `units` and `offset_units` in `scale_dtype`."""

    setting_names = ("bits",)
    group_sizes: ClassVar[Mapping[int, int]]  # for each width that it has
    offset_widths: ClassVar[tuple[int, ...]] = ()
    unit_dtype: ClassVar[torch.dtype] = torch.float16

    @classmethod
    def of(cls, rows: int, columns: int, bits: int = 4) -> Self:
        if bits not in cls.group_sizes:
            raise EncodingError(f"the encoding {cls.name!r} does not have {bits} bits")
        zero = Zero.OFFSET if bits in cls.offset_widths else Zero.IMPLIED
        encoding = cls(rows, columns, bits, min(cls.group_sizes[bits], columns), zero, cls.unit_dtype)
        if encoding.block and columns % encoding.block:
            raise EncodingError(f"blocks of {encoding.block} do not tile {columns} columns")
        return encoding

    @classmethod
    def from_stored(
        cls, rows: int, columns: int, settings: Mapping[str, int], dtypes: Mapping[str, torch.dtype], shared: Tensors
    ) -> Self:
        return cls.of(rows, columns, settings["bits"])

    @property
    @abstractmethod
    def scale_levels(self) -> Table:
        """The value of each scale code, in units."""

    @property
    def scale_bits(self) -> int:
        """The bits of a scale code, and of an offset code."""
        return len(self.scale_levels).bit_length() - 1

    @property
    def block(self) -> int | None:
        """The columns that share a unit. `None` if there are no units."""
        return SUPER_BLOCK

    def tensor_types(self) -> TensorTypes:
        codes = (self.rows, packed_bytes(self.groups, self.scale_bits)), torch.uint8
        types = {"codes": super().tensor_types()["codes"], "scale_codes": codes}
        if self.block:
            types["units"] = (self.rows, self.columns // self.block), self.scale_dtype
        return types | ({"offset_codes": codes, "offset_units": types["units"]} if self.zero is Zero.OFFSET else {})

    def from_fields(self, fields: Tensors) -> PackedWeight:
        """Make a weight from its tensors, given with one element for each code."""
        tensors = {}
        for name, (_, dtype) in self.tensor_types().items():
            bits = self.bits if name == "codes" else self.scale_bits
            tensors[name] = (
                pack_bits(fields[name], bits) if dtype == torch.uint8 else fields[name].to(dtype).contiguous()
            )
        return PackedWeight(self, tensors)

    def fields(self, tensors: Tensors) -> dict[str, Tensor]:
        """The inverse of `from_fields`."""
        sizes = dict.fromkeys(("scale_codes", "offset_codes"), (self.scale_bits, self.groups))
        sizes["codes"] = self.bits, self.columns
        return {name: unpack_bits(x, *sizes[name]) if name in sizes else x for name, x in tensors.items()}

    def per_group(self, units: Tensor) -> Tensor:
        """Repeat each block's unit for its groups, in float32."""
        return units.float().repeat_interleave(self.groups // units.shape[1], 1)

    def unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        fields = self.fields(tensors)
        scales = look_up(self.scale_levels, fields["scale_codes"])
        scales = scales * self.per_group(fields["units"]) if self.block else scales
        if self.zero is Zero.OFFSET:
            return fields["codes"], scales, fields["offset_codes"] * self.per_group(fields["offset_units"])
        return fields["codes"], scales, torch.full_like(scales, self.implied_zero)

    def describe(self) -> str:
        return self.name.upper()


class Nvfp4Encoding(BlockEncoding):
    """FP4 with an FP8 scale for each 16 columns. The tensor's one float32 unit is stored with each row."""

    name = "nvfp4"
    group_sizes: ClassVar = {4: 16}
    unit_dtype = torch.float32
    levels, scale_levels = E2M1, E4M3

    @property
    def block(self) -> int:
        return self.columns


class Mxfp4Encoding(BlockEncoding):
    """FP4 with a power of two for each 32 columns."""

    name = "mxfp4"
    group_sizes: ClassVar = {4: 32}
    levels, scale_levels, block = E2M1, E8M0, None


def _integers(bits: int, *, signed: bool) -> Table:
    return tuple(float(code - signed * 2 ** (bits - 1)) for code in range(2**bits))


class KQuantEncoding(BlockEncoding):
    """Q2_K to Q6_K. Those of 3 and 6 bits have no offsets, and their levels and scales are centred on zero."""

    name = "k"
    group_sizes: ClassVar = {2: 16, 3: 16, 4: 32, 5: 32, 6: 16}
    offset_widths = (2, 4, 5)

    @property
    def levels(self) -> Table:
        return _integers(self.bits, signed=False)

    @property
    def implied_zero(self) -> float:
        return float(2 ** (self.bits - 1))

    @property
    def scale_levels(self) -> Table:
        return _integers({2: 4, 6: 8}.get(self.bits, 6), signed=self.zero is Zero.IMPLIED)

    def describe(self) -> str:
        return f"Q{self.bits}_K"


class Iq4Encoding(BlockEncoding):
    """IQ4_XS. IQ4_NL has the same levels and plain scales, so it is a `TableEncoding`."""

    name = "iq4_xs"
    group_sizes: ClassVar = {4: 32}
    levels, scale_levels = IQ4, _integers(6, signed=True)
