"""A batch of texts that an encoder-decoder is writing, in a session."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.errors import NotCapturedError
from qcompile.runtime.batch import Batch
from qcompile.runtime.encoder_decoder.halves import Halves
from qcompile.runtime.encoder_decoder.step import DecoderStep
from qcompile.runtime.session import Session

_FIRST_CAPACITY = 512  # a limit on the length may be far more than a text will need, or than there is memory for


@dataclass(frozen=True)
class Decoding:
    """A decoder's step, and a way to open the fastest session that runs it, for about so many positions."""

    decoder: DecoderStep
    open: Callable[[int], Session]


class Text:
    """Runs the decoder's tokens for one result of the encoder. `inputs` are from `Halves.decoder_inputs`."""

    def __init__(self, halves: Halves, decoding: Decoding, inputs: Sequence[Tensor], most_tokens: int | None) -> None:
        self._halves, self._decoding, self._inputs = halves, decoding, inputs
        self._step, self._counter = decoding.decoder.step, decoding.decoder.counter
        self._first_capacity = min(most_tokens or _FIRST_CAPACITY, _FIRST_CAPACITY)
        self._batch: Batch | None = None
        self._parts: list[Tensor] = []  # the tokens so far

    def is_continued_by(self, ids: Tensor) -> bool:
        """Whether `ids` are the tokens so far and one more, as in a search with no cache."""
        return not self._counter and torch.equal(ids[:, :-1], torch.cat(self._parts, 1))

    def advance(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """Append `ids`, and give the last one's logits. `mask` covers the whole text. May raise a `QCompileError`."""
        start, context, device = self._batch.length if self._batch else 0, self._step.context, self._step.device
        ids, end = ids.to(device, torch.int64), start + ids.shape[1]
        self._halves.check_length(self._inputs, end)
        if not start and (ids.min() < 0 or ids.max() >= self._step.vocabulary):  # a GPU's step would clamp it
            raise NotCapturedError("A token of the decoder's prompt is not one that the model can write.")
        if mask is not None and mask.shape != (len(ids), end):
            raise NotCapturedError(f"The decoder's mask has the shape {list(mask.shape)}, for {end} tokens.")
        if positions is not None and (self._counter or positions.shape != ids.shape or positions.min() < 0):
            raise NotCapturedError("The decoder's positions are not one for each new token, from 0 up.")
        positions = self._counter(ids, start) if self._counter else positions
        if context is not None and (end > context or (positions is not None and positions.max() >= context)):
            raise NotCapturedError(f"The text is longer than the graph's table of {context} positions.")

        positions = torch.arange(start, end, device="cpu") if positions is None else positions.to("cpu", torch.int64)
        self._parts.append(ids)
        if self._batch is None:
            capacity = min(self._first_capacity, context or self._first_capacity)
            self._batch = Batch(self._decoding.open, len(ids), capacity)
            self._batch.attend_to(*self._halves.cross_keys(self._inputs))
        return self._batch.advance(ids, positions.expand(ids.shape), None if mask is None else mask[:, start:].cpu())
