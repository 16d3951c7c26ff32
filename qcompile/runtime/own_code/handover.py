"""`generate` for a prompt that only the model's own code can run, such as one with pictures or sound.

The own code runs the prompt, and a session takes over its cache and decodes. Two comparisons show that this is right:

1. Once, on a short text: a session that starts from the own code's cache gives that code's next logits.
2. For each prompt: the model's first step, as its own `generate` calls it, gives the same logits as a step of plain
   text from the same cache. So the pictures act through the cache alone. This also finds the position of the next
   token, of which a model with several axes of RoPE has one for each axis.
"""

import copy
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import first_line
from qcompile.frontend.calls import call_on_tokens
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.runtime.batch import Batch
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.generate import checked_request, end_stream, generate_checked
from qcompile.runtime.own_code.cache_map import CacheMap, NoHandoverError, Probe
from qcompile.runtime.own_code.own_cache import brings_media
from qcompile.runtime.own_code.runner import OwnCode
from qcompile.runtime.past import cache_among, cache_name
from qcompile.runtime.prompt import Prompt, RunPrompt
from qcompile.runtime.transfer import upload
from qcompile.system.torch_private import tree_leaves

_PROBE_ROWS, _PROBE_LENGTH, _PROBE_START = 3, 3, 23  # shorter than any window, and where RoPE is no identity
_EXACT, _MOST_NOISE = 1e-4, 0.05  # relative errors of logits
_MARGIN = 3  # over the error that rounding alone causes


