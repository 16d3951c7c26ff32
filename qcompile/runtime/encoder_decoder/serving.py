"""Answer the calls that an encoder-decoder's own `generate` makes of its encoder and its `forward`, from the graph.

All else in `generate` is the model's own code, so its options and results are the original's. A call that the graph
does not cover goes to the own code too, even in the middle of a text.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, LogitsProcessorList
from transformers.generation import GenerationMode
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from qcompile.errors import NotCapturedError, QCompileError
from qcompile.frontend.own_code.copies import eager_mode
from qcompile.ir.encoder_decoder import TOKEN_MASK, TOKEN_POSITIONS, TOKENS
from qcompile.ir.language import EncoderDecoder
from qcompile.runtime.encoder_decoder.halves import Halves, Sizes
from qcompile.runtime.encoder_decoder.processors import quicker
from qcompile.runtime.encoder_decoder.text import Decoding, Text
from qcompile.runtime.past import CACHE_NAMES, cache_among, cache_name
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.system.transformers_private import before_each_search

_ENCODER, _DECODER = "the encoder's graph, for some calls", "the decode step, for some calls"
_ONE_TOKEN_AT_A_TIME = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)


class Serving:
    """One call of `generate`. It runs on `twin`, a shallow copy of the model, so that calls share no state.

    Args:
        decoding: finds the decoder's step, or gives `None` if it has none.
        given: the keyword arguments of `generate`.
    """

    def __init__(
        self,
        model: Any,
        halves: Halves,
        decoding: Callable[[], Decoding | None],
        given: Mapping[str, Any],
        slowed: Slowdowns,
    ) -> None:
        assert halves.signature.encoder_decoder is not None
        self._proved: EncoderDecoder = halves.signature.encoder_decoder
        self._halves, self._decoding, self._given, self._slowed = halves, decoding, given, slowed
        self._model = model
        self._search: Any = None  # the settings of the search that is running
        self._encoded: tuple[list[Tensor], Tensor] | None = None  # the encoder's last inputs, and its result
        self._sizes: Sizes = {}  # of those inputs
        self._text: Text | None = None  # the latest, which alone can go on
        self._cache: _SessionCache | None = None  # that stands for it
        encoder = self._twin(model.get_encoder(), self._encoder_call, _ENCODER)
        self._twin_model = self._twin(model, self._model_call, _DECODER)
        self._twin_model.get_encoder = lambda *args, **kwargs: (
            model.get_encoder(*args, **kwargs) if args or kwargs else encoder
        )
        before_each_search(self._twin_model, self._start_search)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._twin_model.generate(*args, **kwargs)
        finally:
            self._text = self._cache = self._encoded = None  # the twin and this object hold each other

    def _twin(self, module: nn.Module, serve: Callable[[dict[str, Any]], Any], what: str) -> Any:
        """Copy a module, with a `forward` that tries `serve` first. The graph has the work of its hooks already."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            try:
                if args or kwargs.get("return_dict") is False:
                    raise NotCapturedError("The call has positional arguments, or asks for a tuple.")
                for name in (name for name, x in kwargs.items() if name.startswith("output_") and x):
                    raise NotCapturedError(f"The call asks for {name}.")
                if (result := serve({name: x for name, x in kwargs.items() if _is_set(name, x)})) is not None:
                    return result
            except QCompileError as error:
                self._slowed.setdefault(what, f"the model's own code ran: {str(error).partition('. ')[0]}".rstrip("."))
            return module(*args, **kwargs)

        twin = copy.copy(module)
        vars(forward)["__signature__"] = inspect.signature(module.forward)  # by which `generate` sorts its arguments
        vars(twin).update({name: x for name, x in vars(nn.Module()).items() if "hooks" in name}, forward=forward)
        return twin

    def _start_search(self, settings: Any, processors: LogitsProcessorList) -> LogitsProcessorList:
        self._search, self._text, self._cache = settings, None, None
        is_shared = self._given.get("assistant_model") is not None  # which sorts the processors by their classes
        return processors if is_shared else LogitsProcessorList(map(quicker, processors))

    def _encoder_call(self, named: dict[str, Any]) -> Any:
        given = {name: x for name, x in named.items() if name not in self._proved.encoder_ignores}
        for name in (name for name in self._halves.signature.ignored if name in given):
            raise NotCapturedError(f"The encoder may read {name}, which the whole model does not give it.")
        return BaseModelOutput(self._encode(given))

    def _encode(self, named: Mapping[str, Any]) -> Any:
        """Whisper encodes the same sound to find its language, and again for each temperature that it tries."""
        inputs, self._sizes = self._halves.encoder_inputs(named)
        values = [x for x in inputs if not x.is_meta]
        if not self._encoded or not all(map(torch.equal, values, self._encoded[0])):
            self._encoded = [x.clone() for x in values], self._halves.encode(inputs).contiguous()
        return self._encoded[1]

    def _model_call(self, named: dict[str, Any]) -> Any:
        """Gives `None` where the report already says why the own code runs."""
        encoded, cache = named.pop("encoder_outputs", None), cache_among(named)
        named = {name: x for name, x in named.items() if name not in CACHE_NAMES}
        wants_cache, ids = named.pop("use_cache", None), named.get(TOKENS)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            raise NotCapturedError(f"The call has no {TOKENS}.")
        if encoded is None or self._search is None:
            if cache is not None or wants_cache:
                raise NotCapturedError("The call wants a cache, and is not a step of a search.")
            return self._whole_call(named, encoded)

        if (mode := self._search.get_generation_mode(self._given.get("assistant_model"))) not in _ONE_TOKEN_AT_A_TIME:
            raise NotCapturedError(f"The search is {mode.value}, and neither greedy nor sampled.")
        if self._given.get("custom_generate") is not None:  # it may keep the logits, or read those of earlier tokens
            raise NotCapturedError("The search is the caller's custom_generate.")
        if (decoding := self._decoding()) is None:
            return None
        if named.get("logits_to_keep") == 1:
            del named["logits_to_keep"]
        given = {name: x for name, x in named.items() if name not in self._proved.decoder_ignores}
        mask = given.pop(TOKEN_MASK, None)
        positions = given.pop(TOKEN_POSITIONS, None) if self._proved.takes_positions else None
        if mask is not None and (mask.ndim != 2 or not (self._proved.hides_padding or mask.all())):
            raise NotCapturedError(f"The graph does not give the original's result for this {TOKEN_MASK}.")

        if self._text and cache is None and not wants_cache and self._text.is_continued_by(ids):
            ids, positions = ids[:, -1:], None if positions is None else positions[:, -1:]
        elif not (self._text and cache is self._cache and isinstance(cache, _SessionCache)):
            self._require_empty(cache, wants_cache)
            inputs = self._halves.decoder_inputs(given, _last_hidden_state(encoded), self._sizes)
            self._text = Text(self._halves, decoding, inputs, self._search.max_length)
            self._cache = None if cache is None else _SessionCache(cache)
        text, self._text = self._text, None  # so that a text which fails is not continued
        assert text is not None
        logits, self._text = text.advance(ids, mask, positions), text
        if self._cache is not None:
            self._cache.record(self._model, named | {"encoder_outputs": encoded})
        return Seq2SeqLMOutput(logits=logits[:, None], **{cache_name(): self._cache})

    def _require_empty(self, cache: Any, wants_cache: bool | None) -> None:
        if cache_among(self._given) is not None:
            raise NotCapturedError("The caller gave a cache.")
        is_plain = type(cache) is EncoderDecoderCache and not cache.is_compileable and not cache.get_seq_length()
        if not is_plain and (cache is not None or wants_cache):
            raise NotCapturedError("The cache is not an empty one of the default kind.")

    def _whole_call(self, named: dict[str, Any], encoded: Any) -> Any:
        """Give the logits of every token, as Whisper asks for to find a language or silence."""
        if TOKEN_MASK in named and named[TOKEN_MASK].ndim == 2 and named[TOKEN_MASK].all():
            del named[TOKEN_MASK]
        if encoded is None:
            hidden = self._encode({name: x for name, x in named.items() if name not in (TOKENS, TOKEN_MASK)})
        else:
            hidden = _last_hidden_state(encoded)
            named = {name: x for name, x in named.items() if name not in self._proved.decoder_ignores}
        logits = self._halves.decode(self._halves.decoder_inputs(named, hidden, self._sizes))
        return Seq2SeqLMOutput(logits=logits, encoder_last_hidden_state=hidden)  # type: ignore[arg-type]


