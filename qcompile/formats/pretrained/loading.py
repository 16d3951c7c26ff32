"""Load float models and tokenizers from a hub id or a folder, without running any code that comes with them."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qcompile.calibration.samples import text_tokenizer
from qcompile.errors import QCompileError, first_line, warn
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
from qcompile.formats.pretrained.gguf_names import is_gguf, models_among, names_in
from qcompile.formats.pretrained.source import OPENED, Source, hub_errors, source_of
from qcompile.formats.pretrained.source_files import files_of
from qcompile.formats.pretrained.streaming import stream
from qcompile.formats.pretrained.tensors import HQQ_WEIGHTS, QUANTIZER_CONFIGS, first_weights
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


def names_at(source: Source) -> dict[str, int]:
    """The files at a source. Those of a repository come with their sizes."""
    if not source.is_local:
        sizes, error = source.listing()
        if error and not sizes:
            raise error
        return sizes
    folder = Path(source.name)
    return dict.fromkeys([*os.listdir(folder), *names_in(folder)], 0) if folder.is_dir() else {}


def is_gguf_source(source: Source, names: Mapping[str, int]) -> bool:
    """Whether a source names a GGUF file, or holds no other weights. `names` are its files."""
    if os.path.isfile(source.name):  # Ollama's files have no suffix
        with open(source.name, "rb") as file:
            return is_gguf(source.name) or file.read(4) == b"GGUF"
    return bool(source.tag or (models_among(names) and not first_weights(names) and artifact.MANIFEST not in names))


def _float_source(name: object, revision: object) -> Source:
    with _loading(name):
        if artifact.is_artifact((source := Source.of(name, revision)).name):
            raise QCompileError(f"{source.name} is already compiled. Open it with qcompile.load.")
        if is_gguf_source(source, names_at(source) if source.is_local else source.listing()[0]):
            raise QCompileError(
                f"{source.shown} is a GGUF model, and only transformers' float checkpoints are quantized. Run it with "
                "qcompile.load or `qcompile generate`. To quantize it, give the model that it was made from, or the "
                "folder that `qcompile export MODEL --format dense -o FOLDER` writes."
            )
    return source


def _loading(name: object) -> Any:
    return hub_errors(f"The model {str(getattr(name, 'shown', name))!r} cannot be loaded:", _GIVE_A_MODEL)


def load_pretrained(name: str | os.PathLike[str], dtype: torch.dtype | str = "auto") -> nn.Module:
    """Load the whole model into memory."""
    with _loading(source := _float_source(name, None)):
        if cls := _diffusers_class_of(Path(source.name)):
            model = cls.from_pretrained(source.name, use_safetensors=True)
            return model if dtype == "auto" else nn.Module.to(model, dtype)
        if is_adapter(source):
            return open_adapter(source, _class_and_config, dtype)
        settings = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True, **source.arguments}
        model, loading = _class_and_config(source)[0].from_pretrained(source.name, **settings)
    _check_keys(source.name, loading)
    OPENED[model] = source
    return model


def open_pretrained(name: str | os.PathLike[str], revision: object = None, *, shapes_only: bool = False) -> nn.Module:
    """Open a model with its weights left in their files. With `shapes_only`, weights on a hub are not downloaded."""
    with _loading(source := _float_source(name, revision)):
        if _diffusers_class_of(Path(source.name)):
            return load_pretrained(source)
        if is_adapter(source):
            return open_adapter(source, _class_and_config, shapes_only=shapes_only)
        cls, config = _class_and_config(source)
    try:
        model, loading = stream(cls, config, source, is_empty=shapes_only and not source.is_local)
    except Exception as error:  # noqa: BLE001  (transformers' own loader then says if the checkpoint is at fault)
        model, cause = load_pretrained(source), first_line(error)
        warn(f"The checkpoint {source.name!r} cannot be streamed ({cause:.200}), so the whole of it is in memory.")
        return model
    _check_keys(source.name, loading)
    OPENED[model] = source
    return model


def _class_and_config(source: Source) -> tuple[Any, Any]:
    import transformers

    # transformers ignores the files in which some tools leave their settings.
    if is_quantized(Path(source.name)) if source.is_local else QUANTIZER_CONFIGS.keys() & source.listing()[0].keys():
        raise _already_quantized(source.name)
    config = transformers.AutoConfig.from_pretrained(source.name, trust_remote_code=False, **source.arguments)
    refuse_quantized(config, source.name)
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


def _is_embedder(source: Source) -> bool:
    """Whether sentence-transformers would open the model with no head, to pool its hidden states."""
    if (modules := source.fetch(MODULES)) is None:
        return False
    settings = source.fetch("sentence_bert_config.json")
    task = read_json(settings).get("transformer_task") if settings else None
    return json.loads(modules.read_bytes())[0]["type"].endswith(".Transformer") and task in (None, "feature-extraction")


def _check_keys(source: str, loading: Mapping[str, Any]) -> None:
    if missing := sorted(loading["missing_keys"]):
        raise QCompileError(
            f"The checkpoint {source!r} lacks {len(missing)} tensors, such as {', '.join(missing[:_LISTED])}, which "
            "would be random. Download or save it again."
        )
    if codes := loading.get("codes"):
        raise QCompileError(
            f"The checkpoint {source!r} holds quantized weights with scales, such as {codes[0]}, but its config has no "
            "quantization_config. Download it again, or give the float model that it was made from."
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


def assets_of(model: nn.Module, tokenizer: Any, *, is_given: bool, revision: object = None) -> Assets:
    """Collect the assets of the model's source. A tokenizer from the user (`is_given`) replaces the source's."""
    own, source, adapter = Assets.of(model), source_of(model, revision), adapter_of(model)
    assets = files_of(source) if source else Assets()
    if hasattr(tokenizer, "save_pretrained"):
        is_own = getattr(text_tokenizer(tokenizer), "name_or_path", None) == getattr(model, "name_or_path", None)
        origin = None if is_given and not is_own else files_of(adapter) if adapter and not is_own else assets
        assets = with_tokenizer(assets, tokenizer, origin, is_unchanged=not is_given)
    if named := adapter or source:
        assets = replace(assets, source=named.name, commit=named.commit)
    assets = with_processor_classes(replace(assets.updated(own.files), model_class=own.model_class))
    return with_unloaded(assets, model, source.folder()) if source else assets


def with_tokenizer(assets: Assets, tool: Any, origin: Assets | None = None, *, is_unchanged: bool = False) -> Assets:
    """Replace the tokenizer or the processor. `origin` holds the files that `tool` was loaded from, if known."""
    if not hasattr(tool := as_tokenizer(tool), "save_pretrained"):
        raise QCompileError(f"tokenizer must be one of transformers', or a folder or hub id, not {tool!r:.60}.")
    if origin is None:
        name = getattr(text_tokenizer(tool), "name_or_path", None)
        origin = files_of(Source(name)) if name else Assets()
    theirs = {name: content for name, content in origin.files.items() if is_tokenizer_file(name)}
    kept = () if text_tokenizer(tool) is not tool else (*PROCESSOR_FILES, "chat_template.json")
    files = {name: content for name, content in assets.files.items() if name in kept or not is_tokenizer_file(name)}
    return replace(assets, files=files | files_for(tool, theirs, is_unchanged=is_unchanged))


def tokenizer_of(model: nn.Module, revision: object = None) -> Any:
    """The tokenizer that was saved beside a transformers model's adapter or beside the model, or `None`."""
    sources = filter(None, (adapter_of(model), source_of(model, revision)))
    return next(map(as_tokenizer, filter(_has_tokenizer, sources)), None)


def _has_tokenizer(source: Source) -> bool:
    """Without such a file, transformers builds a tokenizer with an empty vocabulary."""
    try:
        return bool(source.fetch(TOKENIZER_CONFIG) or source.fetch(TOKENIZER))
    except OSError:
        return False  # the folder has gone, or the name was never a hub id


def as_tokenizer(given: Any) -> Any:
    """Load the tokenizer of a folder or a hub id. Anything else is returned as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    import transformers

    with hub_errors(f"The tokenizer of {str(getattr(given, 'shown', given))!r} cannot be loaded:", "Pass tokenizer="):
        source = Source.of(given)
        return transformers.AutoTokenizer.from_pretrained(source.name, trust_remote_code=False, **source.arguments)
