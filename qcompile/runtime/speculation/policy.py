"""How long each draft should be, for the most tokens a second.

Costs are in units of a *plain* step, which runs one token of each text. A *slope* is what one more row adds to that.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from qcompile.system.threads import thread_count

ROWS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
"""The sizes of step that are timed and chosen among. Kernels work in strips of rows, so a cost is far from linear."""

_SAMPLES = 5
_FORGET_EVERY = 256  # timed steps. Without it, a size that was once timed on a busy machine would never be run again
_OPTIMISM = 0.8  # of a slope that is borrowed from the nearest size, so that a promising size gets timed
_STRIP = 5  # rows
_LEAST_GAIN = 1.02  # of longer drafts over shorter ones, since they lose more where the estimates are wrong


class Samples(list[float]):
    """The latest few measurements of one thing."""

    def add(self, value: float, kept: int = _SAMPLES) -> None:
        self.append(value)
        del self[:-kept]

    @property
    def median(self) -> float:
        """The lower one, since noise only adds time."""
        return sorted(self)[(len(self) - 1) // 2]


class Slopes:
    """The slope at each of `ROWS`, for one model, one number of threads, and about so many `texts`."""

    def __init__(self, texts: int) -> None:
        self._prior = 1 / (texts + 3)  # as if reading the weights took as long as three rows
        self._texts, self._most_borrowed = texts, 0.65 / texts  # so that sure drafts are tried after any bad timing
        self._samples, self._steps = [Samples() for _ in ROWS], 0
        self._estimate()

    def at(self, rows: int) -> float:
        return self._slopes[bisect.bisect_left(ROWS, rows)]

    def record(self, rows: int, slope: float) -> None:
        self._samples[bisect.bisect_left(ROWS, rows)].add(max(0.0, slope))
        self._estimate()

    def age(self) -> None:
        """Count a step."""
        self._steps += 1
        if self._steps % _FORGET_EVERY == 0:
            self._samples = [Samples(x[1:]) for x in self._samples]
            self._estimate()

    def _estimate(self) -> None:
        known = {size: x.median for size, x in enumerate(self._samples) if len(x) > 1}

        def guess(size: int) -> float:
            if (nearest := min(known, key=lambda other: abs(other - size), default=None)) is None:
                return self._prior
            borrowed, timed = min(_OPTIMISM * known[nearest], self._most_borrowed), ROWS[nearest] - self._texts
            if size < nearest or (size == nearest + 1 and timed >= _STRIP):
                return borrowed
            # The few rows that fill a kernel's strip may be almost free, and say nothing of the next ones.
            untimed = ROWS[size] - ROWS[nearest]
            return (borrowed * timed + max(borrowed, self._prior) * untimed) / (timed + untimed)

        self._slopes = [known[size] if size in known else guess(size) for size in range(len(ROWS))]
        self.least = min(self._slopes)


class StepCosts:
    """What has been measured of one model's steps. All of its calls share this, on any thread."""

    def __init__(self) -> None:
        self._slopes: dict[tuple[int, int], Slopes] = {}

    def slopes(self, texts: int) -> Slopes:
        if (key := (thread_count(), bisect.bisect_right(ROWS, texts))) not in self._slopes:
            self._slopes[key] = Slopes(texts)
        return self._slopes[key]


class Costs(NamedTuple):
    """What drafts would add to the present step."""

    slopes: Slopes
    price: float  # of drafting one token of every text
    fixed: float  # of a step with any drafts, beyond what is timed
    replays: bool  # after a wrong guess, the step's good tokens are run again


def best_counts(
    chances: Sequence[Sequence[float]], width: int, costs: Costs, *, is_whole: bool
) -> tuple[float, list[int]]:
    """Choose how many tokens each group drafts. Also gives the expected speed, relative to plain steps.

    Args:
        chances: of each group, as `Drafter.chances` gives them.
        width: the texts in each group.
        is_whole: a group drafts all that it has chances for, or nothing.
    """
    ranked = sorted(
        (-(sum(own) / len(own) if is_whole else chance), group, depth)
        for group, own in enumerate(chances)
        for depth, chance in enumerate(own)
    )
    texts, (slopes, price, fixed, replays) = width * len(chances), costs
    counts, rows, tokens, replayed = [0] * len(chances), texts, float(texts), 0.0
    best = 1.0, counts.copy()
    for taken, (_, group, depth) in enumerate(ranked, 1):
        own = chances[group]
        counts[group], rows, tokens = depth + 1, rows + width, tokens + width * own[depth]
        replayed += replays * width * (depth + 1) * ((own[depth - 1] if depth else 1) - own[depth])
        if rows > ROWS[-1]:
            break
        fills_a_size = rows + width > ROWS[bisect.bisect_left(ROWS, rows)]
        if depth + 1 == len(own) if is_whole else fills_a_size or taken == len(ranked):
            cost = 1 + fixed + slopes.at(rows) * (rows - texts + replayed) + price * (rows - texts) / texts
            if tokens / texts / cost > _LEAST_GAIN * best[0]:
                best = tokens / texts / cost, counts.copy()
    return best
