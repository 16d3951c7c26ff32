"""The grids of published formats whose scales are not free: FP8's may be shared by rows, and the others' are codes.

Both fix what several groups share from the whole weight, in `for_weight`, before any group is solved.
"""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.algorithms.grid import LEAST_SCALE, Grid, Levels
from qcompile.errors import QCompileError
from qcompile.ir.encodings import BlockEncoding, Fp8Encoding, KQuantEncoding, Nvfp4Encoding, PackedWeight, Zero
from qcompile.ir.encodings.blocks import SUPER_BLOCK
from qcompile.ir.encodings.levels import E4M3, E4M3_MAX, look_up, nearest_code, rising

_HEADROOM = 1.1  # a block's largest scale over its widest group's min-max fit, since GPTQ moves the weights


@dataclass(frozen=True)
class _FittedGrid(Grid):
    _: KW_ONLY
    fitted: Tensor | None = field(default=None, compare=False, repr=False)  # [..., N, G, 1]

    def at(self, rows: slice, groups: slice | int) -> Self:
        assert self.fitted is not None
        return replace(self, fitted=self.fitted[..., rows, groups, :])

    def _extremes(self, weight: Tensor) -> Tensor:
        """`[N, G, 2]`: each group's least and greatest value."""
        width = self.width(weight.shape[1])
        padded = F.pad(weight, (0, rest)) if (rest := -weight.shape[1] % width) else weight
        return torch.stack(padded.detach().unflatten(1, (-1, width)).aminmax(dim=-1), -1).float()


@dataclass(frozen=True)
class Fp8Grid(_FittedGrid):
    """Each block's largest value becomes 448. A float's error is relative, so clipping would gain nothing."""

    _: KW_ONLY
    group_rows: int | None = 1

    @classmethod
    def of(cls, group_size: int | None, group_rows: int | None, scale_dtype: torch.dtype | None) -> Self:
        return cls(8, group_size, True, levels=E4M3, scale_dtype=scale_dtype or torch.float32, group_rows=group_rows)

    @property
    def has_tensor_scale(self) -> bool:
        return self.group_rows is None

    @property
    def has_fine_scales(self) -> bool:
        return False

    @property
    def stacks(self) -> bool:
        return self.group_rows in (1, None)

    def encoding(self, rows: int, columns: int) -> Fp8Encoding:
        return Fp8Encoding.of(rows, columns, self.group_size, self.group_rows or 0, self.scale_dtype or torch.float32)

    def for_weight(self, weight: Tensor) -> Self:
        grid, height = super().for_weight(weight), min(self.group_rows or len(weight), len(weight))
        peaks = F.pad(self._extremes(weight).abs().amax(-1), (0, 0, 0, -len(weight) % height))
        peaks = peaks.unflatten(0, (-1, height)).amax(1).repeat_interleave(height, 0)[: len(weight), :, None]
        return replace(grid, fitted=grid.stored(peaks / E4M3_MAX, peaks)[0])

    def span(self, groups: Tensor) -> Levels:
        assert self.fitted is not None
        return self.fitted, torch.zeros_like(self.fitted)


@dataclass(frozen=True)
class BlockGrid(_FittedGrid):
    """The grid of a `BlockEncoding`. `fitted` holds each group's unit, and its offset unit."""

    _: KW_ONLY
    kind: type[BlockEncoding]

    @classmethod
    def of(cls, kind: type[BlockEncoding], bits: int) -> Self:
        form = kind.of(1, SUPER_BLOCK, bits)
        levels = None if kind is KQuantEncoding else form.levels
        return cls(bits, form.group_size, form.zero is Zero.IMPLIED, levels=levels, kind=kind)

    @cached_property
    def _form(self) -> BlockEncoding:
        return self.encoding(1, SUPER_BLOCK)

    @property
    def has_tensor_scale(self) -> bool:
        return self.kind is Nvfp4Encoding

    @property
    def has_fine_scales(self) -> bool:
        return self._form.block is not None

    def encoding(self, rows: int, columns: int) -> BlockEncoding:
        return self.kind.of(rows, columns, self.bits)

    def for_weight(self, weight: Tensor) -> Self:
        free = Grid(self.bits, self.group_size, self.symmetric, levels=self.levels, scale_dtype=torch.float32)
        scales, zeros = free.for_weight(weight).span(self._extremes(weight))
        sizes, form = torch.stack([scales.abs(), scales * zeros]), self.encoding(*weight.shape)
        if not form.block:
            return replace(self, fitted=torch.ones_like(sizes))
        if self.has_tensor_scale:  # a power of two, so that a format may store its inverse
            unit = (sizes[0].max() / E4M3_MAX).clamp(min=2**9 * LEAST_SCALE).log2().ceil().exp2()
            return replace(self, fitted=unit.expand_as(sizes))
        count = form.block // form.group_size
        units = sizes.unflatten(2, (-1, count)).amax(3) * (_HEADROOM / form.scale_levels[-1])
        units = units.clamp(min=2.0**-24).half().float()
        if not units.isfinite().all():
            raise QCompileError(f"A weight is too large for {form.describe()}. Leave it in float with ignore=.")
        return replace(self, fitted=units.repeat_interleave(count, 2))

    def stored(self, scale: Tensor, zero: Tensor) -> Levels:
        assert self.fitted is not None
        (unit, offset_unit), table = self.fitted, self._form.scale_levels
        least = next(level for level in rising(table)[0] if level > LEAST_SCALE)
        exact = (scale / unit).abs_().clamp_(min=least).copysign_(scale)
        rounded = look_up(table, nearest_code(table, exact)) * unit
        if self.fixed_zero is not None:
            return rounded, torch.full_like(rounded, self.fixed_zero)
        offset = scale * zero + (rounded - scale) * (self.top / 2)  # which keeps the middle level in its place
        return rounded, (offset / offset_unit).round_().clamp_(0, len(table) - 1) * offset_unit / rounded

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> PackedWeight:
        assert self.fitted is not None
        form, (units, offset_units) = self.encoding(*codes.shape), self.fitted[..., 0]
        firsts = slice(None, None, -(-(form.block or form.columns) // form.group_size))
        return form.from_fields(
            {
                "codes": codes,
                "scale_codes": nearest_code(form.scale_levels, scales / units),
                "offset_codes": (scales * zeros / offset_units).round_().clamp_(0, len(form.scale_levels) - 1),
                "units": units[:, firsts],
                "offset_units": offset_units[:, firsts],
            }
        )
