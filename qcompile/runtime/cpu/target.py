"""The target whose kernels are generated C++."""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor

from qcompile.codegen.cpu.layout import FLOAT_TYPES, Layout, layout_of
from qcompile.codegen.cpu.source import kernel_source, rounds_activations
from qcompile.codegen.spec import (
    GATE_ALIGNMENT,
    FloatFormat,
    Format,
    KernelSpec,
    LinearSpec,
    RowSpec,
    Weight,
    format_of,
)
from qcompile.ir.packed import PackedWeight, Zero, packed_bytes
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.library import (
    address,
    library_source,
    load,
    native_layout,
    require_memory,
    shared_library,
    thread_count,
)
from qcompile.runtime.cpu.memory import Arena
from qcompile.runtime.cpu.toolchain import Toolchain, chosen_isa
from qcompile.runtime.cpu.tuner import tiled
from qcompile.runtime.target import Kernel, KernelBuildError, kernel_name


class CppTarget:
    """Builds kernels with the system's compiler, for the best instruction set that the processor has."""

    def __init__(self) -> None:
        self._isa = chosen_isa()
        self._arena = Arena()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CppTarget, ()  # a copy loads the library for itself

    @cached_property
    def _library(self) -> ctypes.CDLL:
        return shared_library(Toolchain.find(self._isa))

    def pack(self, weight: Weight) -> tuple[Tensor, ...]:
        repacked = self._arena.take(layout_of(format_of(weight)).nbytes)
        self._pack_into(repacked, weight)
        return (repacked,)

    def pack_experts(self, weights: Sequence[Weight]) -> tuple[Tensor, ...]:
        repacked = self._arena.take(len(weights) * layout_of(format_of(weights[0])).stride).view(len(weights), -1)
        for place, weight in zip(repacked, weights, strict=True):
            self._pack_into(place, weight)
        return (repacked,)

    def _pack_into(self, repacked: Tensor, weight: Weight) -> None:
        tensors = [weight, None, None, None] if isinstance(weight, Tensor) else weight.tensors()
        *stored, table = (None if tensor is None else tensor.detach().cpu().contiguous() for tensor in tensors)
        if table is not None:
            repacked[: 4 * len(table)] = table.float().view(torch.uint8)
        self._repack(layout_of(format_of(weight)), stored, repacked, restore=False)

    def unpack(self, weight_format: Format, stored: Sequence[Tensor]) -> Weight:
        layout, repacked = layout_of(weight_format), stored[0].contiguous()

        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(layout.rows, columns, dtype=dtype, device="cpu")

        if isinstance(weight_format, FloatFormat):
            weight = empty(layout.columns, layout.dtype)
            self._repack(layout, [weight, None, None], repacked, restore=True)
            return weight
        bits, groups, zeros = layout.bits, weight_format.groups, None
        codes, scales = empty(packed_bytes(layout.columns, bits), torch.uint8), empty(groups, layout.dtype)
        if layout.zero is not Zero.IMPLIED:
            integer = layout.zero is Zero.INTEGER
            zeros = empty(packed_bytes(groups, bits), torch.uint8) if integer else empty(groups, layout.dtype)
        self._repack(layout, [codes, scales, zeros], repacked, restore=True)
        table = repacked[: 4 * 2**bits].clone().view(torch.float32) if weight_format.table else None
        return PackedWeight(codes, scales, zeros, table, bits, layout.group_size, layout.columns)

    def _repack(self, layout: Layout, stored: Sequence[Tensor | None], repacked: Tensor, *, restore: bool) -> None:
        pointers = (ctypes.c_void_p * 3)(*map(address, stored))
        require_memory(
            self._library.qc_repack(native_layout(layout), pointers, repacked.data_ptr(), restore, thread_count())
        )

    def build(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, Kernel]:
        specs = list(dict.fromkeys(specs))
        for spec in specs:
            _check(spec)
        toolchain = Toolchain.find(self._isa)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            library, *paths = pool.map(toolchain.build, [library_source(), *map(kernel_source, specs)])
        kernels: dict[KernelSpec, Kernel] = {}
        for spec, path in zip(specs, paths, strict=True):
            descriptor = ctypes.addressof(ctypes.c_char.in_dll(load(path), "qc_kernel"))
            name = kernel_name(f"cpp {self._isa.value}", spec, rounds_activations(spec))
            kernels[spec] = tiled(CppKernel(spec, name, self._library, descriptor), (library, path))
        return kernels


def _check(spec: KernelSpec) -> None:
    if spec.dtype != torch.float32:
        raise KernelBuildError(f"the CPU kernels compute in float32, not {spec.dtype}; cast the model to float32")
    if not isinstance(spec, RowSpec) and (dtype := layout_of(spec.weight).dtype) not in FLOAT_TYPES:
        raise KernelBuildError(f"the CPU kernels cannot read {dtype} weights; cast the model to float32")
    if isinstance(spec, LinearSpec) and spec.gated:
        assert spec.activation and spec.outputs % GATE_ALIGNMENT == 0
