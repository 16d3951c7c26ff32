"""Load float models and tokenizers from a hub id or a folder, without running any code that comes with them."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qcompile.calibration.samples import text_tokenizer
from qcompile.errors import QCompileError, first_line, warn, with_hub_hint
from qcompile.formats import MODEL_TYPE, artifact
from qcompile.formats.assets import (
    MODULES,
    PROCESSOR_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Assets,
    is_tokenizer_file,
    read_json,
)
from qcompile.formats.pretrained.adapter_folder import adapter_of, is_adapter, open_adapter
from qcompile.formats.pretrained.carried import with_unloaded
from qcompile.formats.pretrained.source_files import cached_folder, folder_files, hub_files
from qcompile.formats.pretrained.streaming import fetch, stream
from qcompile.formats.pretrained.tensors import HQQ_WEIGHTS, QUANTIZER_CONFIGS
from qcompile.formats.pretrained.tokenizer_files import files_for, with_processor_classes
from qcompile.frontend.state import model_class
from qcompile.system.diffusers_private import CLASS_KEY
from qcompile.system.libraries import diffusers_class

_LISTED = 3  # tensors that a message names
_GIVE_A_MODEL = "Give a Hugging Face Hub id, or a folder with its config.json and weights"


def quantization_of(folder: Path) -> dict[str, Any] | None:
    """A folder's `quantization_config`, wherever its tool left it. `None` if it holds no quantized checkpoint."""
    if not (folder / "config.json").is_file():
        return None
    config = read_json(folder / "config.json")
    found = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(found, dict):
        raise QCompileError(f"The quantization_config in {folder / 'config.json'} is not a JSON object.")
    for file, method in QUANTIZER_CONFIGS.items():
        if (folder / file).is_file() and found.get("quant_method", method) == method:
            return {"quant_method": method} | read_json(folder / file) | found
    if found.get("load_in_4bit") or found.get("load_in_8bit"):
        return found | {"quant_method": "bitsandbytes"}
    return found or ({"quant_method": "hqq"} if (folder / HQQ_WEIGHTS).is_file() else None)


def is_quantized(folder: Path) -> bool:
    return artifact.is_artifact(folder) or quantization_of(folder) is not None


