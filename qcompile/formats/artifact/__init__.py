"""The artifact: a compiled model as a folder of data. `docs/artifact.md` specifies it."""

import json
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from qcompile.errors import QCompileError, QCompileWarning
from qcompile.formats import MODEL_TYPE
from qcompile.formats.artifact import records
from qcompile.formats.artifact.constants import (
    ConstantsRecord,
    Shard,
    is_shard,
    read_carried,
    read_constants,
    write_carried,
    write_constants,
)
from qcompile.formats.artifact.folder import check_destination, is_artifact, locate, replacing, users_files
from qcompile.formats.artifact.graph import GraphRecord, decode_graph, encode_graph
from qcompile.formats.artifact.manifest import (
    ARCHIVE,
    MANIFEST,
    FileRecord,
    check_names,
    read_manifest,
    read_small,
    write_manifest,
)
from qcompile.formats.artifact.records import Malformed, within
from qcompile.formats.artifact.split_model import SplitModelRecord, decode_split_model, encode_split_model
from qcompile.formats.assets import CARD, Assets, is_tokenizer_file, tokenizer_files
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel
from qcompile.report import Report, some

__all__ = ["MANIFEST", "OWN_NAMES", "check_destination", "is_artifact", "load", "save"]

_GRAPH, _SPLIT_MODEL = "graph.json", "assembly.json"  # an artifact has one of these
_CONSTANTS, _REPORT = _OWN = "constants.json", "report.json"
_CONFIG, _SOURCE_CONFIG = "config.json", "source_config.json"
OWN_NAMES = (MANIFEST, _GRAPH, _SPLIT_MODEL, *_OWN, _SOURCE_CONFIG)
_MAX_COMPANION_BYTES = 2**28  # in all


def save(program: Program | SplitModel, assets: Assets, folder: str | os.PathLike) -> None:
    """Write an artifact. Whenever this stops, `folder` holds the whole of the old one or of the new one."""
    check_destination(folder)
    folder = Path(os.path.expanduser(folder))
    if _CONFIG in assets.files:  # see `auto_classes`
        own = json.dumps({"model_type": MODEL_TYPE}).encode() + b"\n"
        assets = assets.updated({_SOURCE_CONFIG: assets.files[_CONFIG], _CONFIG: own})
    try:
        name, graph = _encoded(program)
        check_names([MANIFEST, name, *_OWN, *assets.files])
        with replacing(folder) as staging:
            assets = _around_users_files(assets, folder)
            constants = write_constants(program.constants(), staging)
            report = json.loads(json.dumps(program.report.to_dict()), parse_constant=lambda _: None)  # JSON has no NaN
            (staging / name).write_bytes(graph)
            (staging / _CONSTANTS).write_bytes(records.encode(constants))
            (staging / _REPORT).write_bytes(json.dumps(report, indent=1).encode() + b"\n")
            assets.write(staging)
            names = {name, *_OWN, *assets.files, *(c.file for c in constants.constants)}
            names.update(write_carried(assets.tensors, staging))
            write_manifest(staging, names, assets.source)
            _read(staging)  # what cannot be loaded never replaces what can
    except Malformed as error:
        remedy = "It still runs in this process; docs/artifact.md says what an artifact can hold"
        raise QCompileError(f"This model cannot be saved: {error}. {remedy}.") from None
    except (OSError, SafetensorError) as error:
        raise QCompileError(f"Cannot save to {folder}: {error}. Put that right, or pick another folder.") from error


def _around_users_files(assets: Assets, folder: Path) -> Assets:
    """A model card or a licence that the user has put in the folder is not replaced by the source's."""
    needed = (_CONFIG, _SOURCE_CONFIG, "generation_config.json")
    theirs = users_files(folder, [name for name in assets.files if name not in needed and not is_tokenizer_file(name)])
    paths = {name: folder / name for name in theirs}
    if lost := [name for name, x in paths.items() if not x.is_file() or x.read_bytes() != assets.files[name]]:
        message = f"{folder} keeps its own version of {some('file', lost)}, and the model's is left out."
        warnings.warn(message, QCompileWarning, stacklevel=5)
    return replace(assets, files={name: x for name, x in assets.files.items() if name not in theirs})


