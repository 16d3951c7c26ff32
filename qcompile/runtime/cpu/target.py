"""The target whose kernels are generated C++."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor

from qcompile.codegen.cpu.layout import ENCODINGS, FLOAT_TYPES, Layout, layout_of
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
    is_readable,
)
from qcompile.ir.encodings import PackedWeight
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

    def reads(self, weight_format: Format) -> bool:
        return is_readable(weight_format, ENCODINGS)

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
        tensors = {"codes": weight} if isinstance(weight, Tensor) else weight.tensors
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        if (table := tensors.get("table")) is not None:
            repacked[: table.nbytes] = table.view(torch.uint8)
        self._repack(layout_of(format_of(weight)), tensors, repacked, restore=False)

    def unpack(self, weight_format: Format, stored: Sequence[Tensor]) -> Weight:
        layout, repacked = layout_of(weight_format), stored[0].contiguous()
        if isinstance(weight_format, FloatFormat):
            weight = torch.zeros(layout.rows, layout.columns, dtype=layout.dtype, device="cpu")
            self._repack(layout, {"codes": weight}, repacked, restore=True)
            return weight
        types = weight_format.tensor_types()
        tensors = {name: torch.zeros(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in types.items()}
        if (table := tensors.get("table")) is not None:
            table.view(torch.uint8).copy_(repacked[: table.nbytes])
        self._repack(layout, tensors, repacked, restore=True)
        return PackedWeight(weight_format, tensors)

    def _repack(self, layout: Layout, tensors: Mapping[str, Tensor], repacked: Tensor, *, restore: bool) -> None:
        pointers = (ctypes.c_void_p * 3)(*(address(tensors.get(name)) for name in ("codes", "scales", "zeros")))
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
