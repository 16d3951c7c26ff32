"""Run a convolution on the generated kernel of its linear. torch gathers the patches, a slab at a time."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qcompile.codegen.oracle import Operands
from qcompile.ir.patches import Patches
from qcompile.runtime.target import Kernel


@dataclass(frozen=True)
class ConvolutionKernel:
    patches: Patches
    linear: Kernel

    @property
    def name(self) -> str:
        return self.linear.name

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        def layer(rows: Tensor, index: tuple[Any, ...]) -> Tensor:
            return self.linear(rows, operands.at(index))

        return self.patches.in_slabs(x, layer)
