"""The rounding of activations and of the KV cache at run time. Every kernel does this arithmetic, in this order."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST = 1e-35
"""The floor under a group's range, which makes a group of zeros give zeros."""


class Rounding(NamedTuple):
    """Symmetric rounding to `bits` bits. Each `group_size` channels share a step: their largest `|x|` over `reach`."""

    bits: int
    group_size: int  # at most the width; the last group of a row may be short
    reach: float

    @classmethod
    def of(cls, bits: int, group_size: int | None, width: int) -> Self:
        """Make the rounding for rows of `width`. At 4 bits it clips for a finer step, and more so in longer groups."""
        length = min(group_size or width, width)
        clipped = max(0, round(math.log2(length) / 3) - 1) if bits <= 4 else 0
        return cls(bits, length, 2.0 ** (bits - 1) - 1 + clipped)  # an integer, or the largest value would be a tie

    @property
    def top(self) -> int:
        """The largest code. The least is `-top - 1`."""
        return 2 ** (self.bits - 1) - 1

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        rest = -width % self.group_size
        groups = (F.pad(x, (0, rest)) if rest else x).unflatten(-1, (-1, self.group_size))
        largest = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST)
        factor = torch.full_like(largest, self.reach) / largest  # `reach / largest` would multiply by a reciprocal
        codes = nearest((groups * factor).clamp(-self.top - 1, self.top))
        return (codes * (largest / self.reach)).flatten(-2)[..., :width]


def nearest(x: Tensor) -> Tensor:
    """Round to the nearest integer, ties to even, with a straight-through gradient."""
    return straight_through(x, x.detach().round())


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
