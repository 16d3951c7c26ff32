"""Save and load the artifact, a compiled model as a folder of data. `docs/artifact.md` specifies it."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from qcompile.errors import QCompileError, warn
from qcompile.formats import MODEL_TYPE
from qcompile.formats.artifact import records
from qcompile.formats.artifact.adapters import ADAPTERS, AdaptersRecord, read_adapters, write_adapters
from qcompile.formats.artifact.constants import (
    ConstantsRecord,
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
    MAX_FILE_BYTES,
    FileRecord,
    check_names,
    read_manifest,
    read_small,
    write_manifest,
)
from qcompile.formats.artifact.records import Malformed, within
from qcompile.formats.artifact.shards import Shard
from qcompile.formats.artifact.split_model import SplitModelRecord, decode_split_model, encode_split_model
from qcompile.formats.assets import CARD, MODULES, Assets, is_tokenizer_file, sentence_files, tokenizer_files
from qcompile.ir.program import SCALING, Constant, Program
from qcompile.ir.split_model import SplitModel
from qcompile.report import Report, some
from qcompile.system.background import CHUNK
from qcompile.system.threads import core_count

__all__ = ["MANIFEST", "OWN_NAMES", "SOURCE_CONFIG", "check_destination", "is_artifact", "load", "save"]

_GRAPH, _SPLIT_MODEL = "graph.json", "assembly.json"  # an artifact has one of these
_CONSTANTS, _REPORT = _OWN = "constants.json", "report.json"
_CONFIG, SOURCE_CONFIG = "config.json", "source_config.json"
_TOKENIZER_STATE = "tokenizer_state.json"
OWN_NAMES = (MANIFEST, _GRAPH, _SPLIT_MODEL, *_OWN, SOURCE_CONFIG, ADAPTERS, _TOKENIZER_STATE)
_MAX_SMALL_FILES_BYTES = 2**28  # of all the files besides the shards


def save(program: Program | SplitModel, assets: Assets, folder: str | os.PathLike) -> None:
    """Write an artifact atomically: if this is interrupted, `folder` holds either the old one or the new one."""
    from qcompile.formats.quick_tokenizer import tokenizer_state

    check_destination(folder)
    folder = Path(os.path.expanduser(folder))
    source = assets.files
    if _CONFIG in assets.files:  # the new model type makes transformers' auto classes load it through qcompile
        own = json.dumps({"model_type": MODEL_TYPE} | ({"architectures": [x]} if (x := assets.model_class) else {}))
        assets = assets.updated({SOURCE_CONFIG: assets.files[_CONFIG], _CONFIG: f"{own}\n".encode()})
    try:
        name, graph = _encode_program(program)
        check_names([MANIFEST, name, *_OWN, *assets.files])
        with replacing(folder) as staging:
            assets = _without_users_files(assets, folder)
            constants = write_constants(program.constants(), staging)
            (staging / name).write_bytes(graph)
            (staging / _CONSTANTS).write_bytes(records.encode(constants))
            (staging / _REPORT).write_bytes(program.report.to_json().encode())
            assets.write(staging)
            names = {name, *_OWN, *assets.files, *constants.files}
            state = tokenizer_state(replace(assets, files={x: source[x] for x in source.keys() & assets.files}))
            if state and len(state) <= MAX_FILE_BYTES:
                (staging / _TOKENIZER_STATE).write_bytes(state)
                names.add(_TOKENIZER_STATE)
            names.update(write_carried(assets.tensors, staging))
            if assets.adapters.loaded:
                (staging / ADAPTERS).write_bytes(records.encode(adapters := write_adapters(assets.adapters, staging)))
                names.update((ADAPTERS, *adapters.files.values()))
            write_manifest(staging, names, **assets.origin)
            _read(staging)  # so that an artifact that cannot be loaded never replaces a good one
    except Malformed as error:
        remedy = "It still runs in this process; docs/artifact.md says what an artifact can hold"
        raise QCompileError(f"This model cannot be saved: {error}. {remedy}.") from None
    except (OSError, SafetensorError) as error:
        raise QCompileError(f"Cannot save to {folder}: {error}. Put that right, or pick another folder.") from error


def _without_users_files(assets: Assets, folder: Path) -> Assets:
    """Drop the assets that would overwrite a file that the user has put in the folder, such as a licence."""
    needed = (_CONFIG, SOURCE_CONFIG, "generation_config.json")
    theirs = users_files(folder, [name for name in assets.files if name not in needed and not is_tokenizer_file(name)])
    paths = {name: folder / name for name in theirs}
    if lost := [name for name, x in paths.items() if not x.is_file() or x.read_bytes() != assets.files[name]]:
        warn(f"{folder} keeps its own version of {some('file', lost)}, and the model's is left out.")
    return replace(assets, files={name: x for name, x in assets.files.items() if name not in theirs})


def _encode_program(model: Program | SplitModel) -> tuple[str, bytes]:
    """The name and the content of the file that holds the model's graphs."""
    numbers = {constant: number for number, constant in enumerate(model.constants())}
    if isinstance(model, SplitModel):
        return _SPLIT_MODEL, records.encode(encode_split_model(model, numbers))
    return _GRAPH, records.encode(encode_graph(model, numbers))


