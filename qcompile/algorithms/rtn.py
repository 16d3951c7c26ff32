"""Round to nearest (RTN), over each group's full range or over a clipped range that a search finds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.algorithms.format_grids import Fp8Grid
from qcompile.algorithms.grid import Grid, Levels, rounded
from qcompile.algorithms.viterbi import WORK, chain_order, viterbi
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.rounding import LEAST

_VARIANTS = 12
_SLAB = 1 << 23  # elements in one Viterbi search


def rtn(weight: Tensor, grid: Grid, *, clip: bool = False, importance: Tensor | None = None) -> PackedWeight:
    """Quantize `weight [N, K]`. `clip` searches for the least squared error, weighted by `importance [K]`."""
    grid = grid.for_weight(weight)
    if not grid.trellis:
        return grid.pack(*nearest(weight, grid, clip, importance))
    root = _root(weight, importance)[chain_order(weight.shape[1], weight.device)]
    parts = [viterbi(rows, grid, root) for rows in weight.detach().split(-(-_SLAB // max(len(root), WORK)))]
    return parts[0].encoding.stack(parts)


def nearest(weight: Tensor, grid: Grid, clip: bool, importance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points of `rtn`, on a grid that `for_weight` gave."""
    if not clip or isinstance(grid, Fp8Grid):
        return rounded(weight, grid, lambda part, groups, _: part.span(groups))
    root = _root(weight, importance)
    return rounded(weight, grid, lambda part, groups, run: _search(groups, root[run].view(groups.shape[1:]), part))


def _root(weight: Tensor, importance: Tensor | None) -> Tensor:
    root = torch.ones(weight.shape[1], dtype=torch.float32, device=weight.device)
    if importance is None:
        return root
    # The floor keeps a channel that calibration never used from being clipped freely.
    return (importance / importance.max()).nan_to_num(1.0).clamp(min=1e-8).sqrt().to(root)


def simulated(weight: Tensor, grid: Grid) -> Tensor:
    """A differentiable approximation of `rtn`, whose gradient flows to the extremes that set each group's step."""
    columns, width = weight.shape[1], grid.width(weight.shape[1])
    groups = (F.pad(weight, (0, -columns % width)) if columns % width else weight).unflatten(1, (-1, width))
    # Gathering the extremes keeps their places for the gradient, where `amax` would keep the whole weight.
    low, high = (extreme(groups, -1, keepdim=True).values for extreme in (torch.min, torch.max))
    spread = 2 * torch.maximum(high, -low) if grid.symmetric else high - low
    step = (spread / grid.top).clamp(min=LEAST)
    with torch.no_grad():
        error = (exact := groups / step).round().sub_(exact)
    return torch.addcmul(groups, error, step).flatten(1)[:, :columns]


def _search(groups: Tensor, root: Tensor, grid: Grid) -> Levels:
    span = grid.span(groups)

    def error(scale: Tensor, zero: Tensor) -> Tensor:  # in steps of the span, so that no square overflows
        exact = (groups / scale).add_(zero)
        miss = grid.code.level(grid.code.nearest(exact)).sub_(exact).mul_(root)
        return torch.linalg.vector_norm(miss, dim=-1, keepdim=True) * (scale / span[0]).abs()

    def best(scales: Tensor, zeros: Tensor) -> Levels:
        errors = torch.stack([error(*levels) for levels in zip(scales, zeros, strict=True)])
        winner = errors.min(0, keepdim=True).indices
        return scales.gather(0, winner)[0], zeros.gather(0, winner)[0]

    found = best(*grid.variants(*span, _VARIANTS, groups.shape[-1]))
    return grid.regress(groups * root, grid.code.level(grid.codes(groups, *found)).mul_(root), root, found)
