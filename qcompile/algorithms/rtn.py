"""Round to nearest, on each group's full range or on the levels that a search finds best."""

import torch
from torch import Tensor

from qcompile.algorithms.grid import Grid, Levels, round_to
from qcompile.ir.packed import PackedWeight

_VARIANTS = 12


def rtn(weight: Tensor, grid: Grid, *, clip: bool = False, importance: Tensor | None = None) -> PackedWeight:
    """Quantize `weight [N, K]`. With `clip`, minimise the squared error, each column's times its `importance [K]`."""
    grid = grid.for_weight(weight)
    if not clip:
        return round_to(weight, grid, lambda groups, _: grid.span(groups))
    root = torch.ones(weight.shape[1], device=weight.device)
    if importance is not None:  # the floor keeps a channel that calibration never lit from being clipped at will
        root = (importance / importance.max()).nan_to_num(1.0).clamp(min=1e-8).sqrt().to(root)
    return round_to(weight, grid, lambda groups, run: _search(groups, root[run].view(groups.shape[1:]), grid))


def _search(groups: Tensor, root: Tensor, grid: Grid) -> Levels:
    span = grid.span(groups)

    def error(scale: Tensor, zero: Tensor) -> Tensor:  # in steps of the span, so that no square overflows
        exact = (groups / scale).add_(zero)
        miss = exact.round().clamp_(0, grid.top).sub_(exact).mul_(root)
        return torch.linalg.vector_norm(miss, dim=-1, keepdim=True) * (scale / span[0])

    def best(scales: Tensor, zeros: Tensor) -> Levels:
        errors = torch.stack([error(*levels) for levels in zip(scales, zeros, strict=True)])
        winner = errors.min(0, keepdim=True).indices
        return scales.gather(0, winner)[0], zeros.gather(0, winner)[0]

    found = best(*grid.variants(*span, _VARIANTS, groups.shape[-1]))
    return grid.regress(groups * root, grid.codes(groups, *found).mul_(root), root, found)
