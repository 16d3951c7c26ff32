"""Find a quantized model by its folder or hub id, and read it in whichever format it has."""

import os
from pathlib import Path
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.formats.assets import Assets
from qcompile.formats.external.reading import read
from qcompile.formats.pretrained.loading import hub_errors, is_quantized
from qcompile.formats.pretrained.source_files import OTHER_WEIGHTS
from qcompile.formats.pretrained.tensors import HQQ_WEIGHTS, QUANTIZER_CONFIGS
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel

_MARKER_FILES = ["config.json", *QUANTIZER_CONFIGS, HQQ_WEIGHTS, artifact.MANIFEST]  # all that `is_quantized` looks at


def find_quantized(source: str | os.PathLike[str], **hub: Any) -> Path | None:
    """The local folder of an artifact or quantized checkpoint. `None` for a float model, which is not downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise QCompileError(f"A saved model is named by a folder or a hub id, not by a {type(source).__name__}.")
    if os.path.isdir(folder := Path(os.path.expanduser(source))):
        return folder if is_quantized(folder) else None
    import huggingface_hub

    def download(**patterns: Any) -> Path:
        problem = f"The model {os.fspath(source)!r} cannot be loaded: there is no such folder, and the hub says:"
        with hub_errors(problem, "Give a Hugging Face Hub id, or a folder"):
            return Path(huggingface_hub.snapshot_download(os.fspath(source), **patterns, **hub))

    if not is_quantized(download(allow_patterns=_MARKER_FILES)):
        return None
    if any((folder := download(ignore_patterns=list(OTHER_WEIGHTS))).glob("*.safetensors")):
        return folder
    return download(allow_patterns=["pytorch_model*.bin", HQQ_WEIGHTS])


def quantized_folder(source: str | os.PathLike[str], **hub: Any) -> Path:
    """Like `find_quantized`, but a float model is an error."""
    if (folder := find_quantized(source, **hub)) is None:
        raise QCompileError(
            f"{source} is not a qcompile artifact, nor another tool's quantized checkpoint: it has no "
            f"{artifact.MANIFEST} and no quantization_config. Quantize a float model with qcompile.compile."
        )
    return folder


def read_quantized(folder: Path, name: str | os.PathLike[str]) -> tuple[Program | SplitModel, Assets]:
    """Read an artifact or another tool's checkpoint. Error messages call it `name`."""
    return artifact.load(folder) if artifact.is_artifact(folder) else read(folder, name)
