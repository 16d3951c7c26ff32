"""The decode loop, with the arguments and the result of transformers' `generate`."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import NotCapturedError, QCompileError, warn
from qcompile.ir.language import LanguageModel
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.past import cache_class, cache_name
from qcompile.runtime.processors import processors
from qcompile.runtime.prompt import Prompt, RunPrompt
from qcompile.runtime.sampling import Sampler
from qcompile.runtime.sequences import DeviceSequences, HostSequences, Sequences
from qcompile.runtime.speculation.batch import speculating

_DEFAULT_NEW_TOKENS = 20  # transformers' own
_NAN = "The logits hold a NaN. If the model is float16, it has overflowed: load it in bfloat16."
_NO_SAMPLE = "No token can be sampled: the logits hold a NaN or an infinity, or the options forbid every token."


def generate(decoder: Decoder, defaults: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Continue each prompt, and pad the rows that stop early. `defaults` is the model's generation config."""
    try:
        request = checked_request(decoder.limits, defaults, args, kwargs)
    except BaseException:
        end_stream(kwargs.get("streamer"))
        raise
    return generate_checked(decoder, *request)


@torch.no_grad()
def generate_checked(decoder: Decoder, options: GenerationOptions, prompt: Prompt, wanted: int) -> Any:
    """`generate`, for what `checked_request` has returned."""
    try:
        with torch.autocast(decoder.device.type, enabled=False):  # each kernel is built for one dtype
            return _generate(decoder, options, prompt, wanted)
    finally:
        end_stream(options.streamer)


def end_stream(streamer: Any) -> None:
    """A reader on another thread waits for the end, even of a failure."""
    if hasattr(streamer, "end"):
        streamer.end()


def _generate(decoder: Decoder, options: GenerationOptions, prompt: Prompt, wanted: int) -> Any:
    total = min(wanted, decoder.limits.context or wanted)
    if getattr(options.past_key_values, "pictures", None):  # a later phase would have to run those again
        decoder = decoder.first_phase or decoder
    scores: list[Tensor] | None = [] if options.return_dict_in_generate and options.output_scores else None
    logits: list[Tensor] | None = [] if options.return_dict_in_generate and options.output_logits else None
    cache = None
    if options.past_key_values is not None or (options.return_dict_in_generate and options.use_cache is not False):
        cache = cache_class().of(options.past_key_values)
    written, finished = _decode(decoder, options, prompt, total, cache, scores, logits)
    if cache is not None:
        cache.crop(written.length - 1)  # a GPU may have run the last token too
    if total < wanted and not finished:
        warn(f"Generation stopped at the model's context of {total} tokens.")

    sequences = written.copy_to(decoder.device if options.input_ids is None else options.input_ids.device)
    if options.input_ids is not None and (earlier := prompt.ids.shape[1] - options.input_ids.shape[1]):
        sequences = sequences[:, earlier:].contiguous()  # those were in the cache, and were not given again
    if not options.return_dict_in_generate:
        return sequences
    from transformers.generation import GenerateDecoderOnlyOutput

    fields = {"sequences": sequences, "scores": _tuple(scores), "logits": _tuple(logits), cache_name(): cache}
    return GenerateDecoderOnlyOutput(**fields)