def load_pretrained(source: str | os.PathLike[str], dtype: torch.dtype | str = "auto") -> nn.Module:
    """Load the whole model into memory."""
    source = os.path.expanduser(source)
    with hub_errors(f"The model {source!r} cannot be loaded:", _GIVE_A_MODEL):
        if cls := _diffusers_class_of(Path(source)):
            model = cls.from_pretrained(source, use_safetensors=True)
            return model if dtype == "auto" else nn.Module.to(model, dtype)
        if is_adapter(source):
            return open_adapter(source, _class_and_config, dtype)
        cls = _class_and_config(source)[0]
        model, loading = cls.from_pretrained(source, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    _check_keys(source, loading)
    return model


def open_pretrained(source: str | os.PathLike[str], *, shapes_only: bool = False) -> nn.Module:
    """Open a model with its weights left in their files. With `shapes_only`, weights on a hub are not downloaded."""
    if artifact.is_artifact(source):
        raise QCompileError(f"{os.fspath(source)} is already compiled. Open it with qcompile.load.")
    source = os.path.expanduser(source)
    with hub_errors(f"The model {source!r} cannot be loaded:", _GIVE_A_MODEL):
        if _diffusers_class_of(Path(source)):
            return load_pretrained(source)
        if is_adapter(source):
            return open_adapter(source, _class_and_config, shapes_only=shapes_only)
        cls, config = _class_and_config(source)
    try:
        model, loading = stream(cls, config, source, is_empty=shapes_only and not os.path.isdir(source))
    except Exception as error:  # noqa: BLE001  (transformers' own loader then says if the checkpoint is at fault)
        model, cause = load_pretrained(source), first_line(error)
        warn(f"The checkpoint {source!r} cannot be streamed ({cause:.200}), so the whole of it is in memory.")
        return model
    _check_keys(source, loading)
    return model


@contextmanager
def hub_errors(problem: str, remedy: str) -> Iterator[None]:
    """Turn another library's error in the block into a `QCompileError`, quoted between `problem` and `remedy`."""
    try:
        yield
    except QCompileError:
        raise
    except Exception as error:  # the hub client, safetensors, tokenizers and transformers share no base class
        raise QCompileError(f"{problem} {with_hub_hint(error)} {remedy}.") from error


def _class_and_config(source: str) -> tuple[Any, Any]:
    import transformers

    if os.path.isdir(source) and is_quantized(Path(source)):
        raise _already_quantized(source)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    refuse_quantized(config, source)
    classes = list(filter(None, map(model_class, config.architectures or ())))
    # An embedding model's config may still name the class that it was tuned from.
    drops_head = all(map(has_head, classes[:1])) and type(config) in transformers.MODEL_MAPPING and _is_embedder(source)
    if classes and not drops_head:
        return classes[0], config
    causal = {} if drops_head else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    found = causal[type(config)] if type(config) in causal else transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found, config


def has_head(cls: Any) -> bool:
    """Whether a class of transformers has a task's head, going by that library's way of naming them."""
    return bool(re.search("For[A-Z]", cls.__name__)) or cls.can_generate()


def _diffusers_class_of(folder: Path) -> Any:
    """The class of a folder that holds one component of a diffusers pipeline, or `None`."""
    if (folder / "model_index.json").is_file():
        raise QCompileError(f"{folder} holds a diffusers pipeline. Give the folder of one component, such as its unet.")
    name = read_json(folder / "config.json").get(CLASS_KEY) if (folder / "config.json").is_file() else None
    return diffusers_class(name) if isinstance(name, str) and not is_quantized(folder) else None


def _is_embedder(source: str) -> bool:
    """Whether sentence-transformers would open the model with no head, to pool its hidden states."""
    if (modules := fetch(source, MODULES)) is None:
        return False
    settings = fetch(source, "sentence_bert_config.json")
    task = read_json(settings).get("transformer_task") if settings else None
    return json.loads(modules.read_bytes())[0]["type"].endswith(".Transformer") and task in (None, "feature-extraction")


def _check_keys(source: str, loading: Mapping[str, Any]) -> None:
    if missing := sorted(loading["missing_keys"]):
        raise QCompileError(
            f"The checkpoint {source!r} lacks {len(missing)} tensors, such as {', '.join(missing[:_LISTED])}, which "
            "would be random. Download or save it again."
        )
    if extra := sorted(loading["unexpected_keys"]):
        listed = ", ".join(extra[:_LISTED])
        message = f"The checkpoint {source!r} has {len(extra)} tensors that its model does not use, such as {listed}."
        warn(f"{message} The report says what becomes of them.")


def refuse_quantized(config: Any, source: str) -> None:
    if getattr(config, "quantization_config", None) or getattr(config, "model_type", None) == MODEL_TYPE:
        raise _already_quantized(source)


def _already_quantized(source: str) -> QCompileError:
    return QCompileError(
        f"{source} is already quantized. Run it with qcompile.load or `qcompile generate`, convert it with `qcompile "
        "export`, or give the float model that it was made from."
    )


def assets_of(model: nn.Module, tokenizer: Any, *, is_given: bool) -> Assets:
    """Collect the assets of the model's source. A tokenizer from the user (`is_given`) replaces the source's."""
    own = Assets.of(model)
    found = _files_of(own.source)
    files = dict(found.files)
    if hasattr(tokenizer, "save_pretrained"):
        origin = getattr(text_tokenizer(tokenizer), "name_or_path", None)
        is_foreign = (is_given or adapter_of(model)) and origin != getattr(model, "name_or_path", None)
        theirs = _files_of(origin).files if is_foreign else files
        theirs = {name: content for name, content in theirs.items() if is_tokenizer_file(name)}
        is_processor = text_tokenizer(tokenizer) is not tokenizer
        kept = () if is_processor else (*PROCESSOR_FILES, "chat_template.json")
        files = {name: content for name, content in files.items() if name in kept or not is_tokenizer_file(name)}
        files |= files_for(tokenizer, theirs, is_unchanged=not is_given)
    source = adapter_of(model) or own.source
    assets = replace(found, files=files | dict(own.files), source=source, model_class=own.model_class)
    assets = with_processor_classes(assets)
    return with_unloaded(assets, model, cached_folder(own.source)) if own.source else assets


def _files_of(source: str | None) -> Assets:
    if not source:
        return Assets()
    return folder_files(Path(source)) if os.path.isdir(source) else hub_files(source)


def tokenizer_of(model: nn.Module) -> Any:
    """The tokenizer that was saved beside a transformers model's adapter or beside the model, or `None`."""
    sources = filter(None, (adapter_of(model), getattr(model, "name_or_path", None)))
    return next(map(load_tokenizer, filter(_has_tokenizer, sources)), None)


def _has_tokenizer(source: str) -> bool:
    """Without such a file, transformers builds a tokenizer with an empty vocabulary."""
    try:
        return bool(fetch(source, TOKENIZER_CONFIG) or fetch(source, TOKENIZER))
    except OSError:
        return False  # the folder has gone, or the name was never a hub id


def load_tokenizer(source: str) -> Any:
    import transformers

    with hub_errors(f"The tokenizer of {source!r} cannot be loaded:", "Pass tokenizer="):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
