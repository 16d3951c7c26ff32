"""What guesses the next tokens, and how often it has been right."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

Drafts = list[list[int]]
"""The guessed tokens of each text in a group. All have as many."""

_FIRST_WEIGHT, _MOST_WEIGHT = 12, 32  # in guesses: what the prior counts for, and how far back the memory goes


class Drafter(ABC):
    """Guesses for a group of texts that advance together. It reads their arrays of ids, which the caller extends."""

    def has_guess(self, floor: float) -> bool:
        """A quick test, which is false only if there are no `chances` above `floor`."""
        return True

    @abstractmethod
    def chances(self, most: int, floor: float) -> list[float]:
        """For each length up to `most`, the chance that drafts so long are right in every text, if above `floor`."""

    @classmethod
    @abstractmethod
    def draft(cls, counts: Mapping[Self, int]) -> Sequence[Drafts]:
        """Guess up to so many tokens for each of several groups."""

    def bytes_needed(self, count: int) -> int:
        """The memory for caches that drafting so many tokens would add."""
        return 0

    def settle(self, accepted: int) -> None:  # noqa: B027
        """Learn how many tokens of the last draft were right."""


class Acceptance:
    """The share of guesses that were right, which starts at a prior and follows the latest ones."""

    __slots__ = ("_weight", "chance")

    def __init__(self, prior: float) -> None:
        self.chance, self._weight = prior, _FIRST_WEIGHT

    def record(self, is_right: bool) -> None:
        self._weight += self._weight < _MOST_WEIGHT
        self.chance += (is_right - self.chance) / self._weight


def within(tokens: Sequence[int], vocabulary: int) -> list[int]:
    """The tokens, with 0 for any that a model lacks, such as a picture's. At worst that spoils a guess."""
    return [token if 0 <= token < vocabulary else 0 for token in tokens]
