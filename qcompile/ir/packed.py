"""The one stored weight: `w = scale * (table[u] - zero)`, with the codes `u` packed densely and for no one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

_PARTS = ("codes", "scales", "zeros", "table")


def packed_bytes(count: int, bits: int) -> int:
    """The bytes that `count` densely packed codes take."""
    return (count * bits + 7) // 8


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Codes `[..., count]` to bytes. Code `i` takes bits `[i * bits, (i + 1) * bits)` of a low-bit-first stream."""
    count = codes.shape[-1]
    # Eight codes fill exactly `bits` bytes, so each of the eight has a fixed byte and shift.
    octets = F.pad(codes.to(torch.uint8), (0, -count % 8)).unflatten(-1, (-1, 8))
    packed = octets.new_zeros(*octets.shape[:-1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= octets[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= octets[..., index] >> (8 - shift)
    return packed.flatten(-2)[..., : packed_bytes(count, bits)].contiguous()


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack_bits`: uint8 codes `[..., count]`."""
    if bits == 8:
        return packed[..., :count]
    runs = F.pad(packed, (0, -packed.shape[-1] % bits)).unflatten(-1, (-1, bits))
    codes = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code = code | (runs[..., byte + 1] << (8 - shift))
        codes.append(code)
    return torch.stack(codes, -1).flatten(-2)[..., :count] & (2**bits - 1)


class Zero(Enum):
    """How a weight stores its zero points."""

    IMPLIED = "implied"  # none is stored: see `WeightFormat.implied_zero`
    INTEGER = "integer"  # codes of the weight's own bit width, packed like them
    FLOAT = "float"  # in the scales' type


@dataclass(frozen=True)
class WeightFormat:
    """All that a kernel must know of a packed weight, short of its values."""

    rows: int  # N
    columns: int  # K
    bits: int
    group_size: int  # at most K; the last group of a row may be short
    zero: Zero = Zero.INTEGER
    scale_dtype: torch.dtype = torch.float16  # float16, bfloat16 or float32
    table: bool = False

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    @property
    def implied_zero(self) -> float:
        """The zero point under `Zero.IMPLIED`. At one bit it lies between the codes, for a level on each side."""
        if self.table:
            return 0.0
        return 0.5 if self.bits == 1 else float(2 ** (self.bits - 1))

    @property
    def nbytes(self) -> int:
        scales = self.groups * self.scale_dtype.itemsize
        zeros = {Zero.IMPLIED: 0, Zero.INTEGER: packed_bytes(self.groups, self.bits), Zero.FLOAT: scales}[self.zero]
        table = 4 * 2**self.bits if self.table else 0
        return self.rows * (packed_bytes(self.columns, self.bits) + scales + zeros) + table


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A quantized `[N, K]` matrix with `G` groups a row."""

    codes: Tensor  # uint8 [N, packed_bytes(K, bits)]
    scales: Tensor  # [N, G]; may be negative
    zeros: Tensor | None  # uint8 [N, packed_bytes(G, bits)], or [N, G] in the scales' type
    table: Tensor | None  # float32 [2 ** bits], for codes that are not evenly spaced
    bits: int
    group_size: int
    columns: int

    @classmethod
    def pack(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        bits: int,
        group_size: int,
        table: Tensor | None = None,
    ) -> Self:
        """From codes `[N, K]`, and scales and zeros `[N, G]`. The zeros' dtype says if they are integer or float."""
        if zeros is not None:
            zeros = zeros.to(scales.dtype).contiguous() if zeros.is_floating_point() else pack_bits(zeros, bits)
        columns = codes.shape[1]
        return cls(pack_bits(codes, bits), scales.contiguous(), zeros, table, bits, min(group_size, columns), columns)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor | None], bits: int, group_size: int, columns: int) -> Self:
        """The inverse of `tensors`."""
        codes, scales, zeros, table = tensors
        assert codes is not None and scales is not None
        return cls(codes, scales, zeros, table, bits, group_size, columns)

    @classmethod
    def from_parts(cls, parts: Mapping[str, Tensor], bits: int, group_size: int, columns: int) -> Self:
        """The inverse of `parts`."""
        return cls.from_tensors(list(map(parts.get, _PARTS)), bits, group_size, columns)

    def tensors(self) -> list[Tensor | None]:
        """The form in which ops take a packed weight."""
        return [self.codes, self.scales, self.zeros, self.table]

    def parts(self) -> dict[str, Tensor]:
        """The form in which files hold it: the tensors that it has, by name."""
        return {part: x for part, x in zip(_PARTS, self.tensors(), strict=True) if x is not None}

    @property
    def format(self) -> WeightFormat:
        zero = Zero.IMPLIED if self.zeros is None else Zero.FLOAT if self.zeros.is_floating_point() else Zero.INTEGER
        rows, has_table = self.codes.shape[0], self.table is not None
        return WeightFormat(rows, self.columns, self.bits, self.group_size, zero, self.scales.dtype, has_table)

    def unpacked_codes(self) -> Tensor:
        """uint8 `[N, K]`."""
        return unpack_bits(self.codes, self.bits, self.columns)

    def zero_points(self) -> Tensor:
        """float32 `[N, G]`, however they are stored."""
        if self.zeros is None:
            return torch.full_like(self.scales, self.format.implied_zero, dtype=torch.float32)
        if self.zeros.is_floating_point():
            return self.zeros.float()
        return unpack_bits(self.zeros, self.bits, self.scales.shape[1]).float()

    def dequantize(self) -> Tensor:
        """float32 `[N, K]`."""
        codes = self.unpacked_codes()
        levels = codes.float() if self.table is None else self.table[codes.int()]
        groups = F.pad(levels, (0, -self.columns % self.group_size)).unflatten(1, (-1, self.group_size))
        values = (groups - self.zero_points()[..., None]) * self.scales.float()[..., None]
        return values.flatten(1)[:, : self.columns]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Select or reorder rows."""
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def chunks(self, count: int) -> list[Self]:
        """Views of `count` equal runs of rows."""
        rows = len(self.codes) // count
        return [self[index * rows : (index + 1) * rows] for index in range(count)]

    def to(self, device: torch.device | str) -> Self:
        moved = [None if tensor is None else tensor.to(device) for tensor in self.tensors()]
        return self.from_tensors(moved, self.bits, self.group_size, self.columns)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Stack weights whose formats differ only in their rows, or in their scales' type, which is then widened."""
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=torch.cat(zeros) if zeros else None,
        )
