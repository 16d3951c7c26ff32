"""The base class of encodings with a scale and zero point for each group of a row: `scale * (level - zero)`."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.encodings.base import Encoding, EncodingError, PackedWeight, Tensors, TensorTypes
from qcompile.ir.encodings.bits import pack_bits, packed_bytes, unpack_bits
from qcompile.ir.encodings.levels import Table, look_up, nearest_code


class Zero(Enum):
    """How a weight stores its zero points."""

    IMPLIED = "implied"  # none is stored: see `implied_zero`
    INTEGER = "integer"  # codes of the weight's own bit width, packed like them
    FLOAT = "float"  # in the scales' type
    OFFSET = "offset"  # in their place `offsets`, in the scales' type: a weight is `scale * level - offset`


@dataclass(frozen=True)
class GroupedEncoding(Encoding):
    """Stores densely packed `codes [N, K]`, and `scales` and `zeros` for `[N, G]` groups. Scales may be negative."""

    setting_names: ClassVar[tuple[str, ...]] = ("bits", "group_size")

    bits: int
    group_size: int  # at most K; the last group of a row may be short
    zero: Zero = Zero.INTEGER
    scale_dtype: torch.dtype = torch.float16

    @property
    @abstractmethod
    def implied_zero(self) -> float:
        """The zero point under `Zero.IMPLIED`."""

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    @property
    def _zeros(self) -> str:
        return "offsets" if self.zero is Zero.OFFSET else "zeros"

    def tensor_types(self) -> TensorTypes:
        types: TensorTypes = {
            "codes": ((self.rows, packed_bytes(self.columns, self.bits)), torch.uint8),
            "scales": ((self.rows, self.groups), self.scale_dtype),
        }
        if self.zero is not Zero.IMPLIED:
            packed = (self.rows, packed_bytes(self.groups, self.bits)), torch.uint8
            types[self._zeros] = packed if self.zero is Zero.INTEGER else types["scales"]
        return types

    @classmethod
    def from_stored(
        cls, rows: int, columns: int, settings: Mapping[str, int], dtypes: Mapping[str, torch.dtype], shared: Tensors
    ) -> Self:
        bits, group_size, scale_dtype = settings["bits"], settings["group_size"], dtypes.get("scales")
        if not (1 <= bits <= 8 and 1 <= group_size <= columns):
            raise EncodingError(f"a weight of {columns} columns cannot have {bits} bits in groups of {group_size}")
        if scale_dtype is None or scale_dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise EncodingError(f"scales cannot be {scale_dtype}")
        zero = {None: Zero.IMPLIED, torch.uint8: Zero.INTEGER}.get(dtypes.get("zeros"), Zero.FLOAT)
        return cls(rows, columns, bits, group_size, Zero.OFFSET if "offsets" in dtypes else zero, scale_dtype)

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeight:
        """Make a weight from codes `[N, K]`, and scales and zero points `[N, G]`. Implied zero points are ignored."""
        return self.with_codes(pack_bits(codes, self.bits), scales, zeros)

    def with_codes(self, packed: Tensor, scales: Tensor, zeros: Tensor | None = None, **shared: Tensor) -> PackedWeight:
        """Like `pack`, for codes that are already packed into bytes. Padding at the end of their rows is dropped.

        A caller that holds the `shared` tensors passes them, which saves a copy from the host.
        """
        tensors = {"codes": packed[:, : packed_bytes(self.columns, self.bits)], "scales": scales.to(self.scale_dtype)}
        if self.zero is not Zero.IMPLIED:
            assert zeros is not None
            is_packed = self.zero is Zero.INTEGER
            tensors[self._zeros] = pack_bits(zeros, self.bits) if is_packed else zeros.to(self.scale_dtype)
        return PackedWeight(self, {name: x.contiguous() for name, x in (tensors | shared).items()})

    def unpack(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The inverse of `pack`: uint8 codes, the scales, and float32 zero points or offsets."""
        scales, zeros = tensors["scales"], tensors.get(self._zeros)
        if zeros is None:
            zeros = torch.full_like(scales, self.implied_zero, dtype=torch.float32)
        elif self.zero is Zero.INTEGER:
            zeros = unpack_bits(zeros, self.bits, self.groups)
        return unpack_bits(tensors["codes"], self.bits, self.columns), scales, zeros.float()

    def scaled(self, levels: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        """Return `scale * (level - zero)` in float32, for `levels [N, K]`."""
        groups = F.pad(levels, (0, -self.columns % self.group_size)).unflatten(1, (-1, self.group_size))
        if zeros is not None and self.zero is Zero.OFFSET:
            groups = groups * scales.float()[..., None] - zeros[..., None]
        else:
            groups = (groups if zeros is None else groups - zeros[..., None]) * scales.float()[..., None]
        return groups.flatten(1)[:, : self.columns]


class ScalarEncoding(GroupedEncoding):
    """A code's level does not depend on its neighbours, so each value can be rounded alone."""

    @abstractmethod
    def nearest(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """Return, as floats, the code whose level is nearest to each value. Scales and zero points are left out.

        It may write its result to `out`.
        """

    @abstractmethod
    def level(self, codes: Tensor) -> Tensor:
        """Return the value that each of `codes` stands for, in the units of `nearest`."""

    def dequantize(self, tensors: Tensors) -> Tensor:
        codes, scales, zeros = self.unpack(tensors)
        return self.scaled(self.level(codes).float(), scales, zeros)


class LookupEncoding(ScalarEncoding):
    """Each code is an index into `levels`."""

    @property
    @abstractmethod
    def levels(self) -> Table:
        """The level of each code."""

    @property
    def implied_zero(self) -> float:
        return 0.0

    def nearest(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        return nearest_code(self.levels, values)

    def level(self, codes: Tensor) -> Tensor:
        return look_up(self.levels, codes)
