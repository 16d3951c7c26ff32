"""A built CPU kernel, as torch calls it."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcompile.codegen.cpu.layout import layout_of
from qcompile.codegen.cpu.tiling import Tiling
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, Operands, RowSpec, RowTransform, output_type
from qcompile.errors import QCompileError
from qcompile.runtime.cpu.library import Layer, address, require_memory, thread_count

_Expected = tuple[torch.dtype, int] | None
_UNTILED = Tiling(0, 0, 0)


@dataclass(frozen=True)
class CppKernel:
    spec: KernelSpec
    name: str
    library: ctypes.CDLL
    descriptor: int  # the address of the generated `qc_kernel`
    tiling: Tiling = _UNTILED
    _expected: tuple[_Expected, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_expected", _expected_operands(self.spec))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def layer(self, operands: Operands) -> Layer:
        """Pointers to the operands, which the caller keeps alive. Native code trusts them, so they are checked here."""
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
        tiling, experts = self.tiling, self.spec.experts if isinstance(self.spec, LinearSpec) else 0
        return Layer(self.descriptor, *pointers, tiling.direct_rows, tiling.block_rows, tiling.chunk_spans, experts)

    def linear(self, operands: Operands) -> Callable[[Tensor, Tensor | None], Tensor]:
        """A linear's kernel as a function of `x` and the residual, for operands that stay where they are."""
        spec, layer, run = self.spec, self.layer(operands), self.library.qc_linear
        assert isinstance(spec, LinearSpec)
        columns, outputs, dtype = spec.weight.columns, spec.outputs, spec.dtype

        def call(x: Tensor, residual: Tensor | None = None, _alive: Operands = operands) -> Tensor:
            *leading, _ = x.shape
            x = _checked(x, (*leading, columns), dtype)
            y = x.new_empty((*leading, outputs))
            residual = _checked(residual, y.shape, dtype) if spec.residual else None
            require_memory(
                run(layer, x.data_ptr(), address(residual), y.data_ptr(), y.numel() // outputs, thread_count())
            )
            return y

        return call

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        if isinstance(spec := self.spec, LinearSpec) and not spec.experts:
            return self.linear(operands)(x, operands.residual)
        layer = self.layer(operands)
        shape, dtype = output_type(spec, x)
        y = torch.empty(shape, dtype=dtype, device="cpu")
        rows = y.numel() // shape[-1]
        if isinstance(spec, EmbeddingSpec):
            x = _checked(x.long(), x.shape, torch.int64)
            if not self.library.qc_embed(layer, x.data_ptr(), y.data_ptr(), rows, thread_count()):
                raise QCompileError(f"An index lies outside the embedding table. Use 0 to {spec.weight.rows - 1}.")
            return y
        if isinstance(spec, LinearSpec):
            x = _checked(x, (*shape[:-2], 1 if spec.fan > 1 else shape[-2], spec.weight.columns), dtype)
            chosen = _checked(operands.chosen, shape[:-1], torch.int64)
            pointers = (tensor.data_ptr() for tensor in (x, chosen, y))
            require_memory(self.library.qc_experts(layer, *pointers, rows, spec.fan, thread_count()))
            return y

        x = _checked(x, shape, dtype)
        require_memory(self.library.qc_transform(layer, x.data_ptr(), y.data_ptr(), rows, thread_count()))
        return y


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _checked(x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if x is None or x.shape != shape or x.dtype != dtype or not x.is_cpu:
        given = "nothing" if x is None else f"{x.dtype} {list(x.shape)} on {x.device}"
        raise QCompileError(f"A CPU kernel takes {dtype} {list(shape)} on the CPU, but was given {given}.")
    return x.contiguous()


def _expected_operands(spec: KernelSpec) -> tuple[_Expected, ...]:
    """The dtype and size of the weight, bias, gain, shift and order."""
    if isinstance(spec, RowSpec):
        weight, width, transform = None, spec.width, spec.transform
    else:
        layout, experts = layout_of(spec.weight), spec.experts if isinstance(spec, LinearSpec) else 0
        weight, width = (torch.uint8, experts * layout.stride or layout.nbytes), spec.weight.columns
        transform = spec.prologue if isinstance(spec, LinearSpec) else RowTransform()
    return (
        weight,
        (torch.float32, spec.weight.rows) if isinstance(spec, LinearSpec) and spec.bias else None,
        (torch.float32, width) if transform.norm and transform.gain else None,
        (torch.float32, width) if transform.norm and transform.shift else None,
        (torch.int32, width) if transform.permute else None,
    )
