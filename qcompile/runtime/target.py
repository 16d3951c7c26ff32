"""The interface of a kernel back end, `Target`, and the plain-torch one that runs where no other can."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from qcompile.codegen.oracle import Operands, experts_oracle, oracle
from qcompile.codegen.spec import FloatFormat, Format, KernelSpec, LinearSpec, RowSpec, Weight, is_readable
from qcompile.ir.encodings import Encoding, PackedWeight

FLOAT_PRODUCTS = "(float products)"
WIDENED = "(widened)"


class Kernel(Protocol):
    """The code that was built for a spec. It holds no tensors, so every layer with that spec shares it."""

    @property
    def name(self) -> str:
        """What the report calls it: "cpp avx512-vnni", "triton", "reference"."""

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        """Compute `codegen.oracle.oracle`, for an `x` with any leading axes and strides, empty ones included."""


def kernel_name(generator: str, spec: KernelSpec, is_integer: bool) -> str:
    """Name a kernel for the report, with a mark if it multiplies integer inputs as floats, which is slower."""
    is_slowed = isinstance(spec, LinearSpec) and spec.prologue.integer_rounding and not is_integer
    return f"{generator} {FLOAT_PRODUCTS}" if is_slowed else generator


class Target(ABC):
    """A kernel back end: a code generator, with its weight layout and its way to build and launch."""

    encodings: ClassVar[Collection[type[Encoding]]]  # that it has kernels for
    refused: Mapping[str, str] = {}  # the faster kernels that `build` could not use, and why

    def reads(self, weight_format: Format) -> bool:
        """Whether it has kernels for weights stored this way. The methods below are given no others."""
        return is_readable(weight_format, self.encodings)

    @abstractmethod
    def pack(self, weight: Weight) -> tuple[Tensor, ...]:
        """Repack for this target's kernels. The layout depends only on the format, so a tied table is stored once."""

    @abstractmethod
    def unpack(self, weight_format: Format, stored: Sequence[Tensor]) -> Weight:
        """Undo `pack` exactly. Only the repacked copy is kept in memory, so saving goes through here."""

    def pack_experts(self, weights: Sequence[Weight]) -> tuple[Tensor, ...]:
        """Pack each weight, and stack the results along a new first axis."""
        return tuple(map(torch.stack, zip(*map(self.pack, weights), strict=True)))

    def unpack_expert(self, weight_format: Format, stored: Sequence[Tensor], index: int) -> Weight:
        return self.unpack(weight_format, [tensor[index] for tensor in stored])

    @abstractmethod
    def build(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, Kernel]:
        """Build all of a model's kernels, or raise `KernelBuildError`."""


class ReferenceTarget(Target):
    """Runs each spec's oracle, on weights as they are stored."""

    def reads(self, weight_format: Format) -> bool:
        return True

    def pack(self, weight: Weight) -> tuple[Tensor, ...]:
        if isinstance(weight, Tensor):
            return (weight,)
        return tuple(weight.tensors[name] for name in weight.encoding.tensor_types())

    def unpack(self, weight_format: Format, stored: Sequence[Tensor]) -> Weight:
        if isinstance(weight_format, FloatFormat):
            return stored[0]
        return PackedWeight(weight_format, dict(zip(weight_format.tensor_types(), stored, strict=True)))

    def build(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, Kernel]:
        return {spec: OracleKernel(spec, self) for spec in specs}


@dataclass(frozen=True)
class OracleKernel:
    """Runs the oracle on a weight in the layout of `target`."""

    spec: KernelSpec
    target: Target
    name: str = "reference"

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        if isinstance(self.spec, LinearSpec) and self.spec.experts:
            expert = partial(self.target.unpack_expert, self.spec.weight, operands.weight)
            return experts_oracle(self.spec, x, expert, operands)
        weight = None if isinstance(self.spec, RowSpec) else self.target.unpack(self.spec.weight, operands.weight)
        return oracle(self.spec, x, weight, operands).contiguous()
