"""Read and write `constants.json`, and the safetensors shards that it points into."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.artifact.bases import BASES, BasisRecord, BasisWriter, StepRecord, read_basis, read_steps
from qcompile.formats.artifact.records import Malformed, Record, shown, within
from qcompile.formats.artifact.shards import STORED_DTYPES, Shard, cpu_copy, fill_shards, save_shard
from qcompile.formats.artifact.types import SizeNames, TypeRecord, decode_type
from qcompile.ir.encodings import ENCODINGS, Encoding, EncodingError, PackedWeight
from qcompile.ir.program import Constant, TensorType
from qcompile.system.progress import track

SHARD_BYTES = 2**29  # saving holds one shard in memory

_CARRIED = "carried-"


class ConstantRecord(Record):
    type: TypeRecord
    file: str
    tensor: str | None = None
    packed: dict[str, int | str] | None = None  # "encoding", each setting's number, and each tensor's key
    basis: BasisRecord | None = None


class ConstantsRecord(Record):
    constants: list[ConstantRecord]
    steps: list[StepRecord] = msgspec.field(default_factory=list)  # of the constants' bases

    @property
    def files(self) -> set[str]:
        has_tensors = any(isinstance(step.operand, str) or step.index for step in self.steps)
        return {constant.file for constant in self.constants} | ({BASES} if has_tensors else set())


def is_shard(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name


def write_carried(tensors: Mapping[str, Constant], folder: Path) -> list[str]:
    """Write the tensors that no graph reads under their own names, and return the files' names."""
    shards = list(fill_shards(tensors.items(), SHARD_BYTES))
    files = [f"{_CARRIED}{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, shard in zip(files, shards, strict=True):
        if odd := [name for name, x in shard.items() if x.type.dtype not in STORED_DTYPES.values()]:
            raise Malformed(f"safetensors cannot hold the dtype of {odd[0]}")
        save_shard({name: cpu_copy(x.load(), x.type.dtype) for name, x in shard.items()}, folder / file)
    return files


def read_carried(shards: Mapping[str, Shard]) -> dict[str, Constant]:
    return {key: x for name, shard in shards.items() if name.startswith(_CARRIED) for key, x in shard.constants()}


def write_constants(constants: Mapping[Constant, str], folder: Path) -> ConstantsRecord:
    """Write the shards. Their names are not ones that transformers looks for, so it cannot mistake them for a model."""
    shards = list(fill_shards(enumerate(constants), SHARD_BYTES))
    records, keys, bases = list[ConstantRecord](), set[str](), BasisWriter()
    for number, shard in enumerate(track(shards, "Saving"), 1):
        file = f"weights-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, Tensor] = {}
        for position, constant in shard.items():
            stem = re.sub(r"[^A-Za-z0-9_.]", "_", constants[constant])[:200].lstrip("_")
            keys.add(key := stem if stem and stem not in keys else f"{stem}#{position}")
            with within(f"the constant {constants[constant]}"):
                records.append(_store(constant, key, file, tensors))
            records[-1].basis = bases.record(constant.basis) if constant.basis else None
        save_shard(tensors, folder / file)
    if bases.tensors:
        save_shard(bases.tensors, folder / BASES)
    return ConstantsRecord(records, list(bases.steps))


def _store(constant: Constant, key: str, file: str, tensors: dict[str, Tensor]) -> ConstantRecord:
    """Add a constant's value to `tensors`, and return its record."""
    value, type = constant.load(), SizeNames().record(constant.type)
    if isinstance(value, PackedWeight):
        keys = {part: f"{key}:{part}" for part in value.encoding.tensor_types()}
        tensors |= {keys[part]: cpu_copy(x, x.dtype) for part, x in value.tensors.items()}
        packed: dict[str, int | str] = {"encoding": value.encoding.name, **value.encoding.settings, **keys}
        return ConstantRecord(type, file, packed=packed)
    if constant.type.dtype not in STORED_DTYPES.values():
        raise Malformed(f"safetensors cannot hold its dtype, {type.dtype}")
    tensors[key] = stored = cpu_copy(value, constant.type.dtype)
    if stored.dtype != value.dtype and stored.isinf().sum() > value.isinf().sum().cpu():
        raise Malformed(f"it has a value too large for {type.dtype}")
    return ConstantRecord(type, file, tensor=key)


def read_constants(record: ConstantsRecord, shards: Mapping[str, Shard]) -> list[Constant]:
    """Make constants that read their value on demand. Only bases and encodings' shared tensors are read now."""
    constants, steps = [], read_steps(record.steps, shards)
    for number, entry in enumerate(record.constants):
        with within(f"constant {number}"):
            if entry.file not in shards:
                raise Malformed(f"{shown(entry.file)} is not one of the artifact's shards")
            basis = read_basis(entry.basis, steps) if entry.basis else None
            constants.append(replace(_constant(entry, shards[entry.file]), basis=basis))
    return constants


def _constant(record: ConstantRecord, shard: Shard) -> Constant:
    type, key, packed = decode_type(record.type), record.tensor, record.packed
    if key is not None and packed is None:
        shard.expect(key, type)
        return Constant(type, lambda: shard.read(key))
    if key is not None or packed is None:
        raise Malformed("it must be either a tensor or a packed weight")
    settings = {field: value for field, value in packed.items() if isinstance(value, int)}
    keys = {field: value for field, value in packed.items() if isinstance(value, str)}
    name = keys.pop("encoding", "table" if "table" in keys else "int")  # older artifacts have these two, unnamed
    encoding = _encoding(name, settings, keys, type, shard)
    if encoding.shared:
        return Constant(type, lambda: PackedWeight(encoding, _Unread(shard, keys)), encoding)
    return Constant(type, lambda: PackedWeight(encoding, {part: shard.read(x) for part, x in keys.items()}), encoding)


class _Unread(Mapping[str, Tensor]):
    """A weight's tensors. Each is read when it is first used, since some users want only the shared ones."""

    def __init__(self, shard: Shard, keys: Mapping[str, str]) -> None:
        self._keys, self._read = keys, cache(shard.read)

    def __getitem__(self, part: str) -> Tensor:
        return self._read(self._keys[part])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _encoding(name: str, settings: dict[str, int], keys: dict[str, str], type: TensorType, shard: Shard) -> Encoding:
    """Rebuild a weight's encoding, and check every tensor against it, since native kernels index them on trust."""
    if (kind := ENCODINGS.get(name)) is None:
        raise QCompileError(
            f"The artifact {shard.path.parent} has a weight in the encoding {shown(name)}, and this qcompile knows "
            f"only {', '.join(map(repr, sorted(ENCODINGS)))}. Upgrade qcompile, or first import the module "
            "that defines it."
        )
    is_matrix = len(type.shape) == 2 and all(isinstance(size, int) and size > 0 for size in type.shape)
    if not (is_matrix and type.dtype.is_floating_point):
        raise Malformed(f"a packed weight cannot be {type}")
    if settings.keys() != set(kind.setting_names) or not keys.keys() >= set(kind.shared):
        raise Malformed(f"the encoding {name!r} has the fields {list(kind.setting_names + kind.shared)}")
    dtypes = {part: shard.type_of(key).dtype for part, key in keys.items()}
    rows, columns = type.shape
    try:
        encoding = kind.from_stored(rows, columns, settings, dtypes, {x: shard.read(keys[x]) for x in kind.shared})
    except EncodingError as error:
        raise Malformed(str(error)) from None
    if keys.keys() != (types := encoding.tensor_types()).keys():
        raise Malformed(f"its tensors are not {', '.join(types)}")
    for part, key in keys.items():
        shard.expect(key, TensorType(*types[part]))
    return encoding
