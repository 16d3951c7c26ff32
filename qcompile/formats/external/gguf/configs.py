"""Turn a model's config into GGUF's metadata and back, and refuse whatever does not survive the round trip.

A config that is read from the metadata describes what llama.cpp computes. So a model can be written if that config has
the same value in each field that the model's code reads. No list of unsupported settings is needed.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gguf import Keys
from huggingface_hub.errors import StrictDataclassError

from qcompile.errors import QCompileError
from qcompile.formats.external.gguf.families import FAMILIES, Family
from qcompile.formats.external.gguf.layout import HEAD, TABLE, Layout, layouts_of
from qcompile.formats.external.gguf.metadata import Metadata, agree
from qcompile.formats.external.gguf.rope import rotates_alike
from qcompile.formats.external.gguf.rules import FULL, SLIDING, Same, Settings, setting
from qcompile.formats.external.settings import UnsupportedError

_FIELD = re.compile(r'config(?:\.|, ")([a-z]\w*)')
_ROPE_FIELD = re.compile(r'rope_parameters(?:\.get\(|\[)"(?!rope_type|rope_theta|partial_rotary|mrope_)(\w+)')
_NO_EFFECT = re.compile(  # on logits: these fields are for training, for other heads, or choose among equal kernels
    r".*(dropout|pdrop|token_id|_coef|_noise|_config)|(output|summary|get|time_step(?!_rank|_limit))_.*"
    r"|(mamba_)?chunk_size|use_(cache|mambapy|associative_scan|sliding_window)|num_labels|problem_type|return_dict|dtype"
    r"|initializer_range|pretraining_tp|slow_but_exact|reorder_and_upcast_attn|re(scale_prenorm_residual|sidual_in_fp32)"
    r"|is_decoder|tie_word_embeddings|rope_parameters|partial_rotary_factor"  # which are checked in other ways
)
# llama.cpp has one GELU. It is read from a table of float16, whose error is as large as the variants' differences.
_SYNONYMS: dict[str, str | None] = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu")
_SYNONYMS |= {"swish": "silu", "nope": None, "vision": None}  # attention that looks ahead only in pictures is causal
_NEUTRAL = dict.fromkeys(  # the keys that do nothing at 1. Any other does nothing at 0
    (
        *(Keys.LLM.EXPERT_GROUP_COUNT, Keys.LLM.EXPERT_GROUP_USED_COUNT, Keys.LLM.EXPERT_WEIGHTS_SCALE),
        *(Keys.Rope.SCALING_ATTN_FACTOR, Keys.Rope.SCALING_YARN_EXT_FACTOR),
    ),
    1,
)
_LABELS = (  # converters give these to architectures that never read them
    *(Keys.Attention.LAYERNORM_EPS, Keys.Attention.LAYERNORM_RMS_EPS, Keys.Rope.SCALING_FINETUNED),
    *(Keys.LLM.USE_PARALLEL_RESIDUAL, Keys.LLM.TENSOR_DATA_LAYOUT),
)
_ON_LOGITS = (Keys.LLM.LOGIT_SCALE, Keys.LLM.FINAL_LOGIT_SOFTCAPPING)


@functools.lru_cache(1)
def describe(model: Any) -> tuple[Family, Metadata, dict[str, Layout]]:
    """Find the row of the table under which llama.cpp computes what `model` does, or refuse the model."""
    config, failures = model.config.get_text_config(), []
    for family in (family for family in FAMILIES if config.model_type in family.types.split()):
        layouts = layouts_of(family, model)
        shapes = {name: shape for layout in layouts.values() for name, shape in layout.shapes().items()}
        metadata = _stated(family, config, shapes)
        try:
            differences = list(_differences(family, model, _read(family, replace(metadata, taken=set()))))
        except QCompileError as error:
            failures.append((len(shapes), f"llama.cpp would not run it as its config says, since {error}"))
            continue
        if not differences:
            return family, metadata, layouts
        failures.append((len(differences), ". ".join(differences[:3])))
    if failures:
        problem = min(failures, key=lambda failure: failure[0])[1]
        raise QCompileError(f"{problem}. Pick another format, or change the config and compile the changed model")
    types = ", ".join(sorted({name for family in FAMILIES for name in family.types.split()}))
    raise QCompileError(f"it is of type {config.model_type!r}, and GGUF is written for {types}. Pick another format")


def recognize(metadata: Metadata) -> tuple[Family, Any, Metadata]:
    """Find the row that accounts for all of a file's metadata. Return it, its config, and what it took of the file."""
    failures = []
    for family in (family for family in FAMILIES if family.arch == metadata.arch):
        trial = replace(metadata, taken=set())
        try:
            _check_rest(trial, _stated(family, config := _read(family, trial), trial.shapes))
            return family, config, trial
        except QCompileError as error:
            failures.append((len(trial.values.keys() - trial.taken), error))
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    known = ", ".join(sorted({family.arch for family in FAMILIES}))
    raise UnsupportedError(f"its architecture is {metadata.arch!r:.60}, and qcompile reads {known}")


