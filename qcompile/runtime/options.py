"""The arguments of `generate`: transformers' names, defaults and order of precedence."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from qcompile.errors import QCompileError, suggest
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.past import CACHE_NAMES, cache_among

_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
SPECULATION = ("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_model", "num_assistant_tokens")
_TOKEN_LISTS = (
    *("eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens"),
)

# transformers' other arguments, with the values besides None that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "encoder_repetition_penalty": (1,),
    "cache_implementation": ("dynamic", "static", "hybrid"),  # these differ in speed alone
    **dict.fromkeys(("output_attentions", "output_hidden_states", "synced_gpus", "token_healing"), (False,)),
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "use_mtp"), (False,)),
    **dict.fromkeys(("force_words_ids", "constraints", "top_h"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), ()),
    **dict.fromkeys(("assistant_early_exit", "assistant_tokenizer"), ()),
    **dict.fromkeys(("inputs_embeds", "position_ids", "token_type_ids"), ()),
}
# These act only within a beam search, so a model's generation config may set them to anything.
_BEAM_SETTINGS: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "early_stopping": (False,),
    "diversity_penalty": (0,),
}


@dataclass(frozen=True, eq=False)
class GenerationOptions:
    """Everything that `generate` supports. `None` turns an option off."""

    input_ids: Any = None
    attention_mask: Any = None
    past_key_values: Any = None

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None
    max_time: float | None = None
    bos_token_id: int | None = None
    eos_token_id: Any = None
    pad_token_id: int | None = None
    stop_strings: str | Sequence[str] | None = None
    tokenizer: Any = None
    stopping_criteria: Sequence[Callable[..., Any]] | None = None

    do_sample: bool | None = False
    temperature: float | None = None
    top_k: int | None = 50
    top_p: float | None = None
    min_p: float | None = None
    num_return_sequences: int | None = None

    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    encoder_no_repeat_ngram_size: int | None = None
    sequence_bias: Any = None
    bad_words_ids: Any = None
    forced_bos_token_id: Any = None
    forced_eos_token_id: Any = None
    suppress_tokens: Any = None
    begin_suppress_tokens: Any = None
    prefix_allowed_tokens_fn: Callable[..., Any] | None = None
    logits_processor: Sequence[Callable[..., Any]] | None = None

    prompt_lookup_num_tokens: int | None = None  # 0 turns lookup off, and `None` leaves it to `generate`
    max_matching_ngram_size: int | None = None
    assistant_model: Any = None  # the `Decoder` of a compiled model
    num_assistant_tokens: int | None = None
    num_assistant_tokens_schedule: Any = None  # these two differ in speed alone, and measurements take their place
    assistant_confidence_threshold: Any = None

    streamer: Any = None
    return_dict_in_generate: bool | None = False
    output_scores: bool | None = False
    output_logits: bool | None = False
    use_cache: bool | None = True  # the tokens are the same either way

    @classmethod
    def resolve(cls, defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """Merge a call's options: keywords override `generation_config`, which overrides the model's `defaults`."""
        given = _by_name(args, kwargs)
        config = given.pop("generation_config", None)
        if config is not None and not hasattr(config, "to_dict"):
            raise QCompileError(f"generation_config must be a transformers.GenerationConfig, not {config!r:.60}.")
        configured = [*defaults.items(), *(() if config is None else config.to_dict().items())]
        values = {name: value for name, value in configured if value is not None} | given

        supported = [field.name for field in fields(cls)]
        for name, value in values.items():
            if name in supported or (name not in given and name not in _UNSUPPORTED):
                continue  # a config also holds versions, and settings of the modes that are refused here
            if (neutral := (_UNSUPPORTED | _BEAM_SETTINGS).get(name)) is None:
                raise QCompileError(f"generate does not support the argument {name!r}. {suggest(name, supported)}")
            if value is not None and not (isinstance(value, Real | str) and value in neutral):
                remedy = "Leave it out" if name in given else f"It is in the generation config: pass {name}=None"
                shown = f"{name}={value!r}" if isinstance(value, Real | str) else f"the argument {name!r}"
                raise QCompileError(f"generate does not support {shown}. {remedy}.")
        for name in _TOKEN_LISTS:  # read once, since each read of a tensor on a GPU waits for it
            if hasattr(values.get(name), "tolist"):
                values[name] = values[name].tolist()
        return cls(**{name: value for name, value in values.items() if name in supported})

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "max_length", "num_return_sequences", "max_matching_ngram_size"):
            self._require(name, Integral, lambda n: n > 0, "a positive integer")
        for name in (
            "min_new_tokens",
            "min_length",
            "no_repeat_ngram_size",
            "encoder_no_repeat_ngram_size",
            "bos_token_id",
            "prompt_lookup_num_tokens",
        ):
            self._require(name, Integral, lambda n: n >= 0, "an integer, 0 or more")
        for name in ("repetition_penalty", "max_time"):
            self._require(name, Real, lambda x: 0 < x < math.inf, "a positive number")
        for name in ("logits_processor", "stopping_criteria"):
            self._require(name, Sequence, lambda items: all(map(callable, items)), "a list of callables")
        self._require("num_assistant_tokens", Real, lambda n: 1 <= n < math.inf, "1 or more")  # configs have floats
        if not isinstance(self.assistant_model, Decoder | None):
            raise QCompileError(
                "assistant_model must be a causal language model that qcompile has compiled to a graph with a decode "
                f"step. This {type(self.assistant_model).__name__} is not."
            )
        self._require("streamer", object, lambda x: hasattr(x, "put") and hasattr(x, "end"), "a transformers streamer")
        if self.do_sample:
            self._require("temperature", Real, lambda x: 0 < x < math.inf, "positive (do_sample=False is greedy)")
            self._require("top_k", Integral, lambda n: n >= 0, "a positive integer, or 0 for no limit")
            for name in ("top_p", "min_p"):
                self._require(name, Real, lambda x: 0 <= x <= 1, "from 0 to 1")
        else:
            self._require("num_return_sequences", Integral, lambda n: n == 1, "1 unless do_sample=True")
        for name in _TOKEN_LISTS:
            self.ids(name)
        self._require("stop_strings", Sequence, lambda texts: all(isinstance(x, str) and x for x in texts), "text")
        if self.stop_strings and not hasattr(self.tokenizer, "get_vocab"):
            raise QCompileError("stop_strings needs the model's tokenizer. Pass tokenizer= to generate.")

    def _require(self, name: str, kind: type, holds: Callable[[Any], bool], expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, kind) and holds(value)):
            raise QCompileError(f"{name}={value!r:.60} is not possible: {name} must be {expected}.")

    def ids(self, name: str) -> list[int]:
        """The token ids in the option `name`, which may hold one, a list of them, or `None`."""
        value = getattr(self, name)
        ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(token, Integral) for token in ids):
            raise QCompileError(f"{name}={value!r:.60} is not possible: {name} must be a token id, or a list of them.")
        return [int(token) for token in ids]

    @property
    def stop_ids(self) -> list[int]:
        return self.ids("eos_token_id")

    @property
    def pad_id(self) -> int | None:
        return next(iter(self.ids("pad_token_id") + self.stop_ids), None)


OPTION_NAMES = frozenset(
    {*CACHE_NAMES, *_POSITIONAL, *_UNSUPPORTED, *(field.name for field in fields(GenerationOptions))}
)


def for_transformers(args: Sequence[Any], kwargs: Mapping[str, Any], config: Any) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments as transformers takes them, where `None` turns lookup off and 0 is an error.

    `config` is the generation config that the call will fall back on, and is changed in place.
    """
    name, args, kwargs = "prompt_lookup_num_tokens", list(args), dict(kwargs)
    holder: Any
    holder, key = (args, 1) if len(args) > 1 else (kwargs, "generation_config")
    given = args[1] if holder is args else kwargs.get("generation_config")
    values = kwargs.get(name), getattr(given, name, None), getattr(config, name, None)
    if next((x for x in values if x is not None), None) != 0:
        return args, kwargs
    if values[1] is not None:
        holder[key] = copy.copy(given)
        setattr(holder[key], name, None)
    if values[2] is not None:
        setattr(config, name, None)
    kwargs.pop(name, None)
    return args, kwargs


def _by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(_POSITIONAL):
        raise QCompileError(f"generate takes {list(_POSITIONAL)} by position, but got {len(args)} arguments.")
    named = dict(zip(_POSITIONAL, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise QCompileError(f"The argument {min(twice)!r} is given both by position and by name.")
    named |= kwargs
    named = {name: x for name, x in named.items() if name not in CACHE_NAMES} | {CACHE_NAMES[0]: cache_among(named)}
    if (inputs := named.pop("inputs", None)) is not None:
        if named.get("input_ids") is not None:
            raise QCompileError("generate got both inputs and input_ids. Pass one of them.")
        named["input_ids"] = inputs
    return named