def _decode_program(name: str, content: bytes, constants: list[Constant], report: Report) -> Program | SplitModel:
    if name == _SPLIT_MODEL:
        return replace(decode_split_model(records.decode(content, SplitModelRecord), constants), report=report)
    record = records.decode(content, GraphRecord)
    if record.basis_changes is None:
        # An older artifact counts them only in its report. A split model's report has just the totals of all its
        # parts, so those start from none. That is safe: only R1 matters after loading, and no part is given R1.
        record.basis_changes = +Counter({**report.rotations, SCALING: report.scaled_spaces})
    return replace(decode_graph(record, constants), report=report)


def load(folder: str | os.PathLike) -> tuple[Program | SplitModel, Assets]:
    """Check every file and read the graph. A constant's value is read when it is asked for, and is not kept."""
    folder = Path(os.path.expanduser(folder))
    if not is_artifact(folder):
        problem = f"it has no {MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
        raise QCompileError(f"{folder} is not a qcompile artifact: {problem}. Give a folder that save() wrote.")
    with _as_damage(folder):
        return _read(folder)


@contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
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
    def check_again(file: FileRecord, path: Path) -> None:
        with _as_damage(folder), _reading(file.name):
            file.check(path)

    def checked(file: FileRecord) -> Shard | bytes:
        with _reading(file.name):
            check_rest = None if file.check(path := locate(folder, file.name)) else partial(check_again, file, path)
            return Shard(path, check_rest) if is_shard(file.name) else read_small(path)

    with _reading(MANIFEST):
        manifest = read_manifest(locate(folder, MANIFEST))
        listed = [file for file in manifest.files if file.name != CARD]  # the user may edit the model card
        names = [file.name for file in listed]
        if ARCHIVE in names:
            raise QCompileError(
                f"{folder} is an ahead-of-time package, not an artifact. Give the artifact that it was exported from, "
                "or open it in Python with qcompile.load and allow_native_code=True."
            )
        graph_file = _SPLIT_MODEL if manifest.version > 1 and _SPLIT_MODEL in names else _GRAPH
        if missing := {graph_file, *_OWN}.difference(names):
            raise Malformed(f"it does not list {min(missing)}")
        if sum(file.bytes for file in manifest.files if not is_shard(file.name)) > _MAX_SMALL_FILES_BYTES:
            raise Malformed(f"the files besides the weights are over the limit of {_MAX_SMALL_FILES_BYTES:,} bytes")
    with ThreadPoolExecutor(min(8, core_count())) as pool:  # hashing releases the GIL
        large = {file.name: pool.submit(checked, file) for file in listed if file.bytes > CHUNK}
        contents = {x.name: large[x.name].result() if x.name in large else checked(x) for x in listed}
    shards = {name: content for name, content in contents.items() if isinstance(content, Shard)}
    files = {name: content for name, content in contents.items() if isinstance(content, bytes)}

    with within(_CONSTANTS):
        constants = read_constants(records.decode(files.pop(_CONSTANTS), ConstantsRecord), shards)
    with within(_REPORT):
        report = records.decode(files.pop(_REPORT), Report)
    with within(graph_file):
        program = _decode_program(graph_file, files.pop(graph_file), constants, report)
    classes = Assets(files).json(_CONFIG).get("architectures") if SOURCE_CONFIG in files else None
    if SOURCE_CONFIG in files:
        files[_CONFIG] = files.pop(SOURCE_CONFIG)
    if MODULES not in files and (folder / MODULES).is_file():  # as `save_pretrained` leaves them
        files |= sentence_files(folder)
    with within(ADAPTERS):
        adapters = read_adapters(records.decode(files.pop(ADAPTERS, b'{"files": {}}'), AdaptersRecord), shards)
    if not any(map(is_tokenizer_file, files)):  # `save_pretrained` leaves these out of the manifest
        files |= tokenizer_files(folder)
    for file in (file for file in manifest.files if file.name == CARD):
        with _reading(CARD):  # a link could lead to any file, which an export would then publish
            if (card := locate(folder, CARD)).is_file() and (not card.is_symlink() or file.is_intact(card)):
                files[CARD] = read_small(card)
    model_class = str(classes[0]) if classes and isinstance(classes, list) else None
    own = {"checksum": manifest.sha256, "tokenizer_state": files.pop(_TOKENIZER_STATE, None), **manifest.origin}
    return program, Assets(files, tensors=read_carried(shards), model_class=model_class, adapters=adapters, **own)
