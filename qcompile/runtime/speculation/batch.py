"""Speculation for `generate`, whose rows advance together."""

import weakref
from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcompile.runtime.batch import Batch
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.prompt import Prompt
from qcompile.runtime.sampling import Sampler
from qcompile.runtime.session import CachedSequence, shared_length
from qcompile.runtime.speculation.assistant import Assistant
from qcompile.runtime.speculation.speculator import Group, Speculator


class AssistantCache(NamedTuple):
    """What an assistant has read of each row, which `past_key_values` keeps for the next call to fork."""

    decoder: weakref.ref[Decoder]
    rows: list[tuple[np.ndarray, CachedSequence]]


class SpeculativeBatch:
    """Stands in for a `Batch` that takes one token at a time, and gives the same logits in fewer steps."""

    def __init__(self, batch: Batch, speculator: Speculator, group: Group, assistant: Decoder | None) -> None:
        self._batch, self._speculator, self._group, self._assistant = batch, speculator, group, assistant
        self._padding = batch.length - len(group.texts[0])  # of the first row
        self._ids: Tensor | None = None
        self._tokens = memoryview(b"")  # of those
        self._logits: tuple[Tensor, ...] = ()  # after the last step's first token, and after each of its draft
        self._accepted = 0

    def step(self, ids: Tensor, positions: Tensor) -> Tensor:
        """`Batch.step`. It reads the tokens, so on a GPU it waits."""
        group, batch, speculator = self._group, self._batch, self._speculator
        if ids is not self._ids:  # a loop on the host refills one tensor, and a view reads that faster than torch does
            self._ids, self._tokens = ids if ids.is_cpu else None, ids.cpu().numpy().reshape(-1).data
        for row, text in enumerate(group.texts):
            text.append(self._tokens[row])
        if group.drafts:
            if group.has_guessed(self._accepted):
                self._accepted += 1
                return self._logits[self._accepted]
            self._settle()
            if (unread := len(group.texts[0]) + self._padding - batch.length) > 1:  # a recurrence has gone back
                return self._run([text[-unread:].tolist() for text in group.texts], positions, 1 - unread, 1)
        if speculator.skips((group,)):
            return batch.step(ids, positions)
        if not speculator.propose({group: batch.sequences}):
            logits = batch.step(ids, positions)
            speculator.measure()
            return logits
        rows = [[text[-1], *draft] for text, draft in zip(group.texts, group.drafts, strict=True)]
        logits = self._run(rows, positions, 0, len(rows[0]))
        speculator.measure()
        self._logits = logits.view(len(rows), len(rows[0]), -1).transpose(0, 1).contiguous().unbind()
        return self._logits[0]

    def _run(self, rows: list[list[int]], positions: Tensor, offset: int, keep: int) -> Tensor:
        """Run tokens, of which the first lie `offset` from `positions`."""
        arrays = np.array(rows, np.int64), positions.numpy() + np.arange(offset, offset + len(rows[0]))
        return self._batch.advance(torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1]), keep=keep)

    def _settle(self) -> None:
        self._speculator.settle(self._group, self._accepted)
        self._logits, self._accepted = (), 0

    def close(self) -> AssistantCache | None:
        """Take back what is left of the last draft, so that the batch holds only tokens of the text."""
        self._settle()
        if not (self._assistant and (assisted := self._group.assisted)):
            return None
        pairs = zip(self._group.texts, assisted.sequences, strict=True)
        return AssistantCache(weakref.ref(self._assistant), [(np.array(ids[: x.length]), x) for ids, x in pairs])


def speculating(
    decoder: Decoder,
    batch: Batch,
    options: GenerationOptions,
    prompt: Prompt,
    sampler: Sampler,
    total: int,
    logits: Tensor,
    cache: Any,
) -> SpeculativeBatch | None:
    """Speculate after a prompt that `batch` has run, which gave `logits`. `None` if nothing would draft."""
    if total - prompt.ids.shape[1] < 3:
        return None
    smaller = options.assistant_model
    assistant = smaller and Assistant(smaller, logits.shape[1], decoder.device)
    if not (speculator := Speculator.of(decoder, batch.session, options, assistant)):
        return None
    texts = [array("q", ids[real].tobytes()) for ids, real in zip(prompt.ids.numpy(), prompt.real.numpy(), strict=True)]
    end, lead = len(texts[0]) + total - prompt.ids.shape[1], int(prompt.last_positions().max()) + 1 - len(texts[0])
    group = speculator.follow(texts, sampler, options.stop_ids, end, lead)
    earlier = None if cache is None else cache.assistant
    if assistant and group.assisted and earlier and earlier.decoder() is smaller and len(earlier.rows) == len(texts):
        for row, (ids, sequence) in enumerate(earlier.rows):
            group.assisted.sequences[row] = assistant.session.fork(sequence, shared_length(ids, np.array(texts[row])))
    return SpeculativeBatch(batch, speculator, group, smaller)