def _stated(family: Family, config: Any, shapes: Any) -> Metadata:
    metadata = Metadata(family.arch, shapes, {Keys.LLM.VOCAB_SIZE: config.vocab_size})
    for rule in family.rules:
        rule.write(config, metadata)
    return metadata


def _read(family: Family, metadata: Metadata) -> Any:
    from transformers import CONFIG_MAPPING

    if TABLE not in metadata.shapes:
        raise QCompileError(f"it lacks the tensor {TABLE}")
    settings: Settings = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings |= {"vocab_size": metadata.shapes[TABLE][0], "tie_word_embeddings": HEAD not in metadata.shapes}
    for rule in family.rules:
        rule.read(metadata, settings)
    try:
        return CONFIG_MAPPING[family.model_type](**settings)
    except (ValueError, TypeError, KeyError, ArithmeticError, RuntimeError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise QCompileError(f"its metadata describes no model of type {family.model_type!r} ({cause:.200})") from error


def _check_rest(metadata: Metadata, restated: Metadata) -> None:
    """Refuse any key that no rule has read, unless it does nothing or says what the config implies."""
    for key, value in metadata.values.items():
        if key in metadata.taken or key in _LABELS:
            continue
        expected = restated.values.get(key, _NEUTRAL.get(key, 0))
        if not (agree(value, expected) or (isinstance(value, list) and all(agree(x, expected) for x in value))):
            instead = f", where the rest implies {expected}" if key in restated.values else ""
            name = metadata.name(key)
            raise UnsupportedError(f"it has {name:.80} = {value!r:.60}{instead}, which qcompile would not apply")
        metadata.taken.add(key)


def _differences(family: Family, model: Any, applied: Any) -> Iterator[str]:
    """Name each field that the model's code reads, and that has another value in the config `applied`."""
    config = model.config.get_text_config()
    code = inspect.getsource(inspect.getmodule(model.get_decoder()))  # type: ignore[arg-type]
    names = {name for name in _FIELD.findall(code) if not _NO_EFFECT.fullmatch(name)} - set(family.unchecked.split())
    layers = [(config, applied)]
    if getattr(config, "is_heterogeneous", False):
        layers = list(zip(config.per_layer_config, applied.per_layer_config, strict=True))
    for name in sorted(names | {"is_causal"}):
        for own, theirs in layers:
            if not agree(_effective(own, name), _effective(theirs, name)):
                yield _difference(name, setting(own, name), setting(theirs, name))
                break
    for rule in (x for x in family.rules if isinstance(x, Same) and x.key in _ON_LOGITS):
        if (value := setting(config, rule.name)) not in (None, 1) and rule.name not in inspect.getsource(type(model)):
            yield f"llama.cpp would apply {rule.name}={value}, which {type(model).__name__} does not"
    if rope := getattr(applied, "rope_parameters", None):
        alike = (agree(config.rope_parameters.get(name), rope.get(name)) for name in _ROPE_FIELD.findall(code))
        if not (all(alike) and rotates_alike(config, applied)):
            yield _difference("rope_parameters", config.rope_parameters, rope)


def _effective(config: Any, name: str) -> Any:
    value = setting(config, name)
    if name == "sliding_window" and value:
        kinds = getattr(config, "layer_types", None) if hasattr(type(config), "layer_types") else None
        return value if value < config.max_position_embeddings and SLIDING in (kinds or [SLIDING]) else None
    if name == "layer_types":
        return None if set(value or ()) == {FULL} else value
    if name == "is_causal":
        return value is not False
    return _SYNONYMS.get(value, value) if isinstance(value, str) else value


def _difference(name: str, own: Any, theirs: Any) -> str:
    if isinstance(own, dict):
        differing = [key for key in own if not agree(own[key], theirs.get(key))] or list(own)
        own, theirs = ({key: x.get(key) for key in differing} for x in (own, theirs))
    return f"its config has {name}={own!r:.300}, and llama.cpp would apply {theirs!r:.300}"
