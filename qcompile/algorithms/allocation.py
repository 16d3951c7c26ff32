"""Share out bytes among weights, by how much each one's rounding error moves the model's output.

Let `G` be a weight's gradient for a loss whose labels are drawn from the model itself. An error `E` then adds a KL of
about `mean((G . E)^2) / 2`, and for independent errors that is `sum(mean(G^2) E^2) / 2`. Each bit cuts `E^2` to a
quarter, so a few backward passes price every width of every weight.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.ir.interpreter import product

_DIRECTIONS = 16  # one input direction in this many counts as made up for by GPTQ
_MOST_DIRECTIONS = 64
_SKETCHED_ROWS = 2048
_LEAST_LEFT = 0.02  # of a cost, after GPTQ


class Sensitivity:
    """Sums one weight's cost for rounding errors as large as its rows, over gradients. Only vectors are kept.

    `plain` is the cost of rounding the weight as it is. `rows [N]` has each row's cost once the columns are evened out
    and, with `solves`, GPTQ has moved the error out of the inputs' main directions. Those are found from the first
    gradients, and the cost from the later ones, so that chance does not count as a direction.

    Args:
        centres: the mean row is stored apart.
    """

    def __init__(self, weight: Tensor, *, centres: bool, solves: bool) -> None:
        weight = weight.detach().float().flatten(0, -2)
        self._plain_sizes = _rms(weight, 1)
        weight = weight - weight.mean(0) if centres else weight
        spread = _rms(weight, 0)
        self._columns = spread.clamp(min=1e-30 + 0.05 * spread.mean())
        self._sizes, self._solves = _rms(weight / self._columns, 1), solves
        self._directions: Tensor | None = None
        self.plain, self.rows = 0.0, torch.zeros_like(self._sizes, dtype=torch.float64)

    def add(self, gradient: Tensor, *, is_first: bool) -> None:
        gradient = gradient.float().flatten(0, -2).nan_to_num(0.0, 0.0, 0.0)
        even = (gradient * self._columns).mul_(self._sizes[:, None])
        whole = _squares(even)
        if is_first:
            if self._solves and whole.any() and (count := min(even.shape[1] // _DIRECTIONS, _MOST_DIRECTIONS)):
                largest = even[whole.topk(min(len(even), _SKETCHED_ROWS)).indices] / whole.max().sqrt().float()
                self._directions = torch.svd_lowrank(largest, min(count, max(1, len(even) // 4)), niter=1)[2].T
            return
        known = 0 if self._directions is None else _squares(product(even, self._directions))
        self.rows += torch.maximum(whole - known, _LEAST_LEFT * whole)
        self.plain += float((_squares(gradient) * self._plain_sizes.double().square()).sum())


def _rms(x: Tensor, axis: int) -> Tensor:
    return torch.linalg.vector_norm(x, dim=axis).nan_to_num_() / x.shape[axis] ** 0.5


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1).nan_to_num_().double().square()


class Option(NamedTuple):
    size: int
    loss: float


def allocate(ladders: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """Choose one option of each ladder, for a low total loss within `budget`, which the smallest options must fit.

    It starts from those, and keeps taking the step up that gains the most for each byte and still fits.
    """
    chosen = [min(range(len(ladder)), key=ladder.__getitem__) for ladder in ladders]
    budget -= sum(ladder[index].size for ladder, index in zip(ladders, chosen, strict=True))

    def best_step(which: int) -> list[tuple[float, int, int]]:
        now = ladders[which][chosen[which]]
        steps = [(x, index) for index, x in enumerate(ladders[which]) if x.loss < now.loss]
        slopes = [
            ((x.loss - now.loss) / max(1, x.size - now.size), which, i) for x, i in steps if x.size - now.size <= budget
        ]
        return sorted(slopes)[:1]

    steps = sorted(step for which in range(len(ladders)) for step in best_step(which))
    while steps:
        _, which, index = heapq.heappop(steps)
        if (extra := ladders[which][index].size - ladders[which][chosen[which]].size) <= budget:
            chosen[which], budget = index, budget - extra
        for step in best_step(which):
            heapq.heappush(steps, step)
    return chosen
