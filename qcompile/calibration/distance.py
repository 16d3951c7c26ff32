"""The two distances between a model's outputs and the original's: KL divergence, and relative error."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max  # the distance of an output that holds a NaN, which JSON could not store
POSITIONS = 8  # of logits at a time, so that they stay in the processor's cache


def divergence(expected: Tensor, actual: Tensor) -> float:
    """KL(expected || actual) in nats, summed over the positions of logits `[L, V]`."""
    total = expected.new_zeros((), dtype=torch.float64)
    for first, second in zip(expected.split(POSITIONS), actual.to(expected.device).split(POSITIONS), strict=True):
        p, q = first.float().log_softmax(-1), second.float().log_softmax(-1)
        total -= q.sub_(p).masked_fill_(p.isneginf(), 0.0).mul_(p.exp_()).sum()
    return float(total)


def mean_divergence(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The `divergence` of a position, on average over pairs of expected and actual logits."""
    sums = [(divergence(expected, actual), len(expected)) for expected, actual in pairs]
    return bounded(sum(total for total, _ in sums) / max(1, sum(count for _, count in sums)))


def is_ordinary(y: Tensor) -> Tensor:
    """Where `y` is finite, and far from its type's limit. A model's mark for a forbidden token would hide any error."""
    return y.abs() < min(1e18, torch.finfo(y.dtype).max / 2)


def squares(expected: Tensor, actual: Tensor) -> Tensor:
    """The sums of squares of the error and of `expected`. Integers count as right or wrong, and so does a shape."""
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected.resolve_conj()), torch.view_as_real(actual.resolve_conj())
    is_alike, actual = expected.shape == actual.shape, actual.to(expected.device)
    if not expected.is_floating_point():
        wrong = int((expected != actual).sum()) if is_alike else max(1, expected.numel())
        return torch.tensor([wrong, max(wrong, expected.numel())], dtype=torch.float64)
    wanted = expected[kept := is_ordinary(expected)].double()
    error = wanted - actual[kept] if is_alike else wanted
    return torch.stack([error.square().sum(), wanted.square().sum()]).cpu()


class RelativeError:
    """Gathers `|actual - expected| / |expected|` for each of a model's outputs, over any number of calls.

    The `value` is that of the worst output, since a large one would hide a small one in a sum. Outputs of integers
    count only where there are no floats, and their error is the share of their entries that differ.
    """

    def __init__(self) -> None:
        self._sums: dict[tuple[bool, int], Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        self._count = 0

    def add(self, expected: Iterable[Tensor], actual: Iterable[Tensor]) -> "RelativeError":
        """Count the flat outputs of one call. One that `actual` lacks is wholly wrong."""
        others = iter(actual)
        for index, y in enumerate(expected):
            self._sums[y.is_floating_point() or y.is_complex(), index] += squares(y, next(others, y.new_empty(0)))
            self._count += y.numel()
        return self

    @property
    def is_empty(self) -> bool:
        """Whether the outputs held no values, as when a detector finds nothing."""
        return not self._count

    @property
    def has_floats(self) -> bool:
        return any(is_float for is_float, _ in self._sums)

    @property
    def value(self) -> float:
        has_floats = self.has_floats
        sums = (x.tolist() for (is_float, _), x in self._sums.items() if is_float == has_floats)
        worst = max((bounded(error / size if size else float(error != 0)) for error, size in sums), default=0.0)
        return math.sqrt(worst) if has_floats and worst < LARGEST else worst


def bounded(distance: float) -> float:
    """Keep a distance between 0, which rounding can take it below, and `LARGEST`."""
    return max(0.0, distance) if distance < LARGEST else LARGEST