def _is_set(name: str, value: Any) -> bool:
    return not (value is None or name == "return_dict" or (value is False and name.startswith("output_")))


def _last_hidden_state(encoded: Any) -> Any:
    if not isinstance(encoded, Mapping) or list(encoded) != ["last_hidden_state"]:
        raise NotCapturedError("The encoder's result holds more than its last hidden state.")
    return encoded["last_hidden_state"]


class _SessionCache(EncoderDecoderCache):
    """Stands for the cache of a text that a session holds.

    Once its keys or values are read, the model's own code runs the text again, and this becomes an ordinary cache.
    """

    is_compileable = False

    def __init__(self, empty: EncoderDecoderCache) -> None:
        self._empty, self._calls, self._length = empty, list[dict[str, Any]](), 0

    def record(self, model: nn.Module, named: dict[str, Any]) -> None:
        """Note a call that the session has served."""
        self._model = model
        self._calls.append(named)
        self._length += named[TOKENS].shape[1]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self._empty):
            raise AttributeError(name)
        return getattr(self._filled(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._filled().__reduce_ex__(protocol)

    def _filled(self) -> Self:
        cache, last = self._empty, self._calls[-1]
        text = {name: torch.cat([x[name] for x in self._calls], 1) for name in {TOKENS, TOKEN_POSITIONS} & last.keys()}
        with eager_mode(), torch.autocast(text[TOKENS].device.type, enabled=False):
            self._model(**last | text | {cache_name(): cache, "use_cache": True})
        for name in ("_empty", "_calls", "_length", "_model"):
            delattr(self, name)
        self.__dict__.update(vars(cache))
        self.__class__ = EncoderDecoderCache  # type: ignore[assignment]
        return self
