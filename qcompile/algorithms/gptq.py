"""GPTQ (Frantar et al., 2022): round one column at a time, and adjust the remaining columns to make up for its error.

A row's error `e = w - q` costs `e H e'`. With `H = R R'` for an upper triangular `R`, the cost is `|e R|^2`, whose term
`j` depends only on columns up to `j`. So column `j` is rounded from `w_j + sum(e_i R_ij / R_jj for i < j)`. This is the
LDLQ form (Chee et al., 2023), which gives GPTQ's codes from one Cholesky factorisation and no inverse.

The solver works on the transpose `[K, N]`, where a column is contiguous.
"""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.ir.encodings import PackedWeight, ScalarEncoding

_DAMPINGS = (0.01, 0.1, 1.0)  # shares of the mean diagonal, tried in turn
_STRIDE = 16  # columns between two matrix products
_VARIANTS = 16


class ActOrder(Enum):
    """Whether the columns with the largest inputs are rounded first, when most columns can still make up for them."""

    NONE = "none"
    STATIC = "static"  # the columns are solved in that order, and stored in the original one
    GROUP = "group"  # they are also stored in that order, so a group holds columns of similar importance


@dataclass(frozen=True)
class Solution:
    weight: PackedWeight
    order: Tensor | None  # int32 [K]: the columns stored are those of `weight[:, order]`
    note: str | None  # the fallback that was used, if any
    solved: bool = True  # false where the fallback was to round to nearest


def gptq(weight: Tensor, hessian: Tensor, grid: Grid, act_order: ActOrder, *, clip: bool = False) -> Solution:
    """Quantize `weight [N, K]` for inputs whose second moments are `hessian [K, K]`."""
    grid = grid.for_weight(weight)
    weight, hessian = weight.detach(), hessian.to(weight.device, torch.float32)
    order = None
    if act_order is ActOrder.GROUP:
        order = hessian.diagonal().argsort(descending=True, stable=True).int()
        weight, hessian = weight[:, order], hessian[order][:, order]
    groups = _schedule(hessian.diagonal(), grid.width(weight.shape[1]), act_order)
    sequence = torch.cat(list(groups.values()))
    root, note = _factor(hessian[sequence][:, sequence])
    if root is None:
        return Solution(rtn(weight, grid, clip=True), order, note, solved=False)

    errors = weight.T[sequence].float()  # [K, N]: a column holds its weights until it is rounded
    codes = torch.empty_like(errors, dtype=torch.uint8)
    scales, zeros = errors.new_empty(2, len(groups), len(weight))
    start = 0
    for index, columns in groups.items():
        block = slice(start, start + len(columns))
        local = root[block, block]
        # The best float values for this group's weights, given the errors of all earlier columns.
        feedback = torch.linalg.solve_triangular(local, root[:start, block], upper=True, left=False)
        target = torch.addmm(errors[block], feedback.T, errors[:start])
        found, scales[index], zeros[index] = _solve_group(target, local, grid, clip)
        codes[columns] = found.to(torch.uint8)
        errors[block].addcmul_(found - zeros[index], scales[index], value=-1)
        start = block.stop
    return Solution(grid.encoding(*weight.shape).pack(codes.T, scales.T, zeros.T), order, note)


def _schedule(energy: Tensor, width: int, act_order: ActOrder) -> dict[int, Tensor]:
    """Return each group's columns, in the order in which they are solved.

    A group's columns stay together, so that its scale and zero are fitted to the weights as earlier errors left them.
    """
    groups = dict(enumerate(torch.arange(len(energy), device=energy.device).split(width)))
    if act_order is not ActOrder.STATIC:
        return groups
    ranking = torch.stack([part.mean() for part in energy.split(width)]).argsort(descending=True, stable=True)
    return {i: groups[i][energy[groups[i]].argsort(descending=True, stable=True)] for i in ranking.tolist()}


def _factor(hessian: Tensor) -> tuple[Tensor | None, str | None]:
    """Factor the damped Hessian as `R R'` up to a scale, with `R` upper triangular. Also returns any fallback."""
    hessian = hessian.flip(0, 1) / hessian.diagonal().mean()
    if hessian.sum().isfinite():
        energy = hessian.diagonal().clone()
        for damping in _DAMPINGS:
            hessian.diagonal().copy_(energy + damping)
            lower, failed = torch.linalg.cholesky_ex(hessian)
            if not failed:
                return lower.flip(0, 1), None if damping == _DAMPINGS[0] else f"damping raised to {damping}"
    return None, "rounded to nearest: its calibration inputs are all zero or not finite"


def _solve_group(target: Tensor, root: Tensor, grid: Grid, clip: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Find codes `[g, N]`, scale and zero `[N]` for the group `target [g, N]`. `clip` tries several grids."""
    scale, zero = (part[:, 0] for part in grid.span(target.T))
    variants = max(4, min(_VARIANTS, _VARIANTS * 128 // len(target))) if clip else 1  # long groups gain less
    scales, zeros = grid.variants(scale, zero, variants, len(target))  # [V, N]
    exact = torch.addcdiv(zeros, target[:, None], scales)  # [g, V, N], in steps
    codes, loss = _round_in_turn(exact.flatten(1), root, grid.code)
    if variants == 1:
        return codes, scale, zero
    winner = (loss.view_as(scales) * (scales / scale).square()).min(0, keepdim=True).indices
    codes = codes.view_as(exact).gather(1, winner.expand(len(target), 1, -1))[:, 0]
    levels = scales.gather(0, winner).T, zeros.gather(0, winner).T
    scale, zero = grid.regress(target.T @ root, codes.T @ root, root.sum(0), levels)
    return codes, scale[:, 0], zero[:, 0]


def _round_in_turn(exact: Tensor, root: Tensor, encoding: ScalarEncoding) -> tuple[Tensor, Tensor]:
    """Round `exact [g, M]` with error feedback, and overwrite it with the errors. Returns codes and cost `[M]`."""
    feedback = (root / root.diagonal()).T.contiguous()
    costs = root.diagonal().square()
    codes, loss = torch.empty_like(exact), torch.zeros_like(exact[0])
    for start in range(0, len(exact), _STRIDE):
        block = slice(start, start + _STRIDE)
        errors, local = exact[block], feedback[block, block]
        aims = torch.addmm(errors, feedback[block, :start], exact[:start])
        for index, (aim, code, error) in enumerate(zip(aims, codes[block], errors, strict=True)):
            aim.addmv_(errors[:index].T, local[index, :index])
            error.sub_(encoding.level(encoding.nearest(aim, out=code)))
        loss.addmv_(aims.sub_(encoding.level(codes[block])).square_().T, costs[block])
    return codes, loss
