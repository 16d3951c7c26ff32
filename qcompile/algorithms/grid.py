"""Grids: the values `scale * (level - zero)` that weights are rounded to, and how to fit them.

A group is the last axis of a tensor. Its scale and zero point are float32, with a last axis of length 1.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.encodings import (
    GroupedEncoding,
    IntEncoding,
    PackedWeight,
    ScalarEncoding,
    TableEncoding,
    TrellisEncoding,
    Zero,
)
from qcompile.ir.encodings.levels import E2M1, Table, rising

Levels = tuple[Tensor, Tensor]  # scale, zero

LEAST_SCALE = 1e-37  # its inverse is a float32

_SLAB_ELEMENTS = {"cpu": 1 << 17}  # a slab and its temporaries stay in a core's own cache
_LARGE_SLAB = 1 << 24
_NARROWING = 1 / 15
# The scales to try for a table, over the min-max fit. FP4's last step is so long that many groups avoid it.
_FP4_RANGE, _TABLE_RANGE = (0.8, 1.75), (0.94, 1.17)


@dataclass(frozen=True)
class Grid:
    """The settings of a grid, with methods that fit its scales and zero points.

    Args:
        group_size: `None` for one group a row.
        integer_zeros: round an asymmetric grid's zero points to integers. At one bit, the grid is then symmetric.
        scale_dtype: `None` is float16, or float32 for a weight whose range needs it.
        positive_scales: forbid negative scales, which give a symmetric grid's extra level to the side that needs it.
        trellis: use trellis codes. The grid then only says how scales are stored, and `viterbi` fits them.
        levels: a table of levels, in place of the integers. The grid must be symmetric.
    """

    bits: int
    group_size: int | None
    symmetric: bool
    _: KW_ONLY
    integer_zeros: bool = False
    scale_dtype: torch.dtype | None = None
    positive_scales: bool = False
    trellis: bool = False
    levels: Table | None = field(default=None, repr=False)

    @property
    def top(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    @cached_property
    def code(self) -> ScalarEncoding:
        """An encoding of this bit width, for `nearest` and `level`, which do not depend on a matrix's shape."""
        return TableEncoding(1, 1, self.bits, 1, levels=self.levels) if self.levels else IntEncoding(1, 1, self.bits, 1)

    @property
    def fixed_zero(self) -> float | None:
        """The implied zero point, or `None` if the grid stores its zero points."""
        return self.code.implied_zero if self.symmetric or (self.integer_zeros and self.bits == 1) else None

    @property
    def float_zeros(self) -> bool:
        return not self.symmetric and not self.integer_zeros

    @property
    def has_tensor_scale(self) -> bool:
        """Whether all rows share a scale. Servers stack siblings, so those must then be solved as one matrix."""
        return False

    @property
    def has_fine_scales(self) -> bool:
        """Whether a group has enough scales to choose from that GPTQ gains by choosing as it goes."""
        return not self.trellis

    @property
    def stacks(self) -> bool:
        """Whether several weights may be solved as one matrix."""
        return True

    def width(self, columns: int) -> int:
        """The length of a full group in a row of `columns`."""
        return min(self.group_size or columns, columns)

    def encoding(self, rows: int, columns: int) -> GroupedEncoding:
        """The encoding of a weight on this grid. Scales are float16 unless `scale_dtype` is set."""
        shape, dtype = (rows, columns, self.bits, self.width(columns)), self.scale_dtype or torch.float16
        if self.trellis:
            return TrellisEncoding(*shape, scale_dtype=dtype)
        zero = Zero.IMPLIED if self.fixed_zero is not None else Zero.FLOAT if self.float_zeros else Zero.INTEGER
        return (
            TableEncoding(*shape, zero, dtype, levels=self.levels) if self.levels else IntEncoding(*shape, zero, dtype)
        )

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> PackedWeight:
        """Make a weight from codes `[N, K]`, and scales and zero points `[N, G]` that `stored` gave."""
        return self.encoding(*codes.shape).pack(codes, scales, zeros)

    def at(self, rows: slice, groups: slice | int) -> Self:
        """The grid for a part of the weight that `for_weight` was given."""
        return self

    def as_planned(self) -> Self:
        """Return this grid with the scale dtype that `encoding` assumes, whatever the weight's range."""
        return replace(self, scale_dtype=self.encoding(1, 1).scale_dtype)

    def for_weight(self, weight: Tensor) -> Self:
        """Return this grid with a scale dtype that can hold this weight's range."""
        peaks = torch.maximum(weight.amax(1), -weight.amin(1)).float()
        if not peaks.isfinite().all():
            raise QCompileError("A weight holds NaN or infinity, and cannot be quantized. Check the source model.")
        reach = rising(self.levels)[0][-1] if self.levels else 2 ** (self.bits - 1 + 2 * self.trellis)
        steps = peaks[peaks > 0] / reach
        largest = 2 * steps.max().item() if steps.numel() else 0.0
        if self.scale_dtype is None:
            # Real models have a few dead rows, which are not worth doubling the size of every scale for.
            too_fine = (steps < 2.0**-18).sum().item() > 0.01 * steps.numel()
            too_coarse = largest > torch.finfo(torch.float16).max
            return replace(self, scale_dtype=torch.float32 if too_fine or too_coarse else torch.float16)
        if largest > torch.finfo(self.scale_dtype).max:
            raise QCompileError(f"A weight is too large for {self.scale_dtype} scales. Leave it in float with ignore=.")
        return self

    def stored(self, scale: Tensor, zero: Tensor) -> Levels:
        """Round a scale and zero point to their stored types, with the scale never 0 and the zero in `[0, top]`."""
        assert self.scale_dtype is not None
        limits = torch.finfo(self.scale_dtype)
        least = max(limits.tiny * limits.eps, LEAST_SCALE)
        scale = scale.abs().clamp_(least, limits.max).copysign_(scale).to(self.scale_dtype).float()
        if self.fixed_zero is not None:
            return scale, torch.full_like(scale, self.fixed_zero)
        zero = zero.clamp(0, self.top)
        return scale, zero.to(self.scale_dtype).float() if self.float_zeros else zero.round_()

    def codes(self, groups: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        """The nearest code to each value, as a float."""
        exact = (groups / scale).add_(zero)
        return self.code.nearest(exact, out=exact)

    def span(self, groups: Tensor) -> Levels:
        """The min-max fit: the scale and zero point that cover each group's whole range."""
        low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
        if self.levels:
            first, *_, last = rising(self.levels)[0]
            direct, mirrored = torch.maximum(low / first, high / last), torch.maximum(high / -first, -low / last)
            return self.stored(torch.where(mirrored < direct, -mirrored, direct), low)
        if self.bits == 1:  # the two extremes would be no better than all zeros: take the mean distance from the centre
            centre = groups.mean(-1, keepdim=True) if self.float_zeros else torch.zeros_like(low)
            reach = (groups - centre).abs_().mean(-1, keepdim=True)
            low, high = (centre - reach).clamp_(max=0), (centre + reach).clamp_(min=0)
        if self.fixed_zero is None or self.bits == 1:
            scale, _ = self.stored((high - low) / self.top, low)
            return self.stored(scale, -low / scale)
        # There is one more level below zero than above, and rounding reaches half a step past the highest.
        mirrored = (high > -low) & (not self.positive_scales)
        below, above = torch.where(mirrored, high, -low), torch.where(mirrored, -low, high)
        scale = torch.maximum(below / self.fixed_zero, above / (self.fixed_zero - 0.5))
        return self.stored(torch.where(mirrored, -scale, scale), low)

    def regress(self, target: Tensor, rounded: Tensor, ones: Tensor, levels: Levels) -> Levels:
        """Refit the scale and zero point by least squares, to minimise `|target - scale * (rounded - zero * ones)|`.

        All three may be multiplied by the root of an error metric. A group whose fit is unsound keeps its `levels`.
        """
        scale, zero = levels
        slope, offset = rounded - zero * ones, ones
        residual = target / scale - slope
        if self.float_zeros:
            norm = offset.square().sum(-1, keepdim=True)
            lean = (slope * offset).sum(-1, keepdim=True) / norm
            slope = slope - lean * offset
        growth = 1 + (residual * slope).sum(-1, keepdim=True) / slope.square().sum(-1, keepdim=True)
        moved = zero
        if self.float_zeros:
            moved = zero - ((residual * offset).sum(-1, keepdim=True) / norm - (growth - 1) * lean) / growth
        sound = (growth > 0.25) & (growth < 4) & (moved >= 0) & (moved <= self.top)  # also false for NaN
        return self.stored(torch.where(sound, scale * growth, scale), torch.where(sound, moved, zero))

    def variants(self, scale: Tensor, zero: Tensor, count: int, length: int) -> Levels:
        """Return `count` candidate levels for groups of `length`, along a new leading axis. The first is the input.

        The others narrow the range and shift it by up to a step. The gain comes partly from clipping outliers, and
        partly from chance, since each candidate rounds a group's values differently.
        """
        index = torch.arange(count, device=scale.device).view(-1, *[1] * scale.dim())
        if self.levels:
            low, high = _FP4_RANGE if self.levels == E2M1 else _TABLE_RANGE
            ratios = (low * (high / low) ** ((index - 1) / (count - 2))).where(index > 0, 1.0)
            # Every other candidate is mirrored, if the table is not its own mirror image.
            return self.stored(scale * ratios * (1 if self.levels == E2M1 else 1 - index % 2 * 2), zero)
        # Clipping pays more with coarser steps, and in longer groups, whose extremes lie further out.
        narrowing = 1 - min(0.7, _NARROWING * math.log2(length) ** 2 / 2**self.bits) * index / count
        shift = (index * 0.618 + 0.5) % 1 - 0.5  # the golden ratio spreads any number of shifts evenly
        middle = self.top / 2
        return self.stored(scale * narrowing, middle + (zero - middle) / narrowing + shift)


Fit = Callable[[Grid, Tensor, slice], Levels]


def rounded(weight: Tensor, grid: Grid, fit: Fit) -> tuple[Tensor, Tensor, Tensor]:
    """Round `weight [N, K]` to the levels that `fit(grid, groups, columns)` gives, a few rows at a time.

    `groups` is float32 `[rows, count, length]`, and `columns` says where in the row they lie. Returns the arguments of
    `grid.pack`.
    """
    rows, columns = weight.shape
    width = grid.width(columns)
    whole = columns - columns % width
    runs = [(slice(0, whole), width)] + ([(slice(whole, columns), columns - whole)] if whole < columns else [])
    codes = torch.empty(rows, columns, dtype=torch.uint8, device=weight.device)
    scales, zeros = torch.empty(2, rows, -(-columns // width), dtype=torch.float32, device=weight.device)
    step = max(1, _SLAB_ELEMENTS.get(weight.device.type, _LARGE_SLAB) // columns)
    for start in range(0, rows, step):
        slab = slice(start, start + step)
        for run, length in runs:
            groups = weight[slab, run].detach().float().unflatten(1, (-1, length))
            where = slice(run.start // width, run.start // width + groups.shape[1])
            scale, zero = fit(grid.at(slab, where), groups, run)
            codes[slab, run] = grid.codes(groups, scale, zero).flatten(1)
            scales[slab, where], zeros[slab, where] = scale[..., 0], zero[..., 0]
    return codes, scales, zeros
