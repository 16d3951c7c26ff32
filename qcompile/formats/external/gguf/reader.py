"""Open a GGUF file as a program. Its codes are kept as they are, and read on demand."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch

from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets, json_bytes
from qcompile.formats.external.gguf.configs import recognize
from qcompile.formats.external.gguf.families import STACKS
from qcompile.formats.external.gguf.file import GgufFile
from qcompile.formats.external.gguf.layout import HEAD, TABLE, Layout, layouts_of
from qcompile.formats.external.gguf.metadata import ARCH, Metadata, role_of
from qcompile.formats.external.gguf.parameters import Parameter, Piece
from qcompile.formats.external.gguf.rope import FACTOR_TENSORS
from qcompile.formats.external.gguf.sampling import generation_settings
from qcompile.formats.external.reading import finished, reading
from qcompile.formats.external.settings import UnsupportedError
from qcompile.formats.external.skeleton import Skeleton
from qcompile.ir.program import Program
from qcompile.report import some

_MOST_FACTORS = 2**12


def read(file: GgufFile, name: str | os.PathLike[str]) -> tuple[Program, Assets]:
    """Read the model in `file`, which error messages call `name`. The assets lack the tokenizer."""
    with reading(name):
        skeleton, parameters, unused = parameters_of(file)
        skeleton.prove()
        held = {name: next(x for x in names if x in parameters) for name, names in skeleton.aliases.items()}
        floats = {name: x.floats(skeleton.state[name].dtype) for name, x in parameters.items()}
        program, sites = skeleton.program({name: floats[holder] for name, holder in held.items()})
        layers = {name: layer for name, site in sites.items() if (layer := parameters[held[site.parameter]].layer)}
        for name, parameter in parameters.items():
            if problem := parameter.problem(name.removesuffix(".weight") in sites):
                program.report.skip(f"the file's types for {name}", problem)
        if skeleton.dtype == torch.float32 and (halves := _in_16_bits(file)):
            program.report.skip(f"the 16 bits of {some('tensor', halves)}", "the model's floats are held in float32")
        if unused:
            program.report.skip(some("tensor", unused), "left out: the model's class does not run them")
        return finished(program, "gguf", layers), _assets(file, skeleton)


def parameters_of(file: GgufFile) -> tuple[Skeleton, dict[str, Parameter], list[str]]:
    """Check a file against its own metadata. Return the model's class, its parameters, and the tensors left over."""
    family, config, metadata = recognize(metadata_of(file))
    if HEAD in metadata.shapes and family.head == "tied":
        raise QCompileError(f"it holds {HEAD}, and the head of {family.arch} is {TABLE}")
    skeleton = Skeleton(config, _dtype(file))
    layouts = layouts_of(family, skeleton.model, metadata.shapes)
    stored = {name: layout for name, layout in layouts.items() if layout.name != HEAD or HEAD in metadata.shapes}
    return skeleton, _matched(file, stored, metadata), [name for name in metadata.shapes if name in metadata.taken]


def metadata_of(file: GgufFile) -> Metadata:
    if not isinstance(arch := file.metadata.get(gguf.Keys.General.ARCHITECTURE), str):
        raise QCompileError(f"its metadata lacks {gguf.Keys.General.ARCHITECTURE}")
    for key in (key for key in file.metadata if ".hadamard." in key):
        raise UnsupportedError(f"it has {key!r:.80}, for a rotation that qcompile would not apply")
    start, shapes = f"{arch}.", {name: tensor.shape for name, tensor in file.tensors.items()}
    values = {ARCH + key.removeprefix(start): x for key, x in file.metadata.items() if key.startswith(start)}
    for name in FACTOR_TENSORS:
        if name in shapes and math.prod(shapes[name]) <= _MOST_FACTORS:
            values[name] = file.tensors[name].floats().flatten().tolist()
            del shapes[name]
    return Metadata(arch, shapes, values)


def _dtype(file: GgufFile) -> torch.dtype:
    """The type that most of the weights have. A quantized file's is float32, as its vectors' is."""
    counts = Counter[torch.dtype]()
    for tensor in file.tensors.values():
        counts[tensor.dtype] += math.prod(tensor.shape)
    is_float = not any(tensor.encoding for tensor in file.tensors.values())
    return counts.most_common(1)[0][0] if is_float else torch.float32


def _in_16_bits(file: GgufFile) -> list[str]:
    return [name for name, tensor in file.tensors.items() if tensor.dtype != torch.float32]


def _matched(file: GgufFile, layouts: Mapping[str, Layout], metadata: Metadata) -> dict[str, Parameter]:
    """Find each parameter's tensors, and refuse a file that lacks one, has another, or has one of the wrong shape."""
    try:
        parts = {name: layout.shapes() for name, layout in layouts.items()}
    except (RuntimeError, ZeroDivisionError) as error:
        raise QCompileError(f"the sizes in its metadata do not fit each other ({error!s:.200})") from error
    shapes = {name: shape for own in parts.values() for name, shape in own.items()}
    pieces = {name: Piece(name, file.tensors[name]) for name in metadata.shapes}
    for whole, names in _stacks(shapes, pieces).items():
        counts = [shapes[name][0] for name in names]
        _check_shape(stack := pieces.pop(whole), (sum(counts), *shapes[names[0]][1:]))
        for index, name in enumerate(names):
            pieces[name] = replace(stack, rows=slice(sum(counts[:index]), sum(counts[: index + 1])))
    if missing := [name for name in shapes if name not in pieces]:
        raise QCompileError(f"it lacks {some('tensor', missing)}")
    if extra := [name for name in pieces if name not in shapes and name not in metadata.taken]:
        raise UnsupportedError(f"it holds {some('tensor', extra):.400}, which qcompile has no place for")
    for name in (name for name in shapes if pieces[name].name == name):
        _check_shape(pieces[name], shapes[name])
    return {name: Parameter(layouts[name], {part: pieces[part] for part in own}) for name, own in parts.items()}


def _stacks(expected: Mapping[str, Any], held: Mapping[str, Any]) -> dict[str, list[str]]:
    """The tensors that hold several expected ones under each other, with those."""
    stacks = {}
    for name in (name for name in held if name not in expected):
        kind = role_of(name).partition(".")[0]
        parts = [name.replace(kind, part) for part in STACKS.get(kind, ())]
        if parts and all(part in expected and part not in held for part in parts):
            stacks[name] = parts
    return stacks


def _check_shape(piece: Piece, shape: tuple[int, ...]) -> None:
    found = piece.tensor.shape
    if [size for size in found if size != 1] != [size for size in shape if size != 1]:
        raise QCompileError(f"{piece.name} has shape {list(found)}, but its metadata implies {list(shape)}")


def _assets(file: GgufFile, skeleton: Skeleton) -> Assets:
    model = skeleton.model
    model.config.architectures, model.config.dtype = [type(model).__name__], skeleton.dtype
    generation = json_bytes(generation_settings(file.metadata))
    return Assets({"config.json": model.config.to_json_string().encode(), "generation_config.json": generation})
