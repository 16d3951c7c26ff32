"""Choose a tokenizer's files. The source's are kept where possible: saving again drops fields that other tools read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qcompile.calibration.samples import text_tokenizer
from qcompile.errors import QCompileError
from qcompile.formats.assets import PROCESSOR_FILES, TOKENIZER, TOKENIZER_CONFIG, Assets, json_bytes, saved_files

Files = Mapping[str, bytes]  # contents by name

_TEMPLATE = "chat_template.jinja"
_GENERIC, _GENERIC_IN_4 = "TokenizersBackend", "PreTrainedTokenizerFast"


def files_for(tool: Any, source: Files, *, is_unchanged: bool) -> dict[str, bytes]:
    """The files of a tokenizer or processor: the `source` files that it was loaded from, with its later changes."""
    if is_unchanged and {TOKENIZER, TOKENIZER_CONFIG} <= source.keys():
        return _with_class(source, tool)
    own, tokenizer = saved_files(tool), text_tokenizer(tool)
    if tokenizer is tool:  # a plain tokenizer, so any processor's files are not its own
        source = {name: x for name, x in source.items() if name not in PROCESSOR_FILES}
    if TOKENIZER_CONFIG not in source:
        return {**source, **own} if is_unchanged else own

    def reloaded(files: Files) -> dict[str, bytes]:
        return saved_files(Assets(files).tokenizer() if tokenizer is tool else Assets(files).processor())

    source = _with_class({name: own[name] for name in own.keys() & {TOKENIZER}} | dict(source), tokenizer)
    try:
        if is_unchanged or not (changed := _differing(own, before := reloaded(source))):
            return source
        merged = _merged(source, before, own, changed, tokenizer)
        return own if _differing(own, reloaded(merged)) else merged
    except QCompileError:  # it cannot be reloaded, perhaps for lack of its custom code, so trust what it saves
        return {**source, **own}


def _with_class(files: Files, tokenizer: Any) -> dict[str, bytes]:
    """Put the class in the tokenizer's config. An artifact hides the model type, from which transformers infers it."""
    settings, name = Assets(files).json(TOKENIZER_CONFIG), type(tokenizer).__name__
    stated = str(settings.get("tokenizer_class"))
    if name in (stated, stated.removesuffix("Fast")) or (name, stated) == (_GENERIC, _GENERIC_IN_4):
        return dict(files)
    settings["tokenizer_class"] = name.replace(_GENERIC, _GENERIC_IN_4)
    return {**files, TOKENIZER_CONFIG: json_bytes(settings)}


def with_processor_classes(assets: Assets) -> Assets:
    """Put in an old preprocessor_config.json the classes that transformers would infer from the model type."""
    try:
        settings = assets.json(name := "preprocessor_config.json")
    except QCompileError:  # it is only carried over, and `processor` says what is wrong with it
        return assets
    kinds = {"feature_extractor_type": "AutoFeatureExtractor", "image_processor_type": "AutoImageProcessor"}
    if not settings or not settings.keys().isdisjoint([*kinds, "auto_map"]):
        return assets
    import transformers

    for key, auto_class in kinds.items():
        with suppress(QCompileError):  # the model has no tool of this kind
            settings[key] = assets.loaded(getattr(transformers, auto_class), "processor").to_dict()[key]
    with suppress(QCompileError):
        if isinstance(processor := assets.processor(), transformers.ProcessorMixin):
            settings["processor_class"] = type(processor).__name__
    return assets if settings == assets.json(name) else assets.updated({name: json_bytes(settings)})


def _differing(one: Files, other: Files) -> set[str]:
    def content(files: Files, name: str) -> object:
        return json.loads(files[name]) if name in files and name.endswith("config.json") else files.get(name)

    return {name for name in one.keys() | other.keys() if content(one, name) != content(other, name)}


def _merged(source: Files, before: Files, after: Files, names: set[str], tokenizer: Any) -> dict[str, bytes]:
    """Apply to `source` the changes in the files `names` between two saves of the tokenizer, `before` and `after`."""
    files = dict(source)
    for name in names:
        if name not in after:
            files.pop(name, None)
        elif name.endswith(".json") and name in source and name in before:
            old, new = json.loads(before[name]), json.loads(after[name])
            changes = {key: new.get(key) for key in (*new, *old) if old.get(key) != new.get(key)}
            files[name] = json_bytes(json.loads(source[name]) | changes)
        else:
            files[name] = after[name]
    # Older files repeat the added tokens, the chat template and the special tokens, and some readers prefer the copy.
    settings = json.loads(files[TOKENIZER_CONFIG])
    if TOKENIZER in names and "added_tokens_decoder" in settings:
        added = json.loads(after[TOKENIZER])["added_tokens"]
        settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    if _TEMPLATE in names and "chat_template" in settings:
        settings["chat_template"] = stated_template(tokenizer)
    if "special_tokens_map.json" in files:
        special = json.loads(files["special_tokens_map.json"])
        special = {key: x for key, x in special.items() if key not in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        files["special_tokens_map.json"] = json_bytes(special | tokenizer.special_tokens_map)
    return files | {TOKENIZER_CONFIG: json_bytes(settings)}


def stated_template(tokenizer: Any) -> Any:
    """The chat template in the form that `tokenizer_config.json` holds."""
    template = tokenizer.chat_template
    return [{"name": name, "template": x} for name, x in template.items()] if isinstance(template, dict) else template


def portable(assets: Assets) -> Assets:
    """Rewrite transformers 5's `tokenizer_config.json` so that transformers 4 and Ollama can read it too."""
    settings = assets.json(TOKENIZER_CONFIG)
    extra, is_generic = settings.get("extra_special_tokens"), settings.get("tokenizer_class") == _GENERIC
    if not ("backend" in settings or is_generic or isinstance(extra, list)):
        return assets
    if is_generic:
        settings["tokenizer_class"] = _GENERIC_IN_4
    if isinstance(extra, list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "auto_map" not in settings:  # with one, the tokenizer may need custom code to load
        tokenizer = assets.tokenizer()
        first, last = added_around(tokenizer)
        # Version 4's Llama and Gemma tokenizers go by these two, whatever tokenizer.json says.
        if first in ([], [tokenizer.bos_token_id]) and last in ([], [tokenizer.eos_token_id]):
            settings |= {"add_bos_token": bool(first), "add_eos_token": bool(last)}
        if tokenizer.chat_template:
            settings["chat_template"] = stated_template(tokenizer)
    return assets.updated({TOKENIZER_CONFIG: json_bytes(settings)})


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after."""
    found = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = found["input_ids"], found["special_tokens_mask"]
    start = is_added.index(0) if 0 in is_added else len(ids)
    return ids[:start], [index for index, added in zip(ids[start:], is_added[start:], strict=True) if added]
