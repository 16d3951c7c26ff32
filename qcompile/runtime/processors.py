"""The logits processors. On a GPU, all but transformers' own run with no read by the host."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.prompt import Prompt
from qcompile.runtime.transfer import upload

Processor = Callable[[Tensor, Tensor], Tensor]
"""Maps the tokens so far `[B, L]` and scores `[B, V]` to scores, which it may change in place."""

# What each byte of a mask adds to the scores of its eight tokens.
_MASKED = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Edit:
    """A processor that native/edits.h runs too. It acts while the text is shorter than `until_length`."""

    until_length: float = field(default=math.inf, kw_only=True)

    def __call__(self, sequences: Tensor, scores: Tensor) -> Tensor:
        return self._edited(sequences, scores) if sequences.shape[1] < self.until_length else scores

    def _edited(self, sequences: Tensor, scores: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Penalty(Edit):
    """Lowers each token that the text has `c > 0` times from `start` on.

    Its score is divided by `repetition`, or multiplied if it is negative, and then loses `presence + c * frequency`.
    """

    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    start: int = 0
    real: Tensor | None = None  # [B, L], on the scores' device: false at padding, which `repetition` does not count

    def _edited(self, sequences: Tensor, scores: Tensor) -> Tensor:
        seen = sequences.clamp(0, scores.shape[1] - 1)
        if self.real is not None:  # padding repeats a real token
            prompt = seen[:, : self.real.shape[1]]
            prompt.copy_(prompt.where(self.real, prompt.gather(1, self.real.int().argmax(1, keepdim=True))))
        values = scores.gather(1, seen := seen[:, self.start :])
        values = torch.where(values < 0, values * self.repetition, values / self.repetition)
        scores.scatter_(1, seen, values - self.presence if self.presence else values)
        return scores.scatter_add_(1, seen, torch.full_like(values, -self.frequency)) if self.frequency else scores


@dataclass(frozen=True, eq=False)
class Bias(Edit):
    """Adds `amounts` to the scores of `tokens`, or with none forbids them. A token that has no score is ignored."""

    tokens: Tensor  # int64, on the CPU
    amounts: Tensor | None = None  # float32
    _placed: dict[int, list[Tensor]] = field(default_factory=dict)  # for each width: those inside it, on the device

    @classmethod
    def adding(cls, amounts: Mapping[int, float]) -> Self:
        values = torch.tensor(list(amounts.values()), dtype=torch.float32, device="cpu")
        return cls(torch.tensor(list(amounts), dtype=torch.int64, device="cpu"), values)

    @classmethod
    def forbidding(cls, tokens: list[int], until_length: float) -> Self:
        possible = [token for token in tokens if 0 <= token < 2**63]
        return cls(torch.tensor(possible, dtype=torch.int64, device="cpu"), until_length=until_length)

    def _edited(self, sequences: Tensor, scores: Tensor) -> Tensor:
        if (width := scores.shape[1]) not in self._placed:
            inside = (self.tokens >= 0) & (self.tokens < width)
            self._placed[width] = [
                upload(x[inside], scores.device) for x in (self.tokens, self.amounts) if x is not None
            ]
        tokens, *amounts = self._placed[width]
        if not amounts:
            return scores.index_fill_(1, tokens, -math.inf)
        return scores.index_add_(1, tokens, amounts[0].to(scores.dtype).expand(len(scores), -1))


@dataclass(frozen=True, eq=False)
class Mask(Edit):
    """Holds one text on the CPU to the tokens that `allowed` gives after its last one: a bit for each, lowest first."""

    allowed: Callable[[int], bytes]

    def _edited(self, sequences: Tensor, scores: Tensor) -> Tensor:
        bits = np.frombuffer(self.allowed(int(sequences[0, -1])), np.uint8)
        return scores.add_(torch.from_numpy(_MASKED.take(bits, axis=0).reshape(-1)[: scores.shape[1]]))


def processors(options: GenerationOptions, given: Prompt, wanted: int, device: torch.device) -> list[Processor]:
    """The logits processors that the options ask for, in transformers' order, for a text of `wanted` tokens."""
    real, prompt = given.real, given.real.shape[1]
    shortest = (options.min_length or 0) if options.min_new_tokens is None else prompt + options.min_new_tokens
    found: list[Processor] = []
    if options.sequence_bias:
        found.append(_from_transformers("sequence_bias", "SequenceBias", options.sequence_bias))
    if options.repetition_penalty not in (None, 1):
        mask = None if real.all() else upload(real.contiguous(), device)
        found.append(Penalty(options.repetition_penalty or 1.0, real=mask))
    if options.no_repeat_ngram_size:
        found.append(_from_transformers("no_repeat_ngram_size", "NoRepeatNGram", options.no_repeat_ngram_size))
    if (size := options.encoder_no_repeat_ngram_size) and options.input_ids is not None:
        found.append(_from_transformers("encoder_no_repeat_ngram_size", "EncoderNoRepeatNGram", size, given.ids))
    if options.bad_words_ids:
        found.append(_from_transformers("bad_words_ids", "NoBadWords", options.bad_words_ids, options.stop_ids or None))
    if shortest > prompt and options.stop_ids:
        found.append(Bias.forbidding(options.stop_ids, shortest))
    if allowed := options.prefix_allowed_tokens_fn:
        copies = options.num_return_sequences or 1
        found.append(_from_transformers("prefix_allowed_tokens_fn", "PrefixConstrained", allowed, copies))
    for name, at_length in (("forced_bos_token_id", 1), ("forced_eos_token_id", wanted - 1)):
        if tokens := options.ids(name):
            found.append(_forcing(name, tokens, at_length))
    for name, until_length in (("suppress_tokens", math.inf), ("begin_suppress_tokens", prompt + 1)):
        if tokens := options.ids(name):
            found.append(Bias.forbidding(tokens, until_length))
    return found + list(options.logits_processor or ())


def _forcing(option: str, tokens: list[int], at_length: int) -> Processor:
    def process(sequences: Tensor, scores: Tensor) -> Tensor:
        if not all(0 <= token < scores.shape[1] for token in tokens):
            raise QCompileError(f"{option} is outside the model's vocabulary, 0 to {scores.shape[1] - 1}.")
        if sequences.shape[1] == at_length:
            scores.fill_(-math.inf).index_fill_(1, upload(torch.tensor(tokens, device="cpu"), scores.device), 0)
        return scores

    return process


def _from_transformers(option: str, kind: str, *arguments: Any) -> Processor:
    from transformers.generation import logits_process

    def checked(function: Callable[..., Any], *given: Any) -> Any:
        try:
            return function(*given)
        except ValueError as error:
            raise QCompileError(f"This {option} is not possible: {error}") from error

    # Some check their token ids only when they first see the scores.
    return partial(checked, checked(getattr(logits_process, f"{kind}LogitsProcessor"), *arguments))
