"""Find a quantized model by its path or hub id, download just its own files, and read it in whichever format it has.

The readers of other formats are slow to import, so a local artifact is opened without them.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.formats.artifact.manifest import read_manifest
from qcompile.formats.artifact.records import Malformed
from qcompile.formats.assets import Assets, is_loose_file
from qcompile.formats.pretrained.source import Source, hub_errors, is_hub_id
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel


@dataclass(frozen=True)
class Quantized:
    """A quantized model whose files are on this machine."""

    source: Source
    path: Path  # the folder of an artifact or a checkpoint, or a GGUF file

    def read(self, tokenizer: Any = None) -> tuple[Program | SplitModel, Assets]:
        """`tokenizer` replaces the model's own. It may be a folder or a hub id."""
        checkpoint = str(self.source) if self.source.commit else None
        if artifact.is_artifact(self.path):
            stored, assets = artifact.load(self.path)
        elif self.path.is_dir():
            from qcompile.formats.external.reading import read

            stored, assets = read(self.path, self.source.shown)
            assets = replace(assets, checkpoint=checkpoint)
        else:
            from qcompile.formats.external import import_class

            stored, assets = import_class("gguf.opening:read")(self.path, self.source.shown, tokenizer)
            return stored, replace(assets, checkpoint=checkpoint)
        if tokenizer is None:
            return stored, assets
        from qcompile.formats.pretrained.loading import with_tokenizer

        return stored, with_tokenizer(assets, tokenizer)


def find_quantized(name: object, revision: object = None, **options: Any) -> Quantized | None:
    """Find an artifact, a quantized checkpoint or a GGUF file. `None` for a float model, which is not downloaded."""
    with _finding(name):
        source = Source.of(name, revision, **options)
        if source.is_local and not source.tag and artifact.is_artifact(source.name):
            return Quantized(source, Path(source.name))
        from qcompile.formats.pretrained.loading import is_gguf_source, is_quantized, names_at
        from qcompile.formats.pretrained.tensors import HQQ_WEIGHTS, QUANTIZER_CONFIGS

        if is_gguf_source(source, sizes := names_at(source)):
            return _gguf_among(source, sizes)
        if os.path.isfile(source.name):
            raise QCompileError(f"{source} is a file, and not a GGUF file. Give the folder that holds the model.")
        if source.is_local:
            return Quantized(source, Path(source.name)) if is_quantized(Path(source.name)) else None
        markers = sizes.keys() & {"config.json", *QUANTIZER_CONFIGS, HQQ_WEIGHTS, artifact.MANIFEST}
        if not markers or not is_quantized(folder := source.download(markers)):
            return None
        return Quantized(source, source.download(markers | _own_files(source, sizes, folder)))


def open_quantized(name: object, revision: object = None, **options: Any) -> Quantized:
    """Like `find_quantized`, but a float model is an error, unless a GGUF file lies beside it."""
    with _finding(name):
        if found := find_quantized(source := Source.of(name, revision, **options)):
            return found
        from qcompile.formats.pretrained.gguf_names import models_among
        from qcompile.formats.pretrained.loading import names_at

        if models_among(sizes := names_at(source)):
            return _gguf_among(source, sizes)
    raise QCompileError(
        f"{source.shown} is not a qcompile artifact, nor another tool's quantized checkpoint: it has no "
        f"{artifact.MANIFEST}, no quantization_config and no GGUF model. Quantize a float model with qcompile.compile."
    )


def _finding(name: object) -> Any:
    asked = " there is no such folder or file, and the hub says:" * is_hub_id(re.split("[@:]", str(name))[0])
    remedy = "Give a Hugging Face Hub id, a folder or a GGUF file"
    return hub_errors(f"The model {str(name)!r} cannot be loaded:{asked}", remedy)


def _gguf_among(source: Source, sizes: dict[str, int]) -> Quantized:
    if os.path.isfile(source.name):
        return Quantized(source, Path(source.name))
    from qcompile.formats.pretrained.gguf_names import choose

    parts = choose(sizes, source.tag, source.name)
    if missing := [] if source.is_local else [name for name in parts if name not in sizes]:
        raise QCompileError(f"{source.shown} is split in {len(parts)} parts, and {missing[0]} is missing.")
    return Quantized(source, (Path(source.name) if source.is_local else source.download(parts)) / parts[0])


def _own_files(source: Source, sizes: dict[str, int], folder: Path) -> set[str]:
    """The files of a repository that reading it takes. `folder` holds its marker files."""
    if not artifact.is_artifact(folder):
        from qcompile.formats.pretrained.source_files import select_files, weight_files

        def content(name: str) -> bytes:
            return (source.download([name]) / name).read_bytes()

        return sizes.keys() & {*weight_files(sizes, content), *select_files(sizes, content).files}
    try:
        listed = {file.name for file in read_manifest(folder / artifact.MANIFEST).files}
    except Malformed:  # reading the artifact says what is wrong
        return set()
    return {name for name in sizes if name in listed or is_loose_file(name)}
