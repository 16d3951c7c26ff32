"""Models and tokenizers, from a hub id or a folder. No code of theirs is run."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qcompile.auto_classes import MODEL_TYPE
from qcompile.companions import PROCESSOR_FILES, Companions, is_tokenizer_file, text_tokenizer
from qcompile.errors import QCompileError, QCompileWarning, first_line, with_hub_hint
from qcompile.formats import artifact
from qcompile.formats.carried import with_unloaded
from qcompile.formats.source_files import OTHER_WEIGHTS, cached_folder, folder_files, hub_files
from qcompile.formats.streaming import stream
from qcompile.formats.tokenizer_files import files_for
from qcompile.ir.assembly import Assembly
from qcompile.ir.program import Program

_LISTED = 3
_TELLING_FILES = ["config.json", "quantize_config.json", "quant_config.json", "qmodel.pt", artifact.MANIFEST]


def find_quantized(source: str | os.PathLike[str], **hub: Any) -> Path | None:
    """The folder of an artifact or of a quantized checkpoint. Of a float model, only the config is downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise QCompileError(f"A saved model is named by a folder or a hub id, not by a {type(source).__name__}.")
    if os.path.isdir(folder := Path(os.path.expanduser(source))):
        return folder if _is_quantized(folder) else None
    import huggingface_hub

    def download(**patterns: Any) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(os.fspath(source), **patterns, **hub))
        except Exception as error:  # the hub client and its HTTP library each raise their own kinds
            raise QCompileError(
                f"The model {os.fspath(source)!r} cannot be loaded: there is no such folder, and the hub says: "
                f"{with_hub_hint(error)} Give a Hugging Face Hub id, or a folder."
            ) from error

    if not _is_quantized(download(allow_patterns=_TELLING_FILES)):
        return None
    if any((folder := download(ignore_patterns=list(OTHER_WEIGHTS))).glob("*.safetensors")):
        return folder
    return download(allow_patterns=["pytorch_model*.bin", "qmodel.pt"])


def _is_quantized(folder: Path) -> bool:
    if artifact.is_artifact(folder):
        return True
    from qcompile.formats.reading import quantization_of

    return quantization_of(folder) is not None


def quantized_folder(source: str | os.PathLike[str], **hub: Any) -> Path:
    if (folder := find_quantized(source, **hub)) is None:
        raise QCompileError(
            f"{source} is not a qcompile artifact, nor another tool's quantized checkpoint: it has no "
            f"{artifact.MANIFEST} and no quantization_config. Quantize a float model with qcompile.compile."
        )
    return folder


def read_quantized(folder: Path, name: str | os.PathLike[str]) -> tuple[Program | Assembly, Companions]:
    if artifact.is_artifact(folder):
        return artifact.load(folder)
    from qcompile.formats.reading import read

    return read(folder, name)


