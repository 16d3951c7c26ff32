"""The rounding of activations and of the KV cache at run time. Every kernel does this arithmetic, in this order."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.encodings.levels import E4M3_MAX

LEAST = 1e-35
"""The floor under a group's range, which makes a group of zeros give zeros."""


class Rounding(NamedTuple):
    """Symmetric rounding to `bits` bits. Each `group_size` channels share a step: their largest `|x|` over `reach`.

    The codes are integers, except at FP8's reach of 448, which no integer has. They are then E4M3 floats.
    """

    bits: int
    group_size: int  # at most the width; the last group of a row may be short
    reach: float

    @classmethod
    def of(cls, bits: int, group_size: int | None, width: int) -> Self:
        """Make the rounding for rows of `width`. At 4 bits it clips for a finer step, and more so in longer groups."""
        length = min(group_size or width, width)
        clipped = max(0, round(math.log2(length) / 3) - 1) if bits <= 4 else 0
        return cls(bits, length, 2.0 ** (bits - 1) - 1 + clipped)  # an integer, or the largest value would be a tie

    @classmethod
    def fp8(cls, group_size: int | None, width: int) -> Self:
        """Make the rounding to FP8 for rows of `width`."""
        return cls(8, min(group_size or width, width), E4M3_MAX)

    @property
    def is_fp8(self) -> bool:
        return (self.bits, self.reach) == (8, E4M3_MAX)

    def describe(self, width: int) -> str:
        """A short description for the report, such as "A8 per-token" or "A-FP8 g128"."""
        groups = f"g{self.group_size}" if self.group_size < width else "per-token"
        return f"A{'-FP8' if self.is_fp8 else self.bits} {groups}"

    @property
    def top(self) -> int:
        """The largest integer code. The least is `-top - 1`."""
        return 2 ** (self.bits - 1) - 1

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        rest = -width % self.group_size
        groups = (F.pad(x, (0, rest)) if rest else x).unflatten(-1, (-1, self.group_size))
        largest = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST)
        factor = torch.full_like(largest, self.reach) / largest  # `reach / largest` would multiply by a reciprocal
        scaled = groups * factor
        codes = nearest_fp8(scaled) if self.is_fp8 else nearest(scaled.clamp(-self.top - 1, self.top))
        return (codes * (largest / self.reach)).flatten(-2)[..., :width]


def nearest(x: Tensor) -> Tensor:
    """Round to the nearest integer, ties to even, with a straight-through gradient."""
    return straight_through(x, x.detach().round())


def nearest_fp8(x: Tensor) -> Tensor:
    """Round values of at most 448 to E4M3, ties to even. It takes no FP8 type, which most devices lack."""
    power = (x.detach().float().view(torch.int32) & 0x7F800000).view(torch.float32)  # of two, at or below |x|
    step = power.clamp(min=2**-6) / 8
    return nearest(x / step) * step


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Return `value`, with the gradient of `x`."""
    return value + (x - x.detach()) if x.requires_grad else value


def cache_codes(x: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize each row of `x` as `low + codes * step`, where `low` and `step` are values that bfloat16 holds."""

    def stored(value: Tensor) -> Tensor:  # on the bits, since Inductor drops a cast to bfloat16 and back
        word = value.detach().float().view(torch.int32)
        short = ((word + 0x7FFF + (word >> 16 & 1)) & -0x10000).view(torch.float32).to(value.dtype)
        return straight_through(value, short.where(~value.isnan(), value.detach()))

    top = 2**bits - 1
    low = stored(x.amin(-1, keepdim=True))
    step = stored(((x.amax(-1, keepdim=True) - low) / top).clamp(min=LEAST))
    return nearest(((x - low) / step).clamp(0, top)), low, step
