"""How a request's tokens are chosen: by its own fields, else by the model's generation config, else as OpenAI does."""

from collections.abc import Mapping, Sequence
from typing import Any

from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.processors import Bias, Penalty, Processor
from qcompile.serve.grammar import Grammar
from qcompile.serve.http.protocol import Generation

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CONFIG_ONLY = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size")
_COLDEST = 1e-5  # below this temperature, scores could overflow


def options_for(
    body: Generation, config: Mapping[str, Any], prompt_length: int, stop_ids: Sequence[int], grammar: Grammar | None
) -> GenerationOptions:
    """The options of one choice. They cannot be shared, since a grammar's processor has state."""
    values = {"temperature": 1.0, "top_k": 0}
    values |= {name: config[name] for name in _FIELDS + _CONFIG_ONLY if config.get(name) is not None}
    values |= {"temperature": 0} if config.get("do_sample") is False else {}
    values |= {name: x for name in _FIELDS if (x := getattr(body, name)) is not None}
    processors: list[Processor] = [Bias.adding(body.logit_bias)] if body.logit_bias else []
    if body.presence_penalty or body.frequency_penalty:
        processors.append(
            Penalty(presence=body.presence_penalty, frequency=body.frequency_penalty, start=prompt_length)
        )
    if grammar:
        processors.append(grammar.processor())
    settings: dict[str, Any] = values | {"top_k": max(0, values["top_k"])}
    return GenerationOptions(
        do_sample=values["temperature"] >= _COLDEST,
        eos_token_id=list(stop_ids) or None,
        min_new_tokens=body.min_tokens or None,
        logits_processor=processors or None,
        **settings,
    )
