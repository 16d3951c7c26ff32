"""The encoding "trellis": trellis-coded quantization (Marcellin and Fischer), on Ungerboeck's code of 8 states.

A code of `b` bits chooses among `2 ** (b + 1)` levels. Its lowest bit is a *path bit* `u`, and the others are *free*.
Along a row run `STRIDE` interleaved *chains*: column `c` follows column `c - STRIDE`. The last four path bits of a
chain give two parities, `z1` and `z0`, and the level is `levels[4 * free + 2 * z1 + z0]`. A Viterbi search finds the
nearest codes, and no search is needed to decode them.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.encodings.base import EncodingError, PackedWeight, Tensors
from qcompile.ir.encodings.grouped import GroupedEncoding, Zero
from qcompile.ir.encodings.integer import IntEncoding


class _Table(NamedTuple):
    level_bits: int
    spread: float
    upper: tuple[int, ...]  # the upper half of the levels, less `2 ** (level_bits - 1)`. The lower half mirrors it


# These are part of the artifact format. Each came from a descent over integer tables, scored by a Viterbi search on
# Gaussian samples. Levels have few bits so that AVX2 can sum several products in 16 bits.
_TABLES = {
    2: _Table(4, 2.42, (0, 1, 2, 4)),
    3: _Table(5, 4.29, (*range(6), 7, 10)),
    4: _Table(6, 9.68, (*range(8), 9, 10, 12, 14, 16, 19, 23, 29)),
    5: _Table(7, 17.06, (*range(19), 20, 21, 23, 25, 27, 29, 31, 34, 37, 41, 45, 51, 60)),
    6: _Table(
        8, 32.55, (*range(38), 39, 40, 42, 43, 45, *range(46, 62, 2), *range(62, 78, 3), 81, 85, 90, 95, 102, 112, 127)
    ),
}


@dataclass(frozen=True)
class TrellisEncoding(GroupedEncoding):
    name = "trellis"

    BITS: ClassVar[tuple[int, ...]] = tuple(_TABLES)
    STRIDE: ClassVar[int] = 8
    TAPS: ClassVar[tuple[int, int]] = (0b1111, 0b0100)  # for z1 and z0: bit `d` takes the path bit of `d` steps earlier

    zero: Zero = Zero.IMPLIED

    def __post_init__(self) -> None:
        if self.bits not in self.BITS:
            raise EncodingError(f"a trellis has {self.BITS[0]} to {self.BITS[-1]} bits, not {self.bits}")
        if self.zero is not Zero.IMPLIED:
            raise EncodingError("a trellis has no zero points")

    @property
    def level_bits(self) -> int:
        """The bits of the largest level."""
        return _TABLES[self.bits].level_bits

    @property
    def levels(self) -> tuple[int, ...]:
        """The `2 ** (bits + 1)` unsigned levels in rising order, which are symmetric about `implied_zero`."""
        middle, upper = 2 ** (self.level_bits - 1), _TABLES[self.bits].upper
        return (*(middle - 1 - level for level in reversed(upper)), *(middle + level for level in upper))

    @property
    def implied_zero(self) -> float:
        return (2**self.level_bits - 1) / 2

    @property
    def spread(self) -> float:
        """The RMS, in the units of `levels`, of the Gaussian that they fit best. So a good scale is `rms / spread`."""
        return _TABLES[self.bits].spread

    def indices(self, codes: Tensor) -> Tensor:
        """Return each weight's index in `levels`, for uint8 `codes [N, K]`."""
        path, indices = codes & 1, codes >> 1 << 2
        for delay in range(max(self.TAPS).bit_length()):
            z1, z0 = (taps >> delay & 1 for taps in self.TAPS)
            indices ^= self._earlier(path, delay) * (2 * z1 + z0)
        return indices

    def dequantize(self, tensors: Tensors) -> Tensor:
        codes, scales, _ = self.unpack(tensors)
        centred = codes.new_tensor(self.levels, dtype=torch.float32) - self.implied_zero
        return self.scaled(centred[self.indices(codes).int()], scales)

    def describe(self) -> str:
        return f"W{self.bits} g{self.group_size} trellis"

    @property
    def widened(self) -> IntEncoding:
        """The encoding that holds the same values as plain integers, in more bits."""
        return IntEncoding(self.rows, self.columns, self.level_bits, self.group_size, Zero.FLOAT, self.scale_dtype)

    def widen(self, tensors: Tensors) -> PackedWeight:
        """Return the same matrix in `widened`."""
        codes, scales, zeros = self.unpack(tensors)
        return self.widened.pack(codes.new_tensor(self.levels)[self.indices(codes).int()], scales, zeros)

    def narrow(self, tensors: Tensors) -> PackedWeight:
        """The inverse of `widen`."""
        levels, scales, _ = self.widened.unpack(tensors)
        indices = torch.bucketize(levels, levels.new_tensor(self.levels), out_int32=True).to(torch.uint8)
        z1, z0 = indices >> 1 & 1, indices & 1
        path = z1 ^ self._earlier(z1, 1) ^ self._earlier(z0, 2)  # under `TAPS`, all the earlier path bits cancel
        return self.pack(indices >> 2 << 1 | path, scales)

    def _earlier(self, bits: Tensor, steps: int) -> Tensor:
        return F.pad(bits, (steps * self.STRIDE, 0))[:, : bits.shape[1]]
