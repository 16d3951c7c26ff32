"""`constants.json` and the safetensors shards that it points into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.artifact.records import Malformed, shown, within
from qcompile.formats.artifact.types import SizeNames, TypeRecord, decode_type
from qcompile.formats.artifact.vocabulary import lookup
from qcompile.ir.packed import PackedWeight, WeightFormat, Zero, packed_bytes
from qcompile.ir.program import Constant, TensorType
from qcompile.system.progress import track

SHARD_BYTES = 2**29  # saving holds one shard in memory

_CARRIED = "carried-"
_STORED = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class PackedRecord:
    bits: int
    group_size: int
    codes: str
    scales: str
    zeros: str | None = None
    table: str | None = None


@dataclass(frozen=True)
class ConstantRecord:
    type: TypeRecord
    file: str
    tensor: str | None = None
    packed: PackedRecord | None = None


@dataclass(frozen=True)
class ConstantsRecord:
    constants: list[ConstantRecord]


def is_shard(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name


def write_carried(tensors: Mapping[str, Constant], folder: Path) -> list[str]:
    """Write the tensors that no graph reads under their own names, and give the files."""
    names = {Constant(x.type, x.load): name for name, x in tensors.items()}  # one object may have several names
    shards = _shards(list(names))
    files = [f"{_CARRIED}{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, shard in zip(files, shards, strict=True):
        if odd := [names[x] for x in shard if x.type.dtype not in _STORED.values()]:
            raise Malformed(f"safetensors cannot hold the dtype of {odd[0]}")
        _save({names[x]: _own_copy(x.load(), x.type.dtype) for x in shard}, folder / file)
    return files


def read_carried(shards: Mapping[str, "Shard"]) -> dict[str, Constant]:
    return {key: x for name, shard in shards.items() if name.startswith(_CARRIED) for key, x in shard.constants()}


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private, whatever the umask


def write_constants(constants: Mapping[Constant, str], folder: Path) -> ConstantsRecord:
    """Write the shards. Their names are not ones that transformers looks for, so it cannot mistake them for a model."""
    shards = _shards(list(constants))
    records, keys = list[ConstantRecord](), set[str]()
    for number, shard in enumerate(track(shards, "Saving"), 1):
        file = f"weights-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, Tensor] = {}
        for constant in shard:
            stem = re.sub(r"[^A-Za-z0-9_.]", "_", constants[constant])[:200].lstrip("_")
            keys.add(key := stem if stem and stem not in keys else f"{stem}#{len(records)}")
            with within(f"the constant {constants[constant]}"):
                records.append(_store(constant, key, file, tensors))
        _save(tensors, folder / file)
    return ConstantsRecord(records)


def _shards(constants: Sequence[Constant]) -> list[list[Constant]]:
    shards: list[list[Constant]] = []
    room = 0
    for constant in constants:
        if not shards or constant.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(constant)
        room -= constant.nbytes
    return shards


def _store(constant: Constant, key: str, file: str, tensors: dict[str, Tensor]) -> ConstantRecord:
    """Add a constant's value to `tensors`."""
    value, type = constant.load(), SizeNames().record(constant.type)
    if isinstance(value, PackedWeight):
        parts = value.parts()
        tensors |= {f"{key}:{part}": _own_copy(x, x.dtype) for part, x in parts.items()}
        packed = PackedRecord(value.bits, value.group_size, **{part: f"{key}:{part}" for part in parts})
        return ConstantRecord(type, file, packed=packed)
    if constant.type.dtype not in _STORED.values():
        raise Malformed(f"safetensors cannot hold its dtype, {type.dtype}")
    tensors[key] = stored = _own_copy(value, constant.type.dtype)
    if stored.dtype != value.dtype and stored.isinf().sum() > value.isinf().sum().cpu():
        raise Malformed(f"it has a value too large for {type.dtype}")
    return ConstantRecord(type, file, tensor=key)


def _own_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """safetensors takes only tensors that are contiguous and share no memory."""
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor.detach())


class Shard:
    """An open shard. It is read, not mapped, so nothing of it is resident but the tensors that are in use.

    It stays readable if its file is deleted or replaced, as by saving a loaded model over its own folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file: Any = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise Malformed(f"it is not a safetensors file ({error!s:.200})") from None
        self.keys = frozenset(self._file.keys())

    def type_of(self, key: str) -> TensorType:
        if key not in self.keys:
            raise Malformed(f"{self.path.name} has no tensor {shown(key)}")
        view = self._file.get_slice(key)
        return TensorType(tuple(view.get_shape()), lookup(_STORED, view.get_dtype(), "stored dtype"))

    def constants(self) -> list[tuple[str, Constant]]:
        return [(key, Constant(self.type_of(key), partial(self.read, key))) for key in sorted(self.keys)]

    def expect(self, key: str, type: TensorType) -> None:
        if (found := self.type_of(key)) != type:
            raise Malformed(f"the tensor {shown(key)} in {self.path.name} is {found}, not {type}")

    def read(self, key: str) -> Tensor:
        try:
            return self._file.get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise QCompileError(f"{self.path} has changed since it was loaded ({error}). Load it again.") from error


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