def digest_of(inputs: Mapping[str, Any], ids: Tensor) -> bytes:
    """Tells a prompt's pictures from others. It stays the same when plain text is added after them."""
    digest = hashlib.sha256()
    for name in sorted(inputs):
        for x in tree_leaves(inputs[name]):
            if isinstance(x, Tensor) and x.shape == ids.shape and not x.is_floating_point():  # it marks some tokens
                x = torch.cat([x.nonzero().flatten(), x[x != 0].long()])
            digest.update(repr((name, x.dtype, x.shape) if isinstance(x, Tensor) else (name, x)).encode())
            if isinstance(x, Tensor) and x.numel():
                digest.update(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


@dataclass(frozen=True, eq=False)
class _FirstStep:
    """The model's own `generate`, stopped between the prompt and the step after it."""

    logits: Tensor  # the prompt's last
    arguments: dict[str, Any]  # of the step, with the cache among them
    forward: Callable[..., Any]


class _Stopped(BaseException):
    """Leaves the model's `generate`."""


class Handover:
    """Serves `generate` for one copy of a model's own code and the decoder of its graph."""

    def __init__(self, own: OwnCode, decoder: Decoder) -> None:
        self.own, self.source, self.decoder = own, decoder, decoder.first_phase or decoder
        self._unfit: dict[frozenset[str], str] = {}  # inputs whose cache cannot be read, by their names, and why

    def generate(
        self, defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype
    ) -> Any:
        """Generate, or give `None` where the model's own `generate` must, with the cause in the report."""
        inputs, limits, request = self.own.model_inputs(kwargs), self.decoder.limits.for_pictures(), None
        with self.own.taking_over("qcompile's generate, for some calls"):
            request = checked_request(limits, defaults, args, {x: kwargs[x] for x in kwargs if x not in inputs})
        if request is None:
            return None
        options, prompt, total = request
        try:
            if options.input_ids is None:
                raise NoHandoverError("the call has no input_ids, and the model chooses its prompt")
            if not self._is_cached(options.past_key_values, prompt, total, inputs):
                prompt = self.run_prompt(prompt, total, inputs, dtype, options.num_return_sequences or 1)
        except NoHandoverError as error:
            what = f"qcompile's generate after a prompt with {', '.join(sorted(inputs))}"
            self.own.slowed.warn(what, f"{error}, so the model's own code generates")
            return None
        except BaseException:
            end_stream(options.streamer)
            raise
        return generate_checked(self.decoder, options, prompt, total)

    def _is_cached(self, cache: Any, prompt: Prompt, total: int, inputs: Mapping[str, Any]) -> bool:
        """Whether the call relies on the pictures in `past_key_values`: it brings none, or the very same."""
        if not (pictures := getattr(cache, "pictures", None)):
            return False
        if not brings_media(inputs):
            if "position_ids" in inputs:
                raise NoHandoverError("the call has position_ids")
            return True
        is_kept = cache.keeps_pictures(self.decoder, prompt.text(), total)
        return is_kept and pictures.digest == digest_of(inputs, prompt.ids)

    def run_prompt(
        self, prompt: Prompt, total: int, inputs: Mapping[str, Any], dtype: torch.dtype, copies: int = 1
    ) -> RunPrompt:
        """Run a prompt, with `copies` of each row, for a text of `total` tokens. May raise `NoHandoverError`."""
        return self.own.run(
            functools.partial(self._run_prompt, prompt, total, copies, digest_of(inputs, prompt.ids)), inputs, dtype
        )

    def _run_prompt(self, prompt: Prompt, total: int, copies: int, digest: bytes, /, **inputs: Any) -> RunPrompt:
        if isinstance(found := self._unfit.get(frozenset(inputs)) or self._proof, str):
            raise NoHandoverError(found)
        (cache_map, noise), device = found, self.decoder.device
        ids, mask = (upload(x[::copies].long(), device) for x in (prompt.ids, prompt.real))
        step, length = _first_step(self.own.model, {"input_ids": ids, "attention_mask": mask, **inputs}), ids.shape[1]
        try:
            states = cache_map.states(cache_among(step.arguments), length)
        except NoHandoverError as error:
            self._unfit[frozenset(inputs)] = str(error)
            raise
        positions, context = self._next_positions(step, mask, noise).cpu(), self.decoder.limits.context or math.inf
        end = self.decoder.end_position
        if positions.min() < 0 or positions.max() + min(total, context) - length - 1 > end:
            raise NoHandoverError(f"the new tokens' positions would pass {end}, where the decode step ends")

        def repeated(x: Tensor) -> Tensor:
            return x.repeat_interleave(copies, 0) if copies > 1 else x

        states = [tuple(map(repeated, state)) for state in states]
        return RunPrompt(prompt.ids, prompt.real, states, repeated(step.logits), repeated(positions), digest)

    def _next_positions(self, step: _FirstStep, mask: Tensor, noise: float) -> Tensor:
        """Find the positions `[B, 1]` at which a step of plain text gives the logits of the model's own step."""
        given, cache = step.arguments, cache_among(step.arguments)
        expected = step.forward(**{name: copy.deepcopy(x) if x is cache else x for name, x in given.items()}).logits[
            :, -1
        ]
        if (axes := given.get("position_ids")) is None:  # the model counts the tokens itself, or else the slots
            axes = torch.stack([mask.sum(1, keepdim=True), torch.ones_like(mask).sum(1, keepdim=True)])
        axes = axes[..., -1:].expand(*axes.shape[:-2], len(mask), 1).reshape(-1, len(mask), 1).long()
        # The same mask as the model's, since attention rounds otherwise where there is none.
        is_unmasked = given.get("attention_mask") is None and bool(mask.all())
        seen = None if is_unmasked else torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        tried: list[tuple[float, Tensor]] = []
        for positions in axes.flip(0):
            if not any(error <= _EXACT or torch.equal(positions, other) for error, other in tried):
                logits = self._text_call(given["input_ids"][:, -1:], seen, positions, copy.deepcopy(cache))[0]
                tried.append((float(_errors(logits, expected).max()), positions))
        error, positions = min(tried, key=lambda pair: pair[0])
        if error > min(_MARGIN * noise + _EXACT, _MOST_NOISE):
            raise NoHandoverError(
                "its next step is not that of a text: it reads the pictures or sound again, or the prompt ends in one"
            )
        return positions

    @functools.cached_property
    def _text_model(self) -> Any:
        """A copy that is never shown a picture, and so can keep nothing of one on its modules."""
        return self.own.new_model()

    def _text_call(self, ids: Tensor, mask: Tensor | None, positions: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Run the own code on text alone. Gives the last logits and the cache."""
        tokens: dict[str, Any] = dict(zip(TOKEN_INPUTS, (ids, mask, positions.clone()), strict=True))
        try:
            result = call_on_tokens(self._text_model, tokens, use_cache=True, **{cache_name(): cache})
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError) as error:
            raise NoHandoverError(f"the model fails on text with a cache ({first_line(error):.160})") from error
        return result.logits[:, -1], cache_among(result)

    @functools.cached_property
    def _proof(self) -> tuple[CacheMap, float] | str:
        """Where the states are in the cache, and the error of logits that rounding causes; or else what is wrong."""
        try:
            return self._proved()
        except NoHandoverError as error:
            return str(error)

    def _proved(self) -> tuple[CacheMap, float]:
        decoder, length = self.decoder, _PROBE_LENGTH
        if decoder.step is None:
            raise NoHandoverError("the graph has no decode step")
        generator, shape = torch.Generator().manual_seed(0), (_PROBE_ROWS, length + 1)
        ids = torch.randint(decoder.step.vocabulary // 2, shape, generator=generator, device="cpu").to(decoder.device)
        start = min(_PROBE_START, (decoder.limits.context or sys.maxsize) - shape[1])
        mask = torch.ones_like(ids)
        positions, recorded = start + mask.cumsum(1) - 1, Probe(decoder.step)
        probe = Batch(lambda _: recorded, *shape)
        text, last = (
            [x[:, part].contiguous() for x in (ids, positions)] for part in (slice(length), slice(length, None))
        )

        probe.advance(text[0], text[1].cpu())
        if (cache := self._text_call(text[0], mask[:, :length], text[1], None)[1]) is None:
            from transformers import DynamicCache  # some models leave it to `generate` to make one

            cache = self._text_call(text[0], mask[:, :length], text[1], DynamicCache(config=self._text_model.config))[1]
        cache_map, session = CacheMap.of(recorded, cache), decoder.open(*shape)
        session.restore([tuple(map(torch.clone, x)) for x in cache_map.states(cache, length)], mask[:, :length].cpu())
        expected, cache = self._text_call(last[0], mask, last[1], cache)
        cache_map.states(cache, length + 1)  # so the model keeps a new token where it keeps a prompt's
        # The median, since rounding may send one row's token to another expert.
        noise, error = (float(_errors(x.advance(last[0], last[1].cpu()), expected).median()) for x in (probe, session))
        if error > _MARGIN * max(noise, _MOST_NOISE / 10) or noise > 10 * _MOST_NOISE:
            raise NoHandoverError(f"a step from the model's cache differs from its own by {error:.2g} of its size")
        return cache_map, noise


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Each row's relative error. Tokens that the model rules out are not counted."""
    is_counted = expected.abs() < torch.finfo(expected.dtype).max / 2
    logits, expected = (x.float().where(is_counted, 0) for x in (logits, expected))
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(math.inf)


def _first_step(model: Any, inputs: dict[str, Any]) -> _FirstStep:
    """Run the model's own `generate` up to its first step, so that its own code prepares the pictures and positions."""
    from transformers import GenerationConfig

    watched, logits, steps = copy.copy(model), list[Tensor](), list[dict[str, Any]]()
    forward = watched.forward

    @functools.wraps(forward)
    def until_step(**arguments: Any) -> Any:
        if logits:
            steps.append(arguments)
            raise _Stopped
        result = forward(**arguments)
        logits.append(result.logits[:, -1].to(torch.float32, copy=True))
        return result

    watched.forward, watched.generation_config = until_step, GenerationConfig()
    try:
        with suppress(_Stopped):
            watched.generate(**inputs, max_new_tokens=2, use_cache=True, pad_token_id=0)
    finally:
        del watched.forward
    if not steps:
        raise NoHandoverError("the model's generate does not call its forward for each token")
    return _FirstStep(logits[0], steps[0], forward)
