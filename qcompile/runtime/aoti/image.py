"""The image: one file with a model's packed weights, and the native structures that point to them.

The structures are the ones that run in process, byte for byte. Only their pointers are left out: native/ops.cpp fills
them in again when it loads the file.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, RowSpec
from qcompile.runtime.cpu.instructions import Code, NativePlan
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.kernel_call import KernelCall

_ALIGNMENT = 64
_CODES = {LinearSpec: Code.LINEAR, RowSpec: Code.TRANSFORM, EmbeddingSpec: Code.EMBED}


@dataclass(frozen=True)
class Image:
    """Where everything is in the file, as offsets in bytes."""

    specs: list[KernelSpec]  # of the kernels that it points to
    calls: list[tuple[int, Code]]  # each kernel call of the forward graph: its `Layer`, and what kind it is
    plan: int  # the step's `NativePlan`, or -1
    data_pointers: list[tuple[int, int]]  # where each pointer is, and where its target is
    kernel_pointers: list[tuple[int, int]]  # where each pointer is, and its kernel's index in `specs`
    resident_bytes: int  # these are read into memory. The rest are tables, of which only the rows in use are touched.
    bytes: int


def write_image(path: Path, calls: Sequence[KernelCall], plan: NativePlan | None) -> Image:
    """Write the layers of the forward graph's `calls`, the step's `plan`, and all that they point to."""
    layers, specs = [], dict[int, KernelSpec]()
    with path.open("wb") as file:
        writer = _Writer(file)
        for call in calls:
            assert isinstance(call.kernel, CppKernel)
            specs[call.kernel.descriptor] = call.spec
            layers.append(call.kernel.layer(call.operands()))
            writer.add(*call.buffers(), layers[-1])
        if plan:
            writer.add(*plan.held, plan)
        resident_bytes = writer.append(bytes(_ALIGNMENT)) + _ALIGNMENT
        if plan:
            writer.add(*plan.tables)
        size = file.tell()
    offsets, kernels = writer.offsets, {address: index for index, address in enumerate(specs)}
    return Image(
        specs=list(specs.values()),
        calls=[(offsets[ctypes.addressof(x)], _CODES[type(call.spec)]) for x, call in zip(layers, calls, strict=True)],
        plan=offsets[ctypes.addressof(plan)] if plan else -1,
        data_pointers=[(at, offsets[address]) for at, address in writer.pointers if address not in kernels],
        kernel_pointers=[(at, kernels[address]) for at, address in writer.pointers if address in kernels],
        resident_bytes=resident_bytes,
        bytes=size,
    )


class _Writer:
    """Copies blocks of this process's memory to a file, and notes the pointers in them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._sizes: dict[int, int] = {}  # of each block, by its address
        self.offsets: dict[int, int] = {}  # of each block in the file, by its address
        self.pointers: list[tuple[int, int]] = []  # where each is in the file, and the address that it held

    def add(self, *blocks: Tensor | ctypes.Array | ctypes.Structure) -> None:
        """Write contiguous tensors and ctypes values, once each. They must stay alive, or an address may be reused."""
        for block in blocks:
            if not isinstance(block, Tensor):
                self._add_structure(block)
            elif block.nbytes > self._sizes.get(address := block.data_ptr(), 0):  # or an earlier one holds it
                self._sizes[address], self.offsets[address] = block.nbytes, self.append(block.detach().numpy().data)

    def _add_structure(self, structure: ctypes.Array | ctypes.Structure) -> None:
        content, start = bytearray(structure), self.append(b"")
        for at in _pointer_offsets(type(structure)):
            pointer = ctypes.c_void_p.from_buffer(content, at)
            if pointer.value:
                self.pointers.append((start + at, pointer.value))
            pointer.value = None
        self.offsets[ctypes.addressof(structure)] = self.append(content)

    def append(self, content: bytes | bytearray | memoryview) -> int:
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
