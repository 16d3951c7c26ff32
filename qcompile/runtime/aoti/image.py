"""The image: one file with a model's packed weights, and the native structures that point to them.

The structures are the ones that run in process, byte for byte. Only their pointers are left out: native/ops.cpp fills
them in again when it loads the file.
"""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from torch import Tensor

from qcompile.codegen.spec import KernelSpec
from qcompile.runtime.cpu.instructions import NativePlan
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.plan import parts_for
from qcompile.runtime.kernel_call import KernelCall

_ALIGNMENT = 64


class Image:
    """Writes the layers of `calls`, the step's `plan` and all that they point to, and keeps their offsets in bytes."""

    def __init__(self, file: BinaryIO, calls: Mapping[str, KernelCall], plan: NativePlan | None) -> None:
        self._file = file
        self._sizes: dict[int, int] = {}  # of each tensor that has been written, by its address
        self._offsets: dict[int, int] = {}  # of each tensor and structure, by its address
        self._pointers: list[tuple[int, int]] = []  # the offset of each, and the address that it held
        self.layers: dict[str, int] = {}  # the offset of each kernel call's `Layer`, by the call's name
        specs: dict[int, KernelSpec] = {}  # by the address of the kernel
        self.parts = set(parts_for(plan) if plan else ())  # of the library
        for name, call in calls.items():
            assert isinstance(call.kernel, CppKernel)
            specs[call.kernel.descriptor] = call.spec
            self.parts.update(call.kernel.parts)
            self._add(*call.buffers())
            self.layers[name] = self._write_structure(call.kernel.layer(call.operands()))
        if plan:
            self._add(*plan.held)
            self.plan = self._write_structure(plan)
        # The bytes so far are read into memory. The tables after them are mapped, so only the rows in use are read.
        self.resident_bytes = self._write(bytes(_ALIGNMENT)) + _ALIGNMENT
        if plan:
            self._add(*plan.tables)
        self.total_bytes, self.specs = file.tell(), list(specs.values())
        # Each pointer's offset, with its target's offset, or with its kernel's index in `specs`.
        self.data_pointers = [(at, self._offsets[to]) for at, to in self._pointers if to not in specs]
        self.kernel_pointers = [(at, list(specs).index(to)) for at, to in self._pointers if to in specs]

    def _add(self, *blocks: Tensor | ctypes.Array) -> None:
        """Write the targets of pointers, once each. They must stay alive, or an address may be reused."""
        for block in blocks:
            if not isinstance(block, Tensor):
                self._offsets[ctypes.addressof(block)] = self._write_structure(block)
            elif block.nbytes > self._sizes.get(address := block.data_ptr(), 0):  # or an earlier one holds it
                self._sizes[address], self._offsets[address] = block.nbytes, self._write(block.detach().numpy().data)

    def _write_structure(self, structure: ctypes.Array | ctypes.Structure) -> int:
        content, start = bytearray(structure), self._write(b"")
        for at in _pointer_offsets(type(structure)):
            pointer = ctypes.c_void_p.from_buffer(content, at)
            if pointer.value:
                self._pointers.append((start + at, pointer.value))
            pointer.value = None
        return self._write(content)

    def _write(self, content: bytes | bytearray | memoryview) -> int:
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
