"""A generation config's settings for sampling, to and from GGUF's metadata."""

from collections.abc import Mapping
from typing import Any

import gguf

from qcompile.formats.external.gguf.metadata import Metadata

_KEYS = gguf.Keys.General
_PENALTY = "repetition_penalty"  # which greedy decoding applies too
_SETTINGS = {
    "temperature": (_KEYS.SAMPLING_TEMP, float),
    "top_k": (_KEYS.SAMPLING_TOP_K, int),
    "top_p": (_KEYS.SAMPLING_TOP_P, float),
    "min_p": (_KEYS.SAMPLING_MIN_P, float),
    _PENALTY: (_KEYS.SAMPLING_PENALTY_REPEAT, float),
}


def add_sampling(writer: gguf.GGUFWriter, generation: Mapping[str, Any]) -> None:
    if generation.get("do_sample"):  # a temperature is what tells a reader to sample
        generation = {"temperature": 1.0} | {name: x for name, x in generation.items() if x is not None}
    for name, (key, kind) in _SETTINGS.items():
        if generation.get(name) is not None and (generation.get("do_sample") or name == _PENALTY):
            (writer.add_int32 if kind is int else writer.add_float32)(key, generation[name])


def generation_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A file samples if it has any setting for that, unless its temperature is 0. In llama.cpp, 0 or less means off."""
    metadata, settings = Metadata("", {}, dict(values)), {}
    for name, (key, kind) in _SETTINGS.items():
        if key in values:
            is_off = isinstance(values[key], int | float) and values[key] <= 0
            settings[name] = 0 if is_off else metadata.get(key, kind)
    settings |= {name: min(settings[name], 1.0) for name in ("top_p", "min_p") if name in settings}
    samples = settings.keys() - {_PENALTY} and settings.get("temperature") != 0
    kept = {name: x for name, x in settings.items() if (x or name == "top_k") and (samples or name == _PENALTY)}
    return kept | ({"do_sample": True} if samples else {})
