"""A batch of prompts, checked against the model's limits and laid out for a session."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.language import LanguageModel
from qcompile.ir.state import State
from qcompile.runtime.batch import Batch, PicturesRead
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.past import follows, is_ours, joined_ids
from qcompile.runtime.session import Tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    """The prompts' tokens and padding: `[B, L]`, on the CPU, with a row for each sequence to generate."""

    ids: Tensor
    real: Tensor  # false at padding
    counts_padding: bool = field(default=False, kw_only=True)  # as in `LanguageModel`

    @classmethod
    def of(cls, options: GenerationOptions, limits: LanguageModel) -> Self:
        ids, mask, cache = _ids(options), options.attention_mask, options.past_key_values
        cache = cache if is_ours(cache) else None
        if cache and follows(cache, ids, mask):
            past = cache.text.map(lambda x: x.expand(len(ids), -1) if len(x) == 1 else x)
            ids = joined_ids(past, ids, mask.cpu())
        real = _real(ids, options)
        if limits.context is not None and ids.shape[1] >= limits.context:
            raise QCompileError(
                f"The prompt has {ids.shape[1]} tokens, which leaves no room in the model's context of "
                f"{limits.context}. Shorten it."
            )
        first = cache.pictures.length if cache and cache.pictures else 0  # a picture's tokens may lie outside the table
        limits.check_ids(ids[:, first:][real[:, first:]])
        copies = options.num_return_sequences or 1
        ids, real = (x.repeat_interleave(copies, 0) for x in (ids, real))
        return cls(ids, real, counts_padding=limits.counts_padding)

    def prefill(self, decoder: Decoder, capacity: int) -> tuple[Batch, Tensor]:
        """Bring a new batch to the end of the prompts, and give it with the last logits."""
        batch = decoder.open(len(self.ids), capacity)
        return batch, batch.advance(*self.text())

    def text(self) -> Tokens:
        """The tokens as a session gets them. Right padding moves left, so each row ends in a real token."""
        if self.real.all():
            return Tokens(self.ids, self._positions())
        length = self.ids.shape[1]
        columns = (torch.arange(length, device="cpu") - self.real.flip(1).int().argmax(1, keepdim=True)) % length
        real = self.real.gather(1, columns)
        return Tokens(self.ids.gather(1, columns) * real, self._positions().gather(1, columns) * real, real)

    def last_positions(self) -> Tensor:
        """The position of each row's last real token, `[B, 1]`."""
        return self._positions().amax(1, keepdim=True)

    def _positions(self) -> Tensor:
        return ((self.real | self.counts_padding).cumsum(1) - 1) * self.real


@dataclass(frozen=True, eq=False)
class RunPrompt(Prompt):
    """A prompt that the own code has run."""

    states: list[State]
    logits: Tensor
    next_positions: Tensor
    digest: bytes

    @property
    def pictures(self) -> PicturesRead:
        return PicturesRead(self.ids.shape[1], self.next_positions - 1 - self.last_positions(), self.digest)

    def prefill(self, decoder: Decoder, capacity: int) -> tuple[Batch, Tensor]:
        batch = decoder.open(len(self.ids), capacity)
        batch.restore(self.states, self.real)
        self.states.clear()  # which frees the own code's cache
        return batch, self.logits

    def text(self) -> Tokens:
        return Tokens(self.ids.clone(), self._positions(), self.real)


def _ids(options: GenerationOptions) -> Tensor:
    ids = options.input_ids
    if ids is None and options.bos_token_id is not None:
        return torch.tensor([[options.bos_token_id]], device="cpu")
    if not isinstance(ids, Tensor):
        raise QCompileError(
            f"generate takes a tensor of token ids, not {type(ids).__name__}. Call it as "
            "generate(**tokenizer(text, return_tensors='pt'))."
        )
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or ids.dtype == torch.bool:
        raise QCompileError(
            f"input_ids must be integers of shape [batch, length], and not empty, but is {ids.dtype} {list(ids.shape)}."
        )
    return ids.to("cpu", torch.int64)


def _real(ids: Tensor, options: GenerationOptions) -> Tensor:
    mask, pad = options.attention_mask, options.pad_id
    if mask is None:  # as in transformers, a pad token is padding unless it is also a stop token
        if pad is None or pad in options.stop_ids:
            return torch.ones_like(ids, dtype=torch.bool)
        return (ids != pad) | (ids == pad).all(1, keepdim=True)
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        found = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise QCompileError(f"attention_mask must be a tensor shaped like input_ids, {list(ids.shape)}, but {found}.")
    real = mask.cpu() != 0
    if not real.any(1).all():
        raise QCompileError(f"Row {int(real.any(1).int().argmin())} of the prompt is all padding. Give it a token.")
    return real