def checked_request(
    limits: LanguageModel, defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[GenerationOptions, Prompt, int]:
    """Check a call, and give its options, prompt and total length. Only a default length may pass the context."""
    options = GenerationOptions.resolve(defaults, args, kwargs)
    if options.past_key_values is not None:
        cache_class().require(options.past_key_values)
    prompt = Prompt.of(options, limits)
    start = prompt.ids.shape[1]
    wanted = _total_length(options, start)
    length = "max_length" if options.max_new_tokens is None else "max_new_tokens"
    is_given = kwargs.get(length) or getattr(options, length) != defaults.get(length)
    if is_given and limits.context and wanted > limits.context:
        raise QCompileError(
            f"A prompt of {start} tokens and {wanted - start} new ones would pass the model's context of "
            f"{limits.context}. Shorten the prompt, or pass max_new_tokens={limits.context - start} or less."
        )
    if limits.longest_text is not None and min(wanted, limits.context or wanted) > limits.longest_text:
        beyond = f" past {limits.longest_text} tokens" if limits.longest_text else ""
        raise NotCapturedError(f"The model's graph does not generate as the original does{beyond}.")
    return options, prompt, wanted


def _decode(
    decoder: Decoder,
    options: GenerationOptions,
    prompt: Prompt,
    total: int,
    cache: Any,
    all_scores: list[Tensor] | None,
    all_logits: list[Tensor] | None,
) -> tuple[Sequences, bool]:
    """Run the loop. Gives the sequences, and whether all of them stopped before `total`.

    A GPU is given the next step before the host reads a token, so it never waits for the host. The next token is chosen
    only after that read. So the end of the text wastes one step, and nothing else: no random draw, and no callback.
    Speculation needs each token on the host first, and hides behind `advance`: nothing else in the loop can tell.
    """
    device, (batch, start) = decoder.device, prompt.ids.shape
    steps = processors(options, prompt, _total_length(options, start), device)
    criteria = _criteria(options)
    sampler = Sampler(options, steps, isa=decoder.isa)
    sampler.recorded = all_scores
    streamer = options.streamer
    deadline = time.monotonic() + (options.max_time or math.inf)

    if streamer is not None:
        streamer.put(prompt.ids)
    if cache is None or isinstance(prompt, RunPrompt):
        texts, scores = prompt.prefill(decoder, total)
        pictures = prompt.pictures if isinstance(prompt, RunPrompt) else None
        if cache is not None:
            cache.take_over(decoder, texts, prompt.text(), pictures)
    else:
        scores, pictures, texts = cache.resume(decoder, prompt.text(), total), cache.pictures, cache.batch
    speculative = speculating(decoder, texts, options, prompt, sampler, total, scores, cache)
    step = (speculative or texts).step
    advance = step if cache is None else partial(cache.advance, step)
    request = prompt, total, options, decoder.limits.vocabulary
    queued = None if device.type == "cpu" else DeviceSequences(*request, scores)
    sequences = queued or HostSequences(*request)
    is_ahead = bool(queued) and not speculative
    if pictures:
        sequences.positions += pictures.shift
    for end in range(start + 1, total + 1):
        if all_logits is not None:
            all_logits.append(scores.clone())
        sequences.append(sampler, scores)
        for criterion in criteria:
            sequences.finish(torch.as_tensor(criterion(sequences.ids, _tuple(all_scores))))

        if queued:
            queued.send()
        if is_ahead and end < total:
            scores = advance(sequences.tokens, sequences.positions)
        if not sequences.read():
            raise QCompileError(_NO_SAMPLE if options.do_sample else _NAN)
        if streamer is not None:
            streamer.put(sequences.newest())
        if sequences.finished == batch or end == total or time.monotonic() > deadline:
            break
        if not is_ahead:
            scores = advance(sequences.tokens, sequences.positions)
    if speculative and cache is not None:
        cache.assistant = speculative.close()
    return sequences, sequences.finished == batch or end < total


def _total_length(options: GenerationOptions, prompt: int) -> int:
    if options.max_new_tokens is not None or options.max_length is None:
        return prompt + (options.max_new_tokens or _DEFAULT_NEW_TOKENS)
    if options.max_length <= prompt:
        raise QCompileError(
            f"The prompt has {prompt} tokens, and max_length={options.max_length} counts them too. Raise it, or pass "
            "max_new_tokens."
        )
    return options.max_length


def _criteria(options: GenerationOptions) -> list[Callable[..., Any]]:
    criteria = list(options.stopping_criteria or ())
    if options.stop_strings:
        from transformers import StopStringCriteria

        try:
            criteria.append(StopStringCriteria(options.tokenizer, options.stop_strings))
        except ValueError as error:
            raise QCompileError(f"stop_strings={options.stop_strings!r:.60} is not possible: {error}") from error
    return criteria


def _tuple(tensors: list[Tensor] | None) -> tuple[Tensor, ...] | None:
    return None if tensors is None else tuple(tensors)
