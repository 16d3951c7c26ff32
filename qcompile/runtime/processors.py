"""The logits processors. On a GPU, all but transformers' own run with no read by the host."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.prompt import Prompt
from qcompile.runtime.transfer import upload

Processor = Callable[[Tensor, Tensor], Tensor]
"""Maps the tokens so far `[B, L]` and scores `[B, V]` to scores, which it may change in place."""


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
