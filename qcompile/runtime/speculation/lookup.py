"""Prompt lookup: find where the text's last tokens occurred before, and guess what followed them there."""

import bisect
import itertools
from array import array
from collections.abc import Mapping, Sequence, Set
from typing import Self

from qcompile.runtime.speculation.drafter import Acceptance, Drafter, Drafts

# For a match of at least so many tokens, the chance that it goes on for one more, until the text shows otherwise.
_PRIORS = {2: 0.45, 3: 0.62, 4: 0.75, 6: 0.85, 10: 0.91, 20: 0.96, 40: 0.98}
_LONGEST = max(_PRIORS)
_CLASSES = [bisect.bisect_right(list(_PRIORS), length) - 1 for length in range(_LONGEST + 1)]
_TRIES = 8  # the latest occurrences of a pair that are compared
_TRUSTED = 8  # a match of this length is followed with no search for a longer one


class Match:
    """The longest known match of a text's end: `length` tokens that are also just before `place`.

    Each pair of neighbouring tokens is chained to its previous occurrence, as in LZ77. So a new token costs the same
    in a text of any length. Every token also scores the guess for it, whether or not that was drafted.
    """

    def __init__(self, ids: "array[int]", most_compared: int | None) -> None:
        self._ids, self._most_compared = ids, most_compared or _LONGEST
        self._latest: dict[int, int] = {}  # for each pair, the place after its last occurrence
        self._earlier = array("q", [0, 0])  # for each place, the one before it with the same pair, or 0
        self._acceptance = [Acceptance(prior) for prior in _PRIORS.values()]
        self._start = len(ids)  # the prompt is indexed, but says nothing of how the model copies
        self.place = self.length = 0

    def update(self) -> int:
        """Read the text's new tokens, and give the match's length."""
        ids, latest, earlier = self._ids, self._latest, self._earlier
        for end in range(len(earlier), len(ids) + 1):
            token = ids[end - 1]
            if length := self.length:
                is_right = ids[self.place] == token
                self._acceptance[_CLASSES[min(length, _LONGEST)]].record(is_right)
                self.place, self.length = self.place + 1, (length + 1) * is_right
            earlier.append(place := latest.get(pair := (ids[end - 2] << 32) + token, 0))
            latest[pair] = end
            if place and end >= self._start and self.length < _TRUSTED:
                self._search(place, end)
        return self.length

    def _search(self, place: int, end: int) -> None:
        ids = self._ids
        for _ in range(_TRIES):
            length, most = 2, min(place, self._most_compared)
            while length < most and ids[place - 1 - length] == ids[end - 1 - length]:
                length += 1
            if length > self.length:
                self.place, self.length = place, length
            if not (place := self._earlier[place]):
                return

    def chance(self, depth: int) -> float:
        """The chance that the match goes on for one more token, once it has for `depth`."""
        return self._acceptance[_CLASSES[min(self.length + depth, _LONGEST)]].chance

    def following(self, count: int) -> list[int]:
        """A match that runs into the text's end is a loop, and goes round it."""
        return list(itertools.islice(itertools.cycle(self._ids[self.place : self.place + count]), max(0, count)))


class Lookup(Drafter):
    """Drafts from each text's own earlier tokens. `most_compared` bounds the n-grams that choose among places.

    A draft ends before any of `stops`: the text would end there, and need no more logits.
    """

    def __init__(self, texts: Sequence["array[int]"], stops: Set[int], most_compared: int | None) -> None:
        self._matches, self._stops = [Match(ids, most_compared) for ids in texts], stops

    def has_guess(self, floor: float) -> bool:
        for match in self._matches:  # noqa: SIM110  (this runs at every token, and a generator is slow out of cache)
            if not match.update() or match.chance(0) <= floor:
                return False
        return True

    def chances(self, most: int, floor: float) -> list[float]:
        if not self.has_guess(floor):
            return []
        chances, chance = [], 1.0
        for depth, token in enumerate(self._matches[0].following(most)):
            for match in self._matches:
                chance *= match.chance(depth)
            if chance <= floor or token in self._stops:
                break
            chances.append(chance)
        return chances

    @classmethod
    def draft(cls, counts: Mapping[Self, int]) -> list[Drafts]:
        return [[match.following(count) for match in own._matches] for own, count in counts.items()]