def load_pretrained(source: str | os.PathLike[str], dtype: torch.dtype | str = "auto") -> nn.Module:
    """The whole model, in memory."""
    source = os.path.expanduser(source)
    with _loading(source):
        cls = _class_and_config(source)[0]
        model, loading = cls.from_pretrained(source, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    _check_keys(source, loading)
    return model


def open_pretrained(source: str | os.PathLike[str], *, shapes_only: bool = False) -> nn.Module:
    """The model with its weights left in their files. With `shapes_only`, those on a hub are not even fetched."""
    if artifact.is_artifact(source):
        raise QCompileError(f"{os.fspath(source)} is already compiled. Open it with qcompile.load.")
    source = os.path.expanduser(source)
    with _loading(source):
        cls, config = _class_and_config(source)
    try:
        model, loading = stream(cls, config, source, is_empty=shapes_only and not os.path.isdir(source))
    except Exception as error:  # noqa: BLE001  (transformers' own loader then says if the checkpoint is at fault)
        model, cause = load_pretrained(source), first_line(error)
        message = f"The checkpoint {source!r} cannot be streamed ({cause:.200}), so the whole of it is in memory."
        warnings.warn(message, QCompileWarning, stacklevel=2)
        return model
    _check_keys(source, loading)
    return model


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except QCompileError:
        raise
    except Exception as error:  # the hub client, safetensors and transformers each raise their own kinds
        raise QCompileError(
            f"The model {source!r} cannot be loaded: {with_hub_hint(error)} Give a Hugging Face Hub id, or a folder "
            "with its config.json and weights."
        ) from error


def _class_and_config(source: str) -> tuple[Any, Any]:
    import transformers

    if os.path.isdir(source) and _is_quantized(Path(source)):
        raise _already_quantized(source)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    refuse_quantized(config, source)
    if classes := list(filter(None, map(model_class, config.architectures or ()))):
        return classes[0], config
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    found = causal[type(config)] if type(config) in causal else transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found, config


def model_class(name: str) -> Any:
    """The model of transformers' own that has this name, or `None`."""
    import transformers

    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _check_keys(source: str, loading: Mapping[str, Any]) -> None:
    if missing := sorted(loading["missing_keys"]):
        raise QCompileError(
            f"The checkpoint {source!r} lacks {len(missing)} tensors, such as {', '.join(missing[:_LISTED])}, which "
            "would be random. Download or save it again."
        )
    if extra := sorted(loading["unexpected_keys"]):
        listed = ", ".join(extra[:_LISTED])
        message = f"The checkpoint {source!r} has {len(extra)} tensors that its model does not use, such as {listed}."
        warnings.warn(f"{message} The report says what becomes of them.", QCompileWarning, stacklevel=3)


def refuse_quantized(config: Any, source: str) -> None:
    if getattr(config, "quantization_config", None) or getattr(config, "model_type", None) == MODEL_TYPE:
        raise _already_quantized(source)


def _already_quantized(source: str) -> QCompileError:
    return QCompileError(
        f"{source} is already quantized. Run it with qcompile.load or `qcompile generate`, convert it with `qcompile "
        "export`, or give the float model that it was made from."
    )


def companions_of(model: nn.Module, tokenizer: Any, *, is_given: bool) -> Companions:
    """All of the model's source but its graph. A `tokenizer` that `is_given` takes the place of the source's."""
    own = Companions.of(model)
    found = _files_of(own.source)
    files = dict(found.files)
    if hasattr(tokenizer, "save_pretrained"):
        origin = getattr(text_tokenizer(tokenizer), "name_or_path", None)
        theirs = _files_of(origin).files if is_given and origin != getattr(model, "name_or_path", None) else files
        theirs = {name: content for name, content in theirs.items() if is_tokenizer_file(name)}
        is_processor = text_tokenizer(tokenizer) is not tokenizer
        kept = () if is_processor else (*PROCESSOR_FILES, "chat_template.json")
        files = {name: content for name, content in files.items() if name in kept or not is_tokenizer_file(name)}
        files |= files_for(tokenizer, theirs, is_unchanged=not is_given)
    companions = replace(found, files=files | dict(own.files), source=own.source)
    return with_unloaded(companions, model, cached_folder(own.source)) if own.source else companions


def _files_of(source: str | None) -> Companions:
    if not source:
        return Companions()
    return folder_files(Path(source)) if os.path.isdir(source) else hub_files(source)


def tokenizer_of(model: nn.Module) -> Any:
    """The tokenizer that was saved beside a transformers model, or `None`."""
    if not (source := getattr(model, "name_or_path", None)):
        return None
    import transformers

    try:
        # Without such a file, transformers builds a tokenizer with an empty vocabulary.
        files = ("tokenizer_config.json", "tokenizer.json")
        if not any(
            transformers.utils.cached_file(source, x, _raise_exceptions_for_missing_entries=False) for x in files
        ):
            return None
    except OSError:
        return None  # the folder has gone, or the name was never a hub id
    return load_tokenizer(source)


def load_tokenizer(source: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the base class itself
        cause = with_hub_hint(error)
        raise QCompileError(f"The tokenizer of {source!r} cannot be loaded: {cause} Pass tokenizer=.") from error
