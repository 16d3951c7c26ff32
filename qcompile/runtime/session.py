"""The interface on which `generate`, `past_key_values` and the server are written, for every device."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.state import State

DRAWING = threading.Lock()
"""Hold this to draw from a GPU's default generator, which cannot be used while another thread begins a capture."""

SAVED_BEFORE_END = 8
"""How far before a prompt's end to save a copy. A chat's next prompt may lack the last few tokens of this one."""

LEAST_UNSAVED = 32
"""Fewer tokens than this are quicker to run again than a saved copy is worth."""

LONGEST_DRAFT = 64
"""The most tokens that `rewind` takes back. A window keeps so many slots beyond its reach."""

_SAVED_COPIES = 4  # of each sequence: the first, and the latest ones


@dataclass(eq=False, slots=True)
class CachedSequence:
    """What a session keeps of one text. A new one is empty, and its memory is freed with the last reference to it."""

    length: int = 0  # in slots, padding included
    states: Any = None  # in the session's own form
    saved: tuple["CachedSequence", ...] = ()  # from `Session.save`. Nothing is appended to these
    is_spoiled: bool = False  # a call failed after it may have begun to overwrite the states


class Run(NamedTuple):
    """`count` new tokens for a sequence, of which the last `keep` give logits."""

    sequence: CachedSequence
    count: int  # type: ignore[assignment]
    keep: int = 1
    highest: int = 0  # a position that the original would have in the same call, since that chooses a phase


