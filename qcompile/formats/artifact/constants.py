"""`constants.json` and the safetensors shards that it points into."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from qcompile.formats.artifact.records import Malformed, Record, shown, within
from qcompile.formats.artifact.shards import STORED_DTYPES, Shard, cpu_copy, fill_shards, save_shard
from qcompile.formats.artifact.types import SizeNames, TypeRecord, decode_type
from qcompile.ir.packed import PackedWeight, WeightFormat, Zero, packed_bytes
from qcompile.ir.program import Constant, TensorType
from qcompile.system.progress import track

SHARD_BYTES = 2**29  # saving holds one shard in memory

_CARRIED = "carried-"


class PackedRecord(Record):
    bits: int
    group_size: int
    codes: str
    scales: str
    zeros: str | None = None
    table: str | None = None


class ConstantRecord(Record):
    type: TypeRecord
    file: str
    tensor: str | None = None
    packed: PackedRecord | None = None


class ConstantsRecord(Record):
    constants: list[ConstantRecord]


def is_shard(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name


def write_carried(tensors: Mapping[str, Constant], folder: Path) -> list[str]:
    """Write the tensors that no graph reads under their own names, and give the files."""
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
    records, keys = list[ConstantRecord](), set[str]()
    for number, shard in enumerate(track(shards, "Saving"), 1):
        file = f"weights-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, Tensor] = {}
        for position, constant in shard.items():
            stem = re.sub(r"[^A-Za-z0-9_.]", "_", constants[constant])[:200].lstrip("_")
            keys.add(key := stem if stem and stem not in keys else f"{stem}#{position}")
            with within(f"the constant {constants[constant]}"):
                records.append(_store(constant, key, file, tensors))
        save_shard(tensors, folder / file)
    return ConstantsRecord(records)


def _store(constant: Constant, key: str, file: str, tensors: dict[str, Tensor]) -> ConstantRecord:
    """Add a constant's value to `tensors`."""
    value, type = constant.load(), SizeNames().record(constant.type)
    if isinstance(value, PackedWeight):
        parts = value.parts()
        tensors |= {f"{key}:{part}": cpu_copy(x, x.dtype) for part, x in parts.items()}
        packed = PackedRecord(value.bits, value.group_size, **{part: f"{key}:{part}" for part in parts})
        return ConstantRecord(type, file, packed=packed)
    if constant.type.dtype not in STORED_DTYPES.values():
        raise Malformed(f"safetensors cannot hold its dtype, {type.dtype}")
    tensors[key] = stored = cpu_copy(value, constant.type.dtype)
    if stored.dtype != value.dtype and stored.isinf().sum() > value.isinf().sum().cpu():
        raise Malformed(f"it has a value too large for {type.dtype}")
    return ConstantRecord(type, file, tensor=key)


def read_constants(record: ConstantsRecord, shards: Mapping[str, Shard]) -> list[Constant]:
    """Constants that read their value each time that it is asked for. Only the shards' headers are read here."""
    constants = []
    for number, entry in enumerate(record.constants):
        with within(f"constant {number}"):
            if entry.file not in shards:
                raise Malformed(f"{shown(entry.file)} is not one of the artifact's shards")
            constants.append(_constant(entry, shards[entry.file]))
    return constants


def _constant(record: ConstantRecord, shard: Shard) -> Constant:
    type, key, packed = decode_type(record.type), record.tensor, record.packed
    if key is not None and packed is None:
        shard.expect(key, type)
        return Constant(type, lambda: shard.read(key))
    if key is not None or packed is None:
        raise Malformed("it must be either a tensor or a packed weight")
    format = _format(packed, type, shard)

    def load() -> PackedWeight:
        keys = (packed.codes, packed.scales, packed.zeros, packed.table)
        tensors = [None if key is None else shard.read(key) for key in keys]
        return PackedWeight.from_tensors(tensors, format.bits, format.group_size, format.columns)

    return Constant(type, load, format)


def _format(packed: PackedRecord, type: TensorType, shard: Shard) -> WeightFormat:
    """Native kernels index these tensors by the format alone, so every shape is held to it."""
    if len(type.shape) != 2 or not all(isinstance(size, int) and size > 0 for size in type.shape):
        raise Malformed(f"a packed weight cannot be {type}")
    rows, columns = type.shape
    if not (1 <= packed.bits <= 8 and 1 <= packed.group_size <= columns and type.dtype.is_floating_point):
        raise Malformed(f"a weight of {type} cannot have {packed.bits} bits in groups of {packed.group_size}")
    scale_dtype = shard.type_of(packed.scales).dtype
    if scale_dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise Malformed(f"scales cannot be {scale_dtype}")
    groups = -(-columns // packed.group_size)
    shard.expect(packed.codes, TensorType((rows, packed_bytes(columns, packed.bits)), torch.uint8))
    shard.expect(packed.scales, scales := TensorType((rows, groups), scale_dtype))
    zero = Zero.IMPLIED
    if packed.zeros is not None:
        zero = Zero.INTEGER if shard.type_of(packed.zeros).dtype == torch.uint8 else Zero.FLOAT
        codes = TensorType((rows, packed_bytes(groups, packed.bits)), torch.uint8)
        shard.expect(packed.zeros, codes if zero is Zero.INTEGER else scales)
    if packed.table is not None:
        shard.expect(packed.table, TensorType((2**packed.bits,), torch.float32))
    return WeightFormat(rows, columns, packed.bits, packed.group_size, zero, scale_dtype, packed.table is not None)
