"""Sequences that advance together, as the rows of a call to `generate` do."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.state import State
from qcompile.runtime.session import CachedSequence, Run, Session, Tokens
from qcompile.system.memory import free_memory

_FIRST_POSITIONS = 4096  # a limit on the length may be far more than a text will need


class PicturesRead(NamedTuple):
    """What a text owes to a prompt with pictures or sound, which only the model's own code can run."""

    length: int  # of that prompt
    shift: Tensor  # [B, 1]: how far each later token's position lies from that in a plain text
    digest: bytes  # of the model's inputs, other than the tokens


class Batch:
    """`size` sequences of one length. It is refused unless there is memory for `capacity` slots in each."""

    def __init__(self, open_session: Callable[[int], Session], size: int, capacity: int) -> None:
        self.session, self.sequences = open_session(min(capacity, _FIRST_POSITIONS)), list[CachedSequence]()
        self.require_room(size, capacity)
        self.sequences = [CachedSequence() for _ in range(size)]

    @property
    def length(self) -> int:
        return self.sequences[0].length if self.sequences else 0

    def require_room(self, size: int, capacity: int) -> None:
        session = self.session
        needed = size * (session.bytes_for(capacity) + capacity * torch.int64.itemsize)
        if needed > (free := free_memory(session.device) + size * session.bytes_for(self.length)):
            raise QCompileError(
                f"The KV cache for {size} x {capacity:,} tokens needs {needed / 1e9:,.2f} GB of memory, but "
                f"{session.device} has {free / 1e9:,.2f} GB free. Lower max_new_tokens or the batch size."
            )

    def advance(
        self, ids: Tensor, positions: Tensor, mask: Tensor | None = None, keep: int = 1, highest: int = 0
    ) -> Tensor:
        """`Session.run` for tokens `[B, L]`. Gives the logits `[B * keep, V]`. A sliding window counts padding too."""
        size, shape = len(self.sequences), ids.shape
        if len(shape) != 2 or shape[0] != size or not shape[1] or positions.shape != shape:
            raise ValueError(f"tokens and positions must both be [{size}, length], and not empty")
        highest = max(highest, int(positions.numpy().max())) if size > 1 else highest
        real = None if mask is None else (mask != 0).expand(shape).contiguous()
        runs = [Run(sequence, shape[1], keep, highest) for sequence in self.sequences]
        return self.session.run(runs, Tokens(ids.contiguous(), positions.contiguous(), real))

    def step(self, ids: Tensor, positions: Tensor) -> Tensor:
        """`advance` for a decode loop that refills the same two tensors `[B, 1]`. The next may reuse the logits."""
        logits = self.session.repeat(self.sequences, ids, positions)
        return self.advance(ids, positions) if logits is None else logits

    def attend_to(self, tensors: Sequence[State], padding: Tensor) -> None:
        self.session.attend_to(self.sequences, tensors, padding)

    def restore(self, states: Sequence[State], mask: Tensor) -> None:
        self.sequences = self.session.restore(states, mask != 0)

    def save(self) -> None:
        for sequence in self.sequences:
            self.session.save(sequence)

    def forked(self, rows: Iterable[int]) -> Self:
        """A batch of forks of these rows, in the same session."""
        self.go_back(self.length)
        twin = copy.copy(self)
        twin.sequences = [self.session.fork(self.sequences[row]) for row in rows]
        return twin

    def go_back(self, length: int) -> None:
        """Drop the slots from `length` on, and as many more as any sequence must."""
        if all(x.length == self.length <= length and not x.is_spoiled for x in self.sequences):
            return
        while (reached := min(self.session.resumable(x, length) for x in self.sequences)) < length:
            length = reached
        self.sequences = [self.session.fork(x, length) for x in self.sequences]
