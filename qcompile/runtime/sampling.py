"""The logits processors and sampling. On a GPU, all but transformers' own processors run with no read by the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.prompt import Prompt
from qcompile.runtime.session import DRAWING
from qcompile.runtime.transfer import upload

Processor = Callable[[Tensor, Tensor], Tensor]
"""Maps the tokens so far `[B, L]` and scores `[B, V]` to scores, which it may change in place."""


@dataclass(frozen=True)
class Sampler:
    """Samples with temperature, top-k, top-p and min-p, in that order."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, options: GenerationOptions) -> Self:
        top_p = 1.0 if options.top_p is None else options.top_p
        return cls(options.temperature or 1.0, options.top_k or 0, top_p, options.min_p or 0.0)

    def draw(self, scores: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor | None]:
        """Give random scores whose highest marks each row's sample, and their tokens as `_candidates` does.

        `torch.multinomial` draws in this way, so a seed gives transformers' tokens. A row with no token left is NaN.
        """
        ids, weights = self._candidates(scores)
        noise = scores.new_empty(scores.shape)
        with DRAWING:
            noise.exponential_(generator=generator)
        return (weights / (noise if ids is None else noise.gather(1, ids))).float(), ids

    def filtered(self, scores: Tensor) -> Tensor:
        """The scores that `draw` samples from."""
        ids, weights = self._candidates(scores)
        kept = weights > 0 if ids is None else torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids, weights > 0)
        is_filtered = 0 < self.top_k < scores.shape[1] or self.top_p < 1 or self.min_p > 0
        return (scores / self.temperature).masked_fill_(~kept & is_filtered, -math.inf)

    def _candidates(self, scores: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return token ids, most likely first, and weights that are 0 where filtered out. No ids means every token.

        A CPU sorts only the tokens that can pass. Their number depends on the scores, so a GPU keeps every token.
        """
        vocabulary, ids = scores.shape[1], None
        if self.top_p < 1 and not scores.is_cpu:  # ties in transformers' order, since top-p may cut between them
            scores, ids = (x.flip(1) for x in scores.sort(stable=True))
        if 0 < self.top_k < vocabulary:  # all that tie with the k-th stay
            if scores.is_cpu:
                scores, ids = _best_with_ties(scores, self.top_k)
            ordered = scores.topk(self.top_k).values if ids is None else scores
            scores = scores.masked_fill(scores < ordered[:, self.top_k - 1, None], -math.inf)
        weights = (scores if self.temperature == 1 else scores / self.temperature).softmax(1)
        if self.top_p < 1:
            if ids is None:  # tokens at or below this floor hold at most 1 - top_p between them
                weights, ids = weights.topk(max(1, int((weights > (1 - self.top_p) / vocabulary).sum(1).max())))
            weights[:, 1:].mul_(weights.cumsum(1)[:, :-1] < self.top_p)
        if self.min_p:
            weights *= weights >= self.min_p * weights.amax(1, keepdim=True)
        return ids, weights


def _best_with_ties(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest scores in order, and their ids: more than `count`, and all that tie with the `count`-th."""
    values, ids = scores.topk(count + 1)
    last = values[:, count - 1, None]
    if ((values[:, -1:] == last) & (last > -math.inf)).any():
        return scores.topk(max(count + 1, int((scores >= last).sum(1).max())))
    return values, ids


def processors(options: GenerationOptions, given: Prompt, wanted: int, device: torch.device) -> list[Processor]:
    """The logits processors that the options ask for, in transformers' order, for a text of `wanted` tokens."""
    real, prompt = given.real, given.real.shape[1]
    shortest = (options.min_length or 0) if options.min_new_tokens is None else prompt + options.min_new_tokens
    found: list[Processor] = []
    if options.sequence_bias:
        found.append(_from_transformers("sequence_bias", "SequenceBias", options.sequence_bias))
    if options.repetition_penalty not in (None, 1):
        found.append(_penalising_repeats(options.repetition_penalty or 1.0, upload(real, device)))
    if options.no_repeat_ngram_size:
        found.append(_from_transformers("no_repeat_ngram_size", "NoRepeatNGram", options.no_repeat_ngram_size))
    if (size := options.encoder_no_repeat_ngram_size) and options.input_ids is not None:
        found.append(_from_transformers("encoder_no_repeat_ngram_size", "EncoderNoRepeatNGram", size, given.ids))
    if options.bad_words_ids:
        found.append(_from_transformers("bad_words_ids", "NoBadWords", options.bad_words_ids, options.stop_ids or None))
    if shortest > prompt and options.stop_ids:
        found.append(_forbidding(options.stop_ids, shortest, device))
    if allowed := options.prefix_allowed_tokens_fn:
        copies = options.num_return_sequences or 1
        found.append(_from_transformers("prefix_allowed_tokens_fn", "PrefixConstrained", allowed, copies))
    for name, at_length in (("forced_bos_token_id", 1), ("forced_eos_token_id", wanted - 1)):
        if tokens := options.ids(name):
            found.append(_forcing(name, tokens, at_length))
    for name, until_length in (("suppress_tokens", math.inf), ("begin_suppress_tokens", prompt + 1)):
        if tokens := options.ids(name):
            found.append(_forbidding(tokens, until_length, device))
    return found + list(options.logits_processor or ())


def _forbidding(tokens: list[int], until_length: float, device: torch.device) -> Processor:
    @cache
    def columns(width: int) -> Tensor:
        inside = [token for token in tokens if 0 <= token < width]
        return upload(torch.tensor(inside, dtype=torch.int64, device="cpu"), device)

    def process(sequences: Tensor, scores: Tensor) -> Tensor:
        if sequences.shape[1] < until_length:
            scores.index_fill_(1, columns(scores.shape[1]), -math.inf)
        return scores

    return process


def _forcing(option: str, tokens: list[int], at_length: int) -> Processor:
    def process(sequences: Tensor, scores: Tensor) -> Tensor:
        if not all(0 <= token < scores.shape[1] for token in tokens):
            raise QCompileError(f"{option} is outside the model's vocabulary, 0 to {scores.shape[1] - 1}.")
        if sequences.shape[1] == at_length:
            scores.fill_(-math.inf).index_fill_(1, upload(torch.tensor(tokens, device="cpu"), scores.device), 0)
        return scores

    return process


def _penalising_repeats(penalty: float, real: Tensor) -> Processor:
    first_real = real.int().argmax(1, keepdim=True)
    columns = torch.arange(real.shape[1], device=real.device).where(real, first_real)  # padding repeats a real token

    def process(sequences: Tensor, scores: Tensor) -> Tensor:
        seen = torch.cat([sequences.gather(1, columns), sequences[:, real.shape[1] :]], 1)
        seen.clamp_(0, scores.shape[1] - 1)
        values = scores.gather(1, seen)
        return scores.scatter_(1, seen, torch.where(values < 0, values * penalty, values / penalty))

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