class Tokens(NamedTuple):
    """Tokens and what goes with them, all of one shape. Only `ids` may be on a GPU."""

    ids: Tensor  # int64
    positions: Tensor  # int64
    real: Tensor | None = None  # boolean, and false at padding, which is hidden from this and all later tokens

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(change(self.ids), change(self.positions), None if self.real is None else change(self.real))

    def cut(self, start: int, end: int | None = None) -> Self:
        return self.map(lambda x: x[..., start:end])

    def flat(self) -> Self:
        return self.map(Tensor.flatten)

    @property
    def mask(self) -> Tensor:
        return torch.ones_like(self.positions, dtype=torch.bool) if self.real is None else self.real

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The parts end to end, along their last axis."""
        real = torch.cat([x.mask for x in parts], -1) if any(x.real is not None for x in parts) else None
        return cls(torch.cat([x.ids for x in parts], -1), torch.cat([x.positions for x in parts], -1), real)


class Session(ABC):
    """Runs new tokens for any of its sequences, and forks them. A fork at an earlier length is how one goes back.

    A session serves one thread at a time. Sessions of the same step and kind can take each other's sequences.
    """

    is_exact = False  # a token's logits have the same bits however its text is cut into calls
    takes_drafts = True  # a token's logits do not depend on later ones, and going back keeps the earlier states

    def __init__(self, device: torch.device, *, forgets: bool = False) -> None:
        self.device = device
        self.forgets = forgets  # as in `Step`: going back then needs a saved copy
        self.overwrites = forgets  # even a few slots back needs one, so `rewind` returns to its checkpoint

    def run(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        """Append contiguous `tokens`, which lie run by run. Gives the float32 logits `[kept, V]`, in order.

        A call that fails appends nothing. If the session `forgets`, it also spoils the sequences, which can then only
        be forked. On a GPU, checking the tokens would wait for the device, so those that the model lacks are clamped.
        """
        (ids, positions, real), starts, total = tokens, {}, 0  # plain loops: a decode step finds this code out of cache
        for sequence, count, keep, _ in runs:
            if sequence in starts or not count or not 0 <= keep <= count:
                raise ValueError("each run needs a sequence of its own, and a token for each of its logits")
            if sequence.is_spoiled:
                raise QCompileError("An earlier call failed after it had begun to overwrite this sequence's states.")
            starts[sequence] = sequence.length
            total += count
        for x, dtype in ((ids, torch.int64), (positions, torch.int64), (real, torch.bool)):
            if x is not None and not (x.dtype is dtype and x.numel() == total > 0 and x.is_contiguous()):
                raise ValueError("the tokens do not fit their runs, or are not int64")
            if x is not None and not (x.is_cpu or (x is ids and x.device == self.device)):
                raise ValueError(f"the ids must be int64 on {self.device} or on the host, and the rest on the host")
        try:
            logits = self._run(runs, tokens)
            for sequence, count, _, _ in runs:
                sequence.length = starts[sequence] + count
        except BaseException:
            for sequence, start in starts.items():
                sequence.length, sequence.is_spoiled = start, self.forgets
            raise
        return logits

    def repeat(self, sequences: Sequence[CachedSequence], ids: Tensor, positions: Tensor) -> Tensor | None:
        """Append one token to each sequence by a short cut, where the last `run` did that with these very tensors.

        Gives logits that the next `repeat` overwrites, or `None` with nothing appended if it takes a `run`.
        """
        return None

    def resumable(self, sequence: CachedSequence, length: int) -> int:
        """The most of a sequence's first `length` slots that a fork can hold."""
        return self._best_source(sequence, length)[0]

    def fork(self, sequence: CachedSequence, length: int | None = None) -> CachedSequence:
        """A sequence of its own, with the `resumable` part of the first `length` slots. By default that is all."""
        length, source = self._best_source(sequence, sequence.length if length is None else length)
        saved = tuple(x for x in sequence.saved if x.length <= length)
        return CachedSequence(length, self._forked(source, length), saved) if length else CachedSequence()

    def save(self, sequence: CachedSequence) -> None:
        """Make sure that a later fork can come back to the present length."""
        if self.forgets and sequence.length and sequence.length not in (x.length for x in sequence.saved):
            saved = (*sequence.saved, CachedSequence(sequence.length, self._forked(sequence, sequence.length)))
            sequence.saved = saved[:1] + saved[1:][1 - _SAVED_COPIES :]

    def draft_room(self, sequence: CachedSequence, position: int) -> int:
        """How many drafted tokens may follow the sequence's next one, which is at `position`, in the same call."""
        return LONGEST_DRAFT

    def checkpoint(self, sequence: CachedSequence) -> CachedSequence | None:
        """What one `rewind` needs in order to take back the tokens that are run next. Nothing else can use it."""
        return self.fork(sequence) if self.overwrites else None

    def rewind(self, sequence: CachedSequence, length: int, checkpoint: CachedSequence | None) -> None:
        """Drop a rejected draft's slots, from `length` on, in place. The sequence must not have been forked past those.

        If the session `overwrites`, all slots since the checkpoint may go, and the caller runs the good ones again.
        """
        if length >= sequence.length:
            return
        if checkpoint is None or self._reaches(sequence, length):
            sequence.states, sequence.length = self._forked(sequence, length), length
        else:
            sequence.states, sequence.length = checkpoint.states, checkpoint.length

    def _best_source(self, sequence: CachedSequence, length: int) -> tuple[int, CachedSequence]:
        sources = ((min(length, x.length), x) for x in (sequence, *sequence.saved) if not x.is_spoiled)
        able = [(at, x) for at, x in sources if at and (at == x.length or self._reaches(x, at))]
        return max(able, key=lambda pair: pair[0], default=(0, sequence))

    def attend_to(self, sequences: Sequence[CachedSequence], tensors: Sequence[State], padding: Tensor) -> None:
        """Give new sequences the keys and values `[B, G, S, width]` of each of `Step.crosses`.

        A key is hidden where `padding [B, S]` is 0.
        """
        raise TypeError(f"a {type(self).__name__} has no cross-attention")

    def restore(self, states: Sequence[State], real: Tensor) -> list[CachedSequence]:
        """Make sequences for texts that have been run elsewhere, whose real tokens `real [B, T]` shows on the host.

        `states` has one entry for each of `Step.states`, as `ir/state/` defines them, on this session's device.
        Attention's keys and values are those of the last slots, and cover all that a later query sees.
        """
        raise TypeError(f"a {type(self).__name__} cannot take over states")

    @abstractmethod
    def bytes_for(self, length: int) -> int:
        """The most memory that one sequence of this length holds between calls, without its saved copies."""

    def bytes_held(self, sequences: Iterable[CachedSequence]) -> int:
        """The memory that `sequences` hold, which must be all of this session's."""
        return sum(self.bytes_for(x.length) for sequence in sequences for x in (sequence, *sequence.saved))

    @abstractmethod
    def _run(self, runs: Sequence[Run], tokens: Tokens) -> Tensor:
        """`run`, for checked arguments. It need not update the lengths."""

    @abstractmethod
    def _forked(self, sequence: CachedSequence, length: int) -> Any:
        """The states at a length that the sequence has or `_reaches`. Appending to one must not change the other."""

    def _reaches(self, sequence: CachedSequence, length: int) -> bool:
        """Whether the sequence's own states can go back to a shorter `length`."""
        return not self.forgets


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the tokens with which two texts both begin."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def by_rectangles(
    runs: Sequence[Run],
    tokens: Tokens,
    run_rectangle: Callable[[list[CachedSequence], Tokens, int], Tensor],
    key: Callable[[CachedSequence], Hashable] = lambda sequence: sequence.length,
) -> Tensor:
    """Run neighbours that are alike as one batch `[B, L]`. `run_rectangle` gives `[B * keep, V]`, for `keep > 0`."""
    results, start, tokens = [], 0, tokens.flat()
    for (count, keep, _), group in itertools.groupby(runs, lambda run: (run.count, run.keep, key(run.sequence))):
        sequences = [run.sequence for run in group]
        part = tokens.cut(start, start := start + count * len(sequences))
        logits = run_rectangle(sequences, part.map(lambda x: x.view(-1, count)), max(keep, 1))  # noqa: B023
        results.append(logits if keep else logits[:0])
    return results[0] if len(results) == 1 else torch.cat(results)