def _encoded(model: Program | SplitModel) -> tuple[str, bytes]:
    """The name and the content of the file that holds its graphs."""
    numbers = {constant: number for number, constant in enumerate(model.constants())}
    if isinstance(model, SplitModel):
        return _SPLIT_MODEL, records.encode(encode_split_model(model, numbers))
    return _GRAPH, records.encode(encode_graph(model, numbers))


def load(folder: str | os.PathLike) -> tuple[Program | SplitModel, Assets]:
    """Check every file and read the graph. A constant's value is read when it is asked for, and is not kept."""
    folder = Path(os.path.expanduser(folder))
    if not is_artifact(folder):
        problem = f"it has no {MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
        raise QCompileError(f"{folder} is not a qcompile artifact: {problem}. Give a folder that save() wrote.")
    try:
        return _read(folder)
    except Malformed as error:
        raise QCompileError(f"The artifact {folder} is damaged. {error}. Copy it or quantize it again.") from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    with within(name):
        try:
            yield
        except OSError as error:
            raise Malformed(f"it cannot be read ({error.strerror or error})") from None


def _read(folder: Path) -> tuple[Program | SplitModel, Assets]:
    def checked(file: FileRecord) -> Shard | bytes:
        with _reading(file.name):
            file.check(path := locate(folder, file.name))
            return Shard(path) if is_shard(file.name) else read_small(path)

    with _reading(MANIFEST):
        manifest = read_manifest(locate(folder, MANIFEST))
        listed = [file for file in manifest.files if file.name != CARD]  # which is the user's to edit
        names = [file.name for file in listed]
        if ARCHIVE in names:
            raise QCompileError(
                f"{folder} is an ahead-of-time package, not an artifact. Give the artifact that it was exported from, "
                "or open it in Python with qcompile.load and allow_native_code=True."
            )
        is_assembly = manifest.version > 1 and _SPLIT_MODEL in names
        if missing := {_SPLIT_MODEL if is_assembly else _GRAPH, *_OWN}.difference(names):
            raise Malformed(f"it does not list {min(missing)}")
        if sum(file.bytes for file in manifest.files if not is_shard(file.name)) > _MAX_COMPANION_BYTES:
            raise Malformed(f"the files besides the weights are over the limit of {_MAX_COMPANION_BYTES:,} bytes")
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # hashing releases the GIL
        contents = dict(zip(names, pool.map(checked, listed), strict=True))
    shards = {name: content for name, content in contents.items() if isinstance(content, Shard)}
    files = {name: content for name, content in contents.items() if isinstance(content, bytes)}

    with within(_CONSTANTS):
        constants = read_constants(records.decode(records.parse(files.pop(_CONSTANTS)), ConstantsRecord), shards)
    with within(name := _SPLIT_MODEL if is_assembly else _GRAPH):
        data = records.parse(files.pop(name))
        program: Program | SplitModel
        if is_assembly:
            program = decode_split_model(records.decode(data, SplitModelRecord), constants)
        else:
            program = decode_graph(records.decode(data, GraphRecord), constants)
    with within(_REPORT):
        program = replace(program, report=records.decode(records.parse(files.pop(_REPORT)), Report, skip_unknown=True))
    if isinstance(program, Program):
        program.basis_changes.update(program.report.rotations)
    if _SOURCE_CONFIG in files:
        files[_CONFIG] = files.pop(_SOURCE_CONFIG)
    if not any(map(is_tokenizer_file, files)):  # `save_pretrained` leaves these out of the manifest
        files |= tokenizer_files(folder)
    for file in (file for file in manifest.files if file.name == CARD):
        with _reading(CARD):  # a link could lead to any file, which an export would then publish
            if (card := locate(folder, CARD)).is_file() and (not card.is_symlink() or file.is_intact(card)):
                files[CARD] = read_small(card)
    return program, Assets(files, manifest.source, read_carried(shards))
