"""Drafts from a smaller model with the same vocabulary."""

import math
import sys
from array import array
from collections.abc import Mapping, Sequence, Set
from typing import Self

import torch
from torch import Tensor

from qcompile.runtime.decoder import Decoder
from qcompile.runtime.sampling import Sampler, best_tokens
from qcompile.runtime.session import CachedSequence, Run, Tokens
from qcompile.runtime.speculation.drafter import Acceptance, Drafter, Drafts, within

_PRIOR = 0.75  # the chance that a drafted token is right
_PATIENCE = 64  # the tokens for which an assistant that did not pay is left out at first. It then grows fourfold
_FIRST_POSITIONS = 1024


class Assistant:
    """The smaller model, with one session for all the texts that it assists.

    Args:
        width: of the larger model's logits.
        sampled_on: the device on which the larger model's tokens are sampled.
        chunk: the most tokens that it reads in a step, while it catches up with texts.
    """

    def __init__(self, decoder: Decoder, width: int, sampled_on: torch.device, chunk: int = sys.maxsize) -> None:
        limits = decoder.limits
        self.vocabulary, self.context = limits.vocabulary, limits.context or sys.maxsize
        self.session = decoder.session(min(_FIRST_POSITIONS, self.context))
        self.width, self.sampled_on, self.chunk = width, sampled_on, chunk

    def run(self, parts: Sequence[tuple[CachedSequence, Sequence[int]]], keep: int = 1) -> Tensor:
        """Append tokens to sequences. Gives the last logits of each, cut or padded to the larger model's."""
        runs, ids, positions = list[Run](), array("q"), array("q")
        for sequence, tokens in parts:
            runs.append(Run(sequence, len(tokens), keep))
            ids.extend(within(tokens, self.vocabulary))
            positions.extend(range(sequence.length, sequence.length + len(tokens)))
        logits = self.session.run(runs, Tokens(*(torch.frombuffer(x, dtype=torch.int64) for x in (ids, positions))))
        missing = self.width - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits


class Assisted(Drafter):
    """Drafts with an assistant. Under sampling, it draws with the noise that `sampler` will draw with next.

    The two models then choose alike nearly as often as under the usual rejection rule, and a seed keeps its tokens.
    """

    def __init__(self, assistant: Assistant, texts: Sequence["array[int]"], stops: Set[int], sampler: Sampler) -> None:
        self._assistant, self._texts, self._stops, self._sampler = assistant, texts, stops, sampler
        self.sequences = [CachedSequence() for _ in texts]  # each holds a beginning of its text
        self._acceptance, self._patience = Acceptance(_PRIOR ** len(texts)), _PATIENCE
        self._last_used = len(texts[0])
        self._drafts: Drafts = []
        self._marks: list[tuple[int, CachedSequence | None]] = []  # each text's length and checkpoint, before those

    def chances(self, most: int, floor: float) -> list[float]:
        if len(self._texts[0]) - self._last_used > self._patience:  # only drafting shows whether it has got better
            self._acceptance, self._patience = Acceptance(_PRIOR ** len(self._texts)), 4 * self._patience
        most = min(most, self._assistant.context - max(map(len, self._texts)))
        chances = (self._acceptance.chance**length for length in range(1, most + 1))
        return [chance for chance in chances if chance > floor]

    def bytes_needed(self, count: int) -> int:
        session = self._assistant.session
        pairs = zip(self._texts, self.sequences, strict=True)
        growth = sum(session.bytes_for(len(ids) + count) - session.bytes_for(x.length) for ids, x in pairs)
        return growth + session.overwrites * len(self._texts) * session.bytes_for(1)

    @classmethod
    def draft(cls, counts: Mapping[Self, int]) -> list[Drafts]:
        """The groups draft as one batch. One that is further behind than the chunk allows only reads on."""
        assistant, active = next(iter(counts))._assistant, list[Self]()
        left = assistant.chunk
        for own in counts:
            own._drafts, unread = [[] for _ in own._texts], own._unread()
            if (size := sum(len(tokens) for _, tokens in unread)) <= max(left, 2 * len(unread)):
                active.append(own)
            elif left > 0:
                assistant.run([(x, tokens[: min(left, len(tokens) - 1)]) for x, tokens in unread if len(tokens) > 1], 0)
            left -= size
        previews = {own: own._sampler.preview((), assistant.sampled_on) for own in active if own._sampler.filters}
        parts = [part for own in active for part in own._unread()]
        while active:
            logits, row = assistant.run(parts), 0
            for own in active:
                own._extend(logits[row : (row := row + len(own._texts))], previews.get(own))
            active = [own for own in active if len(own._drafts[0]) < counts[own] and own._can_go_on()]
            parts = [(x, draft[-1:]) for own in active for x, draft in zip(own.sequences, own._drafts, strict=True)]
        return [own._drafts for own in counts]

    def _unread(self) -> list[tuple[CachedSequence, Sequence[int]]]:
        return [(x, ids[x.length :]) for x, ids in zip(self.sequences, self._texts, strict=True)]

    def _can_go_on(self) -> bool:
        """Whether the last drafted token has a sequel, and can be run and then taken back."""
        if self._drafts[0][-1] in self._stops:
            return False
        return all(self._assistant.session.draft_room(x, x.length - 1) for x in self.sequences)

    def _extend(self, logits: Tensor, preview: Sampler | None) -> None:
        if not self._drafts[0]:
            self._marks = [(x.length, self._assistant.session.checkpoint(x)) for x in self.sequences]
        if preview:
            no_text = torch.zeros(len(logits), 1, dtype=torch.int64, device="cpu")  # it has no processors
            tokens = preview.choose(logits.to(self._assistant.sampled_on), no_text, 1)
        else:
            tokens = best_tokens(logits)
        for draft, token in zip(self._drafts, tokens, strict=True):
            draft.append(max(0, token))

    def settle(self, accepted: int) -> None:
        for depth in range(min(accepted + 1, len(self._drafts[0]))):
            self._acceptance.record(depth < accepted)
        for sequence, (length, checkpoint) in zip(self.sequences, self._marks, strict=True):
            self._assistant.session.rewind(sequence, length + accepted, checkpoint)
        self._last_used, self._marks = len(self._texts[0]), []

    def forget(self) -> None:
        """Free the assistant's cache of these texts."""
        self.sequences, self._marks = [CachedSequence() for _ in self._texts], []
