"""GPTQ (Frantar et al., 2022): round one column at a time, and adjust the remaining columns to make up for its error.

`feedback` has the algebra, and `search` the inner loops. This file orders the columns and chooses the groups' grids.
"""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from qcompile.algorithms.feedback import DAMPINGS, Feedback, factor
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import nearest, rtn
from qcompile.algorithms.search import MOST_COLUMNS, Search
from qcompile.algorithms.viterbi import chain_order, viterbi
from qcompile.ir.encodings import PackedWeight

_VARIANTS = 16
# Static act-order can sort all the columns only on grids that are fixed first. Keeping each group together, to fit its
# grid within the solve, leaves this share of the error. Where inputs are uneven, the better order can be worth more.
_GROUPS_GAIN = 0.9
_UNEVEN = 0.5  # the spread of the logarithms of the inputs' energies
_BLOCK = 32  # columns between two matrix products, where the grids are fixed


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


def gptq(
    weight: Tensor, hessian: Tensor, grid: Grid, act_order: ActOrder, *, clip: bool = False, sinks: Tensor | None = None
) -> Solution:
    """Quantize `weight [N, K]` for inputs whose second moments are `hessian [K, K]`.

    `sinks [S, K]` are more inputs, which are so heavy that they must not count towards the damping.
    """
    weight, columns, hessian = weight.detach(), weight.shape[1], hessian.to(weight.device, torch.float32)
    energy, width = hessian.diagonal(), grid.width(columns)
    order = energy.argsort(descending=True, stable=True) if act_order is ActOrder.GROUP else None
    if order is not None:
        weight, energy = weight[:, order], energy[order]
    grid = grid.for_weight(weight)

    def factored_for(sequence: Tensor) -> tuple[Tensor, float] | None:
        sources = sequence if order is None else order[sequence]
        return factor(hessian[sources][:, sources], None if sinks is None else sinks.to(hessian)[:, sources])

    by_groups = clip and width <= MOST_COLUMNS and grid.has_fine_scales
    ranked = energy if act_order is ActOrder.STATIC else torch.zeros_like(energy)
    groups = _schedule(ranked, width if by_groups else columns)
    sequence = chain_order(columns, weight.device) if grid.trellis else torch.cat(list(groups.values()))
    factored = factored_for(sequence)
    if factored and by_groups and len(groups) > 1 and ranked.clamp(min=1e-30).log().std() > _UNEVEN:
        (free,) = _schedule(ranked, columns).values()
        if (other := factored_for(free)) and _cost(other[0]) < _GROUPS_GAIN * _cost(factored[0]):
            by_groups, sequence, factored = False, free, other
    order = None if order is None else order.int()
    if factored is None:
        note = "rounded to nearest: its calibration inputs are all zero or not finite"
        return Solution(rtn(weight, grid, clip=True), order, note, solved=False)

    root, damping = factored
    if grid.trellis:
        packed = viterbi(weight, grid, root)
    elif by_groups:
        packed = _by_groups(Feedback(weight, sequence, root), groups, grid, weight)
    else:
        packed = _on_fixed_grids(weight, sequence, root, grid, clip)
    return Solution(packed, order, None if damping == DAMPINGS[0] else f"damping raised to {damping}")


def _cost(root: Tensor) -> Tensor:
    """The expected cost of rounding errors of one size, in the order that `root` was factored for."""
    return root.diagonal().square().sum()


def _schedule(energy: Tensor, width: int) -> dict[int, Tensor]:
    """Return each group's columns. Both groups and columns come in the order of their energy."""
    parts = energy.split(width)
    ranking = torch.stack([part.mean() for part in parts]).argsort(descending=True, stable=True)
    return {i: i * width + parts[i].argsort(descending=True, stable=True) for i in ranking.tolist()}


def _by_groups(feedback: Feedback, groups: dict[int, Tensor], grid: Grid, weight: Tensor) -> PackedWeight:
    """Solve a group at a time: try several grids on its weights as earlier errors left them, and refit the best."""
    codes, search = torch.empty(weight.T.shape, dtype=torch.uint8, device=weight.device), Search.on(weight.device)
    scales, zeros = torch.empty(2, len(groups), len(weight), dtype=torch.float32, device=weight.device)
    for index, columns in groups.items():
        block, root = feedback.next(len(columns))
        own = grid.at(slice(None), index)
        tried = [x.mT for x in own.variants(*own.span(block.target.T), _VARIANTS, len(columns))]  # [V, 1, N]
        found, winners = search.nearest_levels(block, tried[0], tried[1], grid.code)
        scale, zero = (part[:, 0].gather(0, winners[None]).T for part in tried)
        scale, zero = own.regress((root.T @ block.target).T, (root.T @ found).T, root.sum(0), (scale, zero))
        codes[columns], scales[index], zeros[index] = grid.code.nearest(found).to(torch.uint8), scale[:, 0], zero[:, 0]
        feedback.settle(found.sub_(zeros[index]), scales[index])
    return grid.pack(codes.T, scales.T, zeros.T)


def _on_fixed_grids(weight: Tensor, sequence: Tensor, root: Tensor, grid: Grid, clip: bool) -> PackedWeight:
    """Fit the grids to the weights as they are, so that the columns can be solved in any order."""
    width, search = grid.width(weight.shape[1]), Search.on(weight.device)
    costs = torch.empty_like(root[0]).index_copy_(0, sequence, root.diagonal().square())
    codes, scales, zeros = (x.T.contiguous() for x in nearest(weight, grid, clip, costs))
    feedback = Feedback(weight, sequence, root)
    for columns in sequence.split(_BLOCK):
        scale, zero = (x[columns // width] for x in (scales, zeros))
        found = search.nearest_levels(feedback.next(len(columns))[0], scale[None], zero[None], grid.code)[0]
        codes[columns] = grid.code.nearest(found).to(torch.uint8)
        feedback.settle(found.sub_(zero), scale)
    return grid.pack(codes.T, scales.T, zeros.T)
