"""Read and write the bases of the weights: their steps in `constants.json`, and the steps' tensors in one shard."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from msgspec import field
from torch import Tensor

from qcompile.formats.artifact.records import Malformed, Record, shown
from qcompile.formats.artifact.shards import Shard, cpu_copy
from qcompile.formats.artifact.vocabulary import lookup
from qcompile.ir.basis import Basis, BasisStep, Kind

BASES = "bases.safetensors"

_FLOATS = (torch.bfloat16, torch.float32)


class StepRecord(Record, frozen=True):  # type: ignore[misc]
    kind: str
    operand: str | int  # a tensor's key, or a Hadamard's block
    index: str | None = None


class BasisRecord(Record):
    inputs: list[int] = field(default_factory=list)  # positions among the steps
    outputs: list[int] = field(default_factory=list)
    transposed: bool = False


class BasisWriter:
    """Collects the steps of many weights. Equal steps and equal tensors are stored once."""

    def __init__(self) -> None:
        self.steps: dict[StepRecord, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[Tensor, str] = {}

    def record(self, basis: Basis) -> BasisRecord:
        inputs, outputs = ([self._number(step) for step in steps] for steps in (basis.inputs, basis.outputs))
        return BasisRecord(inputs, outputs, basis.is_transposed)

    def _number(self, step: BasisStep) -> int:
        operand = self._key(step.operand) if isinstance(step.operand, Tensor) else step.operand
        record = StepRecord(step.kind.value, operand, None if step.index is None else self._key(step.index))
        return self.steps.setdefault(record, len(self.steps))

    def _key(self, tensor: Tensor) -> str:
        if tensor not in self._keys:
            stored = cpu_copy(tensor, _narrowest(tensor))
            content = repr((stored.dtype, *stored.shape)).encode() + stored.view(-1).view(torch.uint8).numpy().tobytes()
            self._keys[tensor] = key = hashlib.sha256(content).hexdigest()[:16]
            self.tensors[key] = stored
        return self._keys[tensor]


def _narrowest(tensor: Tensor) -> torch.dtype:
    """The least type that holds an index, or that holds floats as well as float32 does."""
    if not tensor.is_floating_point():
        return torch.int16 if tensor.max() < 2**15 else torch.int32
    return torch.bfloat16 if torch.equal(tensor.float(), tensor.bfloat16().float()) else torch.float32


def read_steps(records: Sequence[StepRecord], shards: Mapping[str, Shard]) -> list[BasisStep]:
    values: dict[str, Tensor] = {}

    def tensor(key: object, *, is_index: bool) -> Tensor:
        if BASES not in shards or not isinstance(key, str):
            raise Malformed(f"a step of a basis has no tensor {shown(key)}")
        if shards[BASES].type_of(key).dtype not in ((torch.int16, torch.int32) if is_index else _FLOATS):
            raise Malformed(f"the tensor {shown(key)} in {BASES} has the wrong dtype")
        if key not in values:
            values[key] = shards[BASES].read(key).to(torch.int64 if is_index else torch.float32)
        return values[key]

    steps = []
    for record in records:
        kind, given = lookup({kind.value: kind for kind in Kind}, record.kind, "kind of step"), record.operand
        if kind is Kind.HADAMARD and (isinstance(given, str) or given < 1 or given & (given - 1)):
            raise Malformed(f"a Hadamard step has a block of {shown(given)}, which is not a power of two")
        operand = given if kind is Kind.HADAMARD else tensor(given, is_index=kind is Kind.PERMUTE)
        steps.append(BasisStep(kind, operand, None if record.index is None else tensor(record.index, is_index=True)))
    return steps


def read_basis(record: BasisRecord, steps: Sequence[BasisStep]) -> Basis:
    for number in (number for number in record.inputs + record.outputs if not 0 <= number < len(steps)):
        raise Malformed(f"there is no step {number}")
    return Basis(tuple(steps[x] for x in record.inputs), tuple(steps[x] for x in record.outputs), record.transposed)
