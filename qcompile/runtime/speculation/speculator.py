"""One step of speculation on a session: choose the drafts, time the step, and take back what was rejected."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Self
from weakref import WeakKeyDictionary

from qcompile.errors import warn
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.sampling import Sampler
from qcompile.runtime.session import LONGEST_DRAFT, CachedSequence, Session
from qcompile.runtime.speculation.assistant import Assistant, Assisted
from qcompile.runtime.speculation.drafter import Drafter, Drafts, within
from qcompile.runtime.speculation.lookup import Lookup
from qcompile.runtime.speculation.policy import Costs, Samples, StepCosts, best_counts

_LOOKUP_TOKENS, _ASSISTANT_TOKENS = 31, 15  # the most, unless the caller says
_ASSISTANT_PRICE = 0.1  # until it has been timed
_PRICE_STEPS = 2048  # for which a timed price holds, if it keeps its drafter from running again
_PLAIN_EVERY = 32  # steps, since drafts are timed against a plain step
_PLAIN_SAMPLES, _UNTIMED = 3, 15  # the timings of plain steps that count, and the most steps between two
# Choosing a draft, and laying out the plain step after it, lie outside a step's timing. The second is of a plain step.
_HOST_SECONDS, _MOST_HOST_SHARE = 4e-4, 0.2
_SURE = 0.9  # a chance that always gets a look
_SURPRISE = 1.3  # a step that takes so much longer than expected may mean that the machine has got busy

_COSTS: WeakKeyDictionary[Decoder, StepCosts] = WeakKeyDictionary()


@dataclass(eq=False, slots=True)
class Group:
    """Texts that advance together: the rows of a call to `generate`, or one request. The caller extends `texts`."""

    texts: Sequence["array[int]"]  # without padding
    end: int  # the length at which the first text must stop
    lead: int  # how far the highest position lies beyond the first text's
    drafters: list[Drafter]  # one for each of the speculator's sources
    drafts: Drafts = field(default_factory=list)  # of the step that is being verified, if it has any
    drafter: Drafter | None = None  # which wrote those
    marks: list[tuple[CachedSequence, int, CachedSequence | None]] = field(default_factory=list)  # before that step

    @property
    def assisted(self) -> Assisted | None:
        return last if isinstance(last := self.drafters[-1], Assisted) else None

    def has_guessed(self, depth: int) -> bool:
        """Whether every text's newest token is its draft's at `depth`, so that the step has the logits after it."""
        drafts = self.drafts
        return bool(drafts) and depth < len(drafts[0]) and [x[depth] for x in drafts] == [x[-1] for x in self.texts]


@dataclass(eq=False, slots=True)
class _Source:
    """A kind of drafter, with its settings and its cost."""

    kind: type[Drafter]
    most: int
    is_whole: bool = False  # its drafts have that length, or are left out
    first_price: float = 0.0
    prices: Samples = field(default_factory=Samples)

    @property
    def price(self) -> float:
        """As in `Costs`. The first timing may include a whole prompt."""
        return self.prices.median if len(self.prices) > 1 else self.first_price


class Speculator:
    """Drafts for the groups of one session, which must all have as many texts.

    For a step in which each text has one new token, unless it `skips`, call `propose`, run each text's token and draft
    with all their logits, and call `measure`. Then choose tokens while `Group.has_guessed`, and call `settle`.

    Timings vary from run to run. So they steer the drafts only where the session `is_exact`, and cannot change a bit.
    """

    def __init__(
        self, decoder: Decoder, session: Session, options: GenerationOptions, assistant: Assistant | None
    ) -> None:
        self._session, self._assistant, self._options = session, assistant, options
        self._vocabulary, self._sources = decoder.limits.vocabulary, list[_Source]()
        if (length := options.prompt_lookup_num_tokens) or (length is None and session.is_exact):
            self._sources.append(_Source(Lookup, min(length or _LOOKUP_TOKENS, LONGEST_DRAFT), is_whole=bool(length)))
        if assistant:
            most = min(int(options.num_assistant_tokens or _ASSISTANT_TOKENS), LONGEST_DRAFT)
            self._sources.append(_Source(Assisted, most, first_price=_ASSISTANT_PRICE))
        self._costs = _COSTS.setdefault(decoder, StepCosts()) if session.is_exact else StepCosts()
        self._plain, self._since_plain = Samples(), 0  # the seconds of the latest plain steps, and the steps since
        self._untimed = 0  # the steps that may yet be skipped
        self._fixed = self._floor = 0.0  # as in `Costs`, and the least chance that is worth a look
        self._texts = self._rows = 0  # of the present step
        self._slopes, self._began = self._costs.slopes(1), 0.0
        self.drafted = self.accepted = self._steps = 0

    @classmethod
    def of(
        cls, decoder: Decoder, session: Session, options: GenerationOptions, assistant: Assistant | None
    ) -> Self | None:
        """`None` if nothing would draft."""
        if not session.takes_drafts:
            if assistant or options.prompt_lookup_num_tokens:
                warn("Running without speculation, which needs a decode step with a paged cache.")
            return None
        return made if (made := cls(decoder, session, options, assistant))._sources else None

    def follow(
        self, texts: Sequence["array[int]"], sampler: Sampler, stop_ids: Iterable[int], end: int, lead: int = 0
    ) -> Group:
        stops = frozenset(stop_ids if len(texts) == 1 else ())  # among several, one that has stopped is padded

        def drafter(source: _Source) -> Drafter:
            if self._assistant and source.kind is Assisted:
                return Assisted(self._assistant, texts, stops, sampler)
            return Lookup(texts, stops, self._options.max_matching_ngram_size)

        return Group(texts, end, lead, list(map(drafter, self._sources)))

    def skips(self, groups: Iterable[Group]) -> bool:
        """Whether this step needs neither `propose` nor `measure`. That is most steps of free text, so it is quick."""
        if not self._untimed:
            return False
        for group in groups:
            for drafter in group.drafters:
                if drafter.has_guess(self._floor):
                    return False
        self._untimed -= 1
        return True

    def propose(
        self, groups: Mapping[Group, Sequence[CachedSequence]], fits: Callable[[int], bool] | None = None
    ) -> bool:
        """Give drafts to the groups where they pay, if any. `fits` says whether there is so much more memory."""
        texts = sum(map(len, groups.values()))
        if texts != self._texts:
            self._texts, self._slopes = texts, self._costs.slopes(texts)
            self._plain.clear()
        self._rows, best, chosen = texts, 0.0, None
        if not self._session.is_exact or (self._plain and self._since_plain < _PLAIN_EVERY):
            for number, source in enumerate(self._sources):
                price = source.price
                floor = 0.0 if source.is_whole else texts * self._slopes.least + price
                chances = [self._chances(group, sequences, number, floor) for group, sequences in groups.items()]
                if not any(chances):
                    continue
                costs = Costs(self._slopes, price, self._fixed, self._session.overwrites)
                speed, counts = best_counts(chances, texts // len(groups), costs, is_whole=source.is_whole)
                if speed > best and any(counts):
                    best, chosen = speed, (number, {x: n for x, n in zip(groups, counts, strict=True) if n})
        if chosen and (fits is None or fits(self._bytes_needed(groups, *chosen))):
            self._draft(groups, *chosen)
        else:
            self._began = perf_counter()
        return self._rows > texts

    def _chances(self, group: Group, sequences: Sequence[CachedSequence], number: int, floor: float) -> list[float]:
        length = len(group.texts[0])
        most = min(self._sources[number].most, group.end - length - 1)
        if not (chances := group.drafters[number].chances(most, floor)):
            return chances
        return chances[: min(self._session.draft_room(x, length - 1 + group.lead) for x in sequences)]

    def _bytes_needed(
        self, groups: Mapping[Group, Sequence[CachedSequence]], number: int, counts: Mapping[Group, int]
    ) -> int:
        """The memory that drafts add to what the step needs anyway."""
        size, total = self._session.bytes_for, 0
        for group, count in counts.items():
            total += group.drafters[number].bytes_needed(count)
            for x in groups[group]:
                total += size(x.length + 1 + count) - size(x.length + 1) + self._session.overwrites * size(1)
        return total

    def _draft(
        self, groups: Mapping[Group, Sequence[CachedSequence]], number: int, counts: Mapping[Group, int]
    ) -> None:
        source, began = self._sources[number], perf_counter()
        written = source.kind.draft({group.drafters[number]: count for group, count in counts.items()})
        self._began = perf_counter()
        for group, drafts in zip(counts, written, strict=True):
            if drafts[0]:
                group.drafts, group.drafter = [within(x, self._vocabulary) for x in drafts], group.drafters[number]
                group.marks = [(x, x.length, self._session.checkpoint(x)) for x in groups[group]]
                self._rows += len(drafts) * len(drafts[0])
        if self._session.is_exact and self._rows > self._texts:
            source.prices.add((self._began - began) / self._plain.median * self._texts / (self._rows - self._texts))

    def measure(self) -> None:
        """Record how long the step has taken since `propose`."""
        if not self._session.is_exact:
            return
        seconds, extra = perf_counter() - self._began, self._rows - self._texts
        self._slopes.age()
        self._steps += 1
        if self._steps % _PRICE_STEPS == 0:
            self._sources[-1].prices.clear()
        if not extra:
            self._plain.add(seconds, _PLAIN_SAMPLES)
            self._since_plain, self._untimed = 0, _UNTIMED * (len(self._plain) == _PLAIN_SAMPLES)
            if not self._sources[0].is_whole:
                self._fixed = min(_HOST_SECONDS / self._plain.median, _MOST_HOST_SHARE)
                self._floor = min(self._texts * self._slopes.least + self._fixed, _SURE)
            return
        cost = seconds / self._plain.median
        if self._since_plain and cost > _SURPRISE * (1 + extra * self._slopes.at(self._rows)):
            self._plain.clear()
        else:
            self._slopes.record(self._rows, (cost - 1) / extra)
        self._since_plain += 1

    def settle(self, group: Group, accepted: int) -> None:
        """Take back all of a group's drafts but the `accepted` tokens. A recurrence then lacks those too."""
        if group.drafter is None:
            return
        for sequence, length, checkpoint in group.marks:
            self._session.rewind(sequence, length + 1 + accepted, checkpoint)
        group.drafter.settle(accepted)
        self.drafted += len(group.drafts) * len(group.drafts[0])
        self.accepted += len(group.drafts) * accepted
        group.drafts, group.drafter, group.marks = [], None, []
