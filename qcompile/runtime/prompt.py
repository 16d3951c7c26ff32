"""A batch of prompts, checked against the model's limits and laid out for a session."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.language import LanguageModel
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.session import Session
from qcompile.runtime.transfer import upload


@dataclass(frozen=True, eq=False)
class Prompt:
    """The prompts' tokens and padding: `[B, L]`, on the CPU, with a row for each sequence to generate."""

    ids: Tensor
    real: Tensor  # false at padding
    counts_padding: bool = field(default=False, kw_only=True)  # as in `LanguageModel`

    @classmethod
    def of(cls, options: GenerationOptions, limits: LanguageModel) -> Self:
        ids = _ids(options)
        real = _real(ids, options)
        if limits.context is not None and ids.shape[1] >= limits.context:
            raise QCompileError(
                f"The prompt has {ids.shape[1]} tokens, which leaves no room in the model's context of "
                f"{limits.context}. Shorten it."
            )
        limits.check_ids(ids[real])
        copies = options.num_return_sequences or 1
        ids, real = (x.repeat_interleave(copies, 0) for x in (ids, real))
        return cls(ids, real, counts_padding=limits.counts_padding)

    def prefill(self, session: Session, device: torch.device) -> Tensor:
        """Bring a new session to the end of the prompts, and give the last logits."""
        return session.advance(*self.inputs(device))

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return a session's tokens, positions and mask. Right padding moves left, so each row ends in a real token."""
        length = self.ids.shape[1]
        columns = (torch.arange(length, device="cpu") - self.real.flip(1).int().argmax(1, keepdim=True)) % length
        real = self.real.gather(1, columns)
        tokens, positions = (x.gather(1, columns) * real for x in (self.ids, self._positions()))
        return upload(tokens, device), upload(positions, device), None if real.all() else upload(real, device)

    def last_positions(self) -> Tensor:
        """The position of each row's last real token, `[B, 1]`."""
        return self._positions().amax(1, keepdim=True)

    def _positions(self) -> Tensor:
        return ((self.real | self.counts_padding).cumsum(1) - 1) * self.real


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
