"""Half-quadratic quantization (Badri and Shaji, 2023): with no data, move each zero point to minimise `|w - q|_p`.

A norm with `p < 1` lets a few outliers be far off so that the rest fit better. The error is split into a sparse part,
found by soft thresholding, and a remainder whose mean the zero point takes up.
"""

import torch
from torch import Tensor

from qcompile.algorithms.grid import Grid, Levels, rounded
from qcompile.algorithms.rtn import rtn
from qcompile.ir.encodings import PackedWeight

_P = 0.7
_BETA = 2.0  # ties the sparse part to the error, and grows by _KAPPA. At 2, no error of rounding alone is an outlier
_KAPPA = 1.01
_STEPS = 10


def hqq(weight: Tensor, grid: Grid) -> PackedWeight:
    """Quantize `weight [N, K]`. HQQ only moves float zero points, so any other grid gets `rtn` with a clip search."""
    if not grid.float_zeros:
        return rtn(weight, grid, clip=True)
    grid = grid.for_weight(weight)
    return grid.pack(*rounded(weight, grid, lambda part, groups, _: _fit(groups, part)))


def _fit(groups: Tensor, grid: Grid) -> Levels:
    scale, zero = grid.span(groups)
    steps = groups / scale  # errors are counted in steps, so the result does not depend on the weight's size
    best, least = zero, torch.full_like(zero, torch.inf)
    for step in range(_STEPS):
        exact = steps + zero
        error = exact - grid.code.nearest(exact)
        size = error.abs().clamp_(min=1e-6)
        slope = size.log().mul_(_P - 1).exp_()  # size ** (p - 1), several times faster than pow
        loss = (size * slope).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, zero, best), torch.minimum(loss, least)
        sparse = size.sub_(slope, alpha=1 / (_BETA * _KAPPA**step)).clamp_(min=0).copysign_(error)
        zero = zero - error.sub_(sparse).mean(-1, keepdim=True)
    return grid.stored(scale, best)
