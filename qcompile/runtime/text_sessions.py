"""Sessions that keep each sequence's text, because they have to run it again."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcompile.runtime.session import LONGEST_DRAFT, CachedSequence, Run, Session, Tokens, by_rectangles
from qcompile.runtime.step_graph import Step
from qcompile.runtime.transfer import upload

_TEXT_BYTES = 17  # for each token


class Text(NamedTuple):
    """A sequence's tokens, and whatever has been computed from them."""

    tokens: Tokens
    computed: Any = None


def whole_text(sequence: CachedSequence, new: Tokens, device: torch.device) -> Tokens:
    """A copy of the sequence's tokens and the `new` ones."""
    earlier = [sequence.states.tokens.cut(0, sequence.length)] if sequence.length else []
    return Tokens.joined([*earlier, new._replace(ids=upload(new.ids, device))])


def whole_texts(sequences: Sequence[CachedSequence], new: Tokens, device: torch.device) -> Tokens:
    """`whole_text` for a batch. It also gives each sequence its text, of which only its length counts."""
    texts = [whole_text(x, new.map(lambda part: part[row]), device) for row, x in enumerate(sequences)]  # noqa: B023
    for sequence, text in zip(sequences, texts, strict=True):
        sequence.states = Text(text, sequence.states and sequence.states.computed)
    return Tokens.joined(texts).map(lambda x: x.view(len(texts), -1))


class UncachedSession(Session):
    """Runs `forward(input_ids, attention_mask, position_ids) -> logits` over all the tokens so far, at every step."""

    takes_drafts = False

    def __init__(self, forward: Callable[..., Tensor], device: torch.device) -> None:
        super().__init__(device)
        self._forward = forward

    def _run(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        return by_rectangles(runs, tokens, self._run_rectangle)

    @torch.no_grad()
    def _run_rectangle(self, sequences: list[CachedSequence], new: Tokens, keep: int) -> Tensor:
        text = whole_texts(sequences, new, self.device)
        logits = self._forward(text.ids, upload(text.mask.long(), self.device), upload(text.positions, self.device))
        return logits[:, -keep:].flatten(0, 1).float()

    def _forked(self, sequence: CachedSequence, length: int) -> Text:
        return sequence.states

    def bytes_for(self, length: int) -> int:
        return length * _TEXT_BYTES


class PhasedSession(Session):
    """Serves a graph with several phases (`ir/phases.py`). `step_at` gives the step for a highest position.

    A new phase changes the states of earlier tokens too, so the text is run again. What is `computed` of a text is
    the step of its phase, and a sequence of that step's session.
    """

    def __init__(self, step_at: Callable[[int], Step], open: Callable[[Step], Session]) -> None:
        self._step_at, self._open, first = step_at, open, step_at(0)
        self._sessions = {first: open(first)}
        super().__init__(first.device, forgets=first.forgets)
        self.is_exact, self.overwrites = self._sessions[first].is_exact, self._sessions[first].overwrites

    def _session_of(self, step: Step) -> Session:
        if step not in self._sessions:
            self._sessions[step] = self._open(step)
        return self._sessions[step]

    def _run(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        jobs, texts, start, tokens = [], [], 0, tokens.flat()
        for sequence, count, keep, highest in runs:
            text, step = whole_text(sequence, tokens.cut(start, start := start + count), self.device), self._step_at(0)
            while step.end_position is not None and max(highest, int(text.positions.max())) >= step.end_position:
                step = self._step_at(step.end_position)
            earlier, inner = sequence.states.computed if sequence.length else (None, None)
            if inner is None or earlier is not step or inner.length != sequence.length:
                inner = CachedSequence()
            jobs.append((step, Run(inner, len(text.ids) - inner.length, keep), text.cut(inner.length)))
            texts.append(Text(text, (step, inner)))
        results = []
        for step, group in itertools.groupby(jobs, lambda job: job[0]):
            _, inner_runs, parts = zip(*group, strict=True)
            results.append(self._session_of(step).run(inner_runs, Tokens.joined(parts)))
        for run, made in zip(runs, texts, strict=True):
            run.sequence.states = made
        return torch.cat(results)

    def draft_room(self, sequence: CachedSequence, position: int) -> int:
        """A draft stays in the sequence's phase, since a later one would change the logits of the tokens before it."""
        step, inner = sequence.states.computed
        room = LONGEST_DRAFT if step.end_position is None else step.end_position - 1 - position
        return max(0, min(room, LONGEST_DRAFT)) if inner.length == sequence.length else 0

    def checkpoint(self, sequence: CachedSequence) -> CachedSequence | None:
        step, inner = sequence.states.computed
        return self._session_of(step).checkpoint(inner)

    def rewind(self, sequence: CachedSequence, length: int, checkpoint: CachedSequence | None) -> None:
        step, inner = sequence.states.computed
        self._session_of(step).rewind(inner, length, checkpoint)
        sequence.length = inner.length

    def _reaches(self, sequence: CachedSequence, length: int) -> bool:
        step, inner = sequence.states.computed
        return self._session_of(step).resumable(inner, length) == length

    def _forked(self, sequence: CachedSequence, length: int) -> Text:
        step, inner = sequence.states.computed
        return Text(sequence.states.tokens, (step, self._session_of(step).fork(inner, length)))

    def bytes_for(self, length: int) -> int:
        return self._sessions[self._step_at(0)].bytes_for(length)

    def bytes_held(self, sequences: Iterable[CachedSequence]) -> int:
        computed = [x.states.computed for sequence in sequences for x in (sequence, *sequence.saved) if x.states]
        return sum(x.bytes_held(inner for own, inner in computed if own is step) for step, x in self._sessions.items())
