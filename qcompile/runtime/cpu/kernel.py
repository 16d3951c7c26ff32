"""A built CPU kernel, as torch calls it."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from qcompile.codegen.cpu.layout import layout_of
from qcompile.codegen.cpu.tiling import Tiling
from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, RowSpec, RowTransform
from qcompile.errors import QCompileError
from qcompile.runtime.cpu.instructions import Adapter, Layer
from qcompile.runtime.cpu.library import ADAPTER, Library, Part, require_memory
from qcompile.system.threads import thread_count

_UNTILED = Tiling(0, 0, 0)


@dataclass(frozen=True)
class CppKernel:
    spec: KernelSpec
    name: str
    library: Library
    descriptor: int  # the address of the generated `qc_kernel`
    parts: tuple[Part, ...]  # of the library, which it calls
    tiling: Tiling = _UNTILED

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def layer(self, operands: Operands) -> Layer:
        """Check the operands, since native code trusts them, and point to them. The caller keeps them alive."""
        tensors = (operands.weight[0] if operands.weight else None, *operands[1:5])
        pointers = []
        for name, tensor, expected in zip(Operands._fields, tensors, self._expected, strict=False):
            if expected is None:
                pointers.append(0)
            elif tensor is not None and (tensor.dtype, tensor.numel()) == expected and _is_plain(tensor):
                pointers.append(tensor.data_ptr())
            else:
                raise QCompileError(
                    f"A CPU kernel needs its {name} as {expected[1]} contiguous {expected[0]} values on the CPU. Do "
                    "not cast or move a compiled model's buffers; compile or load the model again."
                )
        spec, tiling = self.spec, (self.tiling.direct_rows, self.tiling.block_rows, self.tiling.chunk_spans)
        fan = spec.fan if isinstance(spec, LinearSpec) else 1
        if operands.weight[1:]:
            self.library.need(ADAPTER)
        return Layer(self.descriptor, *pointers, 0, *tiling, spec.experts, fan, _adapter(*operands.weight[1:]))

    def linear(self, operands: Operands) -> Callable[[Tensor, Tensor | None], Tensor]:
        """Return a linear's kernel as a function of `x` and the residual. The operands must not move afterwards."""
        spec, layer, run = self.spec, self.layer(operands), self.library.qc_run
        assert isinstance(spec, LinearSpec)
        if spec.patches:
            return partial(self._convolve, layer, operands)
        columns, outputs, dtype = spec.weight.columns, spec.outputs, spec.dtype

        def call(x: Tensor, residual: Tensor | None = None, _alive: Operands = operands) -> Tensor:
            *leading, _ = x.shape
            x = _checked(x, (*leading, columns), dtype)
            y = x.new_empty((*leading, outputs))
            residual = _checked(residual, y.shape, dtype) if spec.residual else None
            added = None if residual is None else residual.data_ptr()
            require_memory(run(layer, x.data_ptr(), added, y.data_ptr(), y.numel() // outputs, thread_count()))
            return y

        return call

    def _convolve(self, layer: Layer, _alive: Operands, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec = self.spec
        assert isinstance(spec, LinearSpec) and spec.patches
        x = _checked(x, (*x.shape[:-1], spec.weight.columns // spec.patches.taps), spec.dtype)
        y, first = x.new_empty(output_type(spec, x)[0]), -len(spec.patches.kernel) - 1
        residual = _checked(residual, y.shape, spec.dtype) if spec.residual else None
        pointers = x.data_ptr(), None if residual is None else residual.data_ptr(), y.data_ptr()
        batch, sizes = math.prod(x.shape[:first]), (ctypes.c_int64 * 3)(*(1, 1, *x.shape[first:-1])[-3:])
        require_memory(self.library.qc_convolve(layer, *pointers, batch, sizes, thread_count()))
        return y

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        if isinstance(spec := self.spec, LinearSpec) and not spec.experts:
            return self.linear(operands)(x, operands.residual)
        layer, chosen = self.layer(operands), None
        shape, dtype = output_type(spec, x)
        if isinstance(spec, EmbeddingSpec):
            x = _checked(x.long(), x.shape, torch.int64)
        elif isinstance(spec, LinearSpec):
            x = _checked(x, (*shape[:-2], 1 if spec.fan > 1 else shape[-2], spec.weight.columns), dtype)
            chosen = _checked(operands.chosen, shape[:-1], torch.int64)
        else:
            x = _checked(x, shape, dtype)
        y = torch.empty(shape, dtype=dtype, device="cpu")
        pointers = x.data_ptr(), None if chosen is None else chosen.data_ptr(), y.data_ptr()
        done = self.library.qc_run(layer, *pointers, y.numel() // shape[-1], thread_count())
        if not done and isinstance(spec, EmbeddingSpec):
            raise QCompileError(f"An index lies outside the embedding table. Use 0 to {spec.weight.rows - 1}.")
        require_memory(done)
        return y

    @cached_property
    def _expected(self) -> tuple[tuple[torch.dtype, int] | None, ...]:
        """The dtype and size of the weight, bias, gain, shift and order, or `None` for one that the kernel lacks."""
        if isinstance(spec := self.spec, RowSpec):
            weight, width, transform = None, spec.width, spec.transform
        else:
            layout = layout_of(spec.weight)
            weight, width = (torch.uint8, spec.experts * layout.stride or layout.nbytes), spec.weight.columns
            transform = spec.prologue if isinstance(spec, LinearSpec) else RowTransform()
        return (
            weight,
            (torch.float32, spec.weight.rows) if isinstance(spec, LinearSpec) and spec.bias else None,
            (torch.float32, width) if transform.gain else None,
            (torch.float32, width) if transform.norm and transform.shift else None,
            (torch.int32, width) if transform.permute else None,
        )


def _adapter(*factors: Tensor) -> Adapter:
    """Point to what `pack_low_rank` gave, which follows the weight among an adapted linear's operands."""
    if not factors:
        return Adapter()
    down, up, _, offsets = factors
    if offsets.dtype != torch.float32 or not all(map(_is_plain, factors)):
        raise QCompileError("An adapter's buffers have been cast or moved. Load the model and the adapter again.")
    return Adapter(*(x.data_ptr() for x in factors), *down.shape[:2], up.shape[1], down.dtype == torch.uint8)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _checked(x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if x is None or x.shape != shape or x.dtype != dtype or not x.is_cpu:
        given = "nothing" if x is None else f"{x.dtype} {list(x.shape)} on {x.device}"
        raise QCompileError(f"A CPU kernel takes {dtype} {list(shape)} on the CPU, but was given {given}.")
    return x.contiguous()
