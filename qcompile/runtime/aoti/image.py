"""The image: one file with a model's packed weights, and the native structures that point to them.

Those structures are the ones that run in process, byte for byte. Only their pointers change, to offsets that
native/ops.cpp fills in again.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qcompile.codegen.cpu.layout import FLOAT_TYPES
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, RowSpec
from qcompile.runtime.cpu.assembler import Rows
from qcompile.runtime.cpu.instructions import BLOCK, Code
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.plan import Plan
from qcompile.runtime.cpu.session import CHUNK_ROWS
from qcompile.runtime.kernel_call import KernelCall
from qcompile.runtime.session import Step

_ALIGNMENT = 64
_TABLE_ROWS = 4096  # worked out at a time


class Call(NamedTuple):
    """A kernel call of the forward graph."""

    layer: int  # where its `Layer` is
    code: Code
    inputs: int
    outputs: int


class Holds(IntEnum):
    LAST_ROWS = 0
    ALL_ROWS = 1
    CONSTANT = 2
    TABLE = 3


class Storage(NamedTuple):
    """One of the step's buffers. Only a constant or a table has an offset."""

    holds: Holds
    offset: int
    width: int


class StoredPlan(NamedTuple):
    """The numbers of a `Plan`, and those that a `NativeSession` takes from its step."""

    instructions: int = 0  # where they are
    instruction_count: int = 0
    tail: int = 0
    logits: int = 0
    page_bytes: int = 0
    cache_type: int = 0
    key_heads: int = 0
    tokens: int = 0
    positions: int = 0  # that the tables have rows for
    chunk_rows: int = 0


@dataclass(frozen=True)
class NativeStep:
    step: Step
    plan: Plan
    positions: int


@dataclass
class Image:
    """Where everything is in the file."""

    specs: list[KernelSpec] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    data_pointers: list[tuple[int, int]] = field(default_factory=list)  # where each is, and its target's offset
    kernel_pointers: list[tuple[int, int]] = field(default_factory=list)  # where each is, and its index in `specs`
    buffers: list[Storage] = field(default_factory=list)
    plan: StoredPlan = field(default_factory=StoredPlan)
    page_bytes: int = 0  # of the KV cache, for one sequence
    resident_bytes: int = 0  # read into memory. The rest are tables, of which only the rows in use are ever touched.
    bytes: int = 0


def output_width(spec: KernelSpec) -> int:
    if isinstance(spec, LinearSpec):
        return spec.outputs
    return spec.width if isinstance(spec, RowSpec) else spec.weight.columns


def write_image(path: Path, calls: Sequence[KernelCall], step: NativeStep | None) -> Image:
    with path.open("wb") as file:
        writer = _Writer(file)
        for call in calls:
            writer.add_call(call)
        if step:
            writer.add_step(step)
        else:
            writer.end_resident()
        writer.image.bytes = file.tell()
    return writer.image


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.image = file, Image()
        self._offsets: dict[int, int] = {}  # by address in this process
        self._kernels: dict[int, int] = {}  # likewise

    def add_call(self, call: KernelCall) -> None:
        assert isinstance(call.kernel, CppKernel)
        spec, operands = call.spec, call.operands()
        if call.kernel.descriptor not in self._kernels:
            self._kernels[call.kernel.descriptor] = len(self.image.specs)
            self.image.specs.append(spec)
        for tensor in (*operands.weight, *operands[1:]):
            if tensor is not None:
                self._add_array(tensor.detach().numpy())
        code = {LinearSpec: Code.LINEAR, RowSpec: Code.TRANSFORM, EmbeddingSpec: Code.EMBED}[type(spec)]
        inputs = spec.width if isinstance(spec, RowSpec) else spec.weight.columns
        self.image.calls.append(
            Call(self._add_structure(call.kernel.layer(operands)), code, inputs, output_width(spec))
        )

    def add_step(self, native: NativeStep) -> None:
        step, plan = native.step, native.plan
        for held in plan.held:
            if isinstance(held, np.ndarray):
                self._add_array(held)
        self.image.plan = StoredPlan(
            instructions=self._add_structure(plan.instructions),
            instruction_count=len(plan.instructions),
            tail=plan.tail,
            logits=plan.logits,
            page_bytes=plan.page_bytes,
            cache_type=list(FLOAT_TYPES).index(step.cache_dtype),
            key_heads=max(layer.kv_heads for layer in step.layers),
            tokens=plan.tokens,
            positions=native.positions,
            chunk_rows=CHUNK_ROWS,
        )
        # Besides keys and values, a flag for each slot and room for `Progress`.
        self.image.page_bytes = plan.page_bytes + BLOCK + _ALIGNMENT
        self.end_resident()
        for storage in plan.buffers:
            if isinstance(storage, Rows):
                self.image.buffers.append(
                    Storage(Holds.ALL_ROWS if storage.tall else Holds.LAST_ROWS, 0, storage.width)
                )
            elif isinstance(storage, Tensor):
                self.image.buffers.append(Storage(Holds.CONSTANT, self._append(storage.numpy().tobytes()), 0))
            else:
                self._add_table(native, storage)

    def end_resident(self) -> None:
        self.image.resident_bytes = self._append(bytes(_ALIGNMENT)) + _ALIGNMENT

    @torch.no_grad()
    def _add_table(self, native: NativeStep, node: Node) -> None:
        """Worked out by torch, as in process. Inductor's sines would differ in their last bit, and so the tokens."""
        start = self._append(b"")
        for first in range(0, native.positions, _TABLE_ROWS):
            rows = native.plan.tabulate(node, range(native.positions)[first : first + _TABLE_ROWS])
            self._file.write(rows.numpy().data)
        self.image.buffers.append(Storage(Holds.TABLE, start, rows.shape[1]))

    def _add_array(self, array: np.ndarray) -> None:
        if array.ctypes.data not in self._offsets:
            self._offsets[array.ctypes.data] = self._append(array.data)

    def _add_structure(self, structure: Any) -> int:
        content, start = bytearray(structure), self._append(b"")
        for at in _pointer_offsets(type(structure)):
            pointer = ctypes.c_void_p.from_buffer(content, at)
            if pointer.value in self._kernels:
                self.image.kernel_pointers.append((start + at, self._kernels[pointer.value]))
            elif pointer.value:
                self.image.data_pointers.append((start + at, self._offsets[pointer.value]))
            pointer.value = None
        return self._append(content)

    def _append(self, content: bytes | bytearray | memoryview) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start = self._file.tell()
        self._file.write(content)
        return start


def _pointer_offsets(kind: Any, start: int = 0) -> Iterator[int]:
    if kind is ctypes.c_void_p:
        yield start
    elif issubclass(kind, ctypes.Array):
        for index in range(kind._length_):
            yield from _pointer_offsets(kind._type_, start + index * ctypes.sizeof(kind._type_))
    elif issubclass(kind, ctypes.Structure):
        for name, member, *_ in kind._fields_:
            yield from _pointer_offsets(member, start + getattr(kind, name).offset)
