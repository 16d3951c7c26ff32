"""One layer's keys or values in torch tensors, as floats or packed."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qcompile.ir.encodings.bits import to_words, unpack_bits, word_count
from qcompile.ir.rounding import cache_codes


@dataclass(frozen=True, eq=False)
class Slots:
    data: Tensor  # [B, G, capacity, width] floats, or int32 words of densely packed codes
    grids: Tensor | None  # int32 [B, G, capacity, 1]: a bfloat16 low in the low half, and the step in the high half
    width: int
    bits: int  # or 0 for floats

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], bits: int, dtype: torch.dtype, device: torch.device) -> Self:
        *slots, width = shape
        if not bits:
            return cls(torch.empty(shape, dtype=dtype, device=device), None, width, bits)
        words = torch.empty(*slots, word_count(width, bits), dtype=torch.int32, device=device)
        return cls(words, words.new_empty(*slots, 1), width, bits)

    def write(self, slots: slice, x: Tensor) -> None:
        if self.grids is None:
            self.data[:, :, slots] = x
            return
        codes, low, step = cache_codes(x.float(), self.bits)
        self.data[:, :, slots] = to_words(codes, self.bits)
        self.grids[:, :, slots] = torch.cat([low, step], -1).bfloat16().contiguous().view(torch.int32)

    def read(self, slots: slice) -> Tensor:
        if self.grids is None:
            return self.data[:, :, slots]
        low, step = self.grids.view(torch.bfloat16)[:, :, slots].float().chunk(2, -1)
        return low + unpack_bits(self.data.view(torch.uint8)[:, :, slots], self.bits, self.width) * step
