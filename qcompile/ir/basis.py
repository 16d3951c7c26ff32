"""The record of how passes have changed a linear's weight since its checkpoint.

Each change is a linear map of the weight's rows or of its columns. So whatever is added to the source's weight, such as
a LoRA, can follow the weight through the same steps, at any later time.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

from torch import Tensor

from qcompile.ir.hadamard import hadamard


class Kind(Enum):
    """What a step does to a vector `x` of channels, given its operand."""

    MULTIPLY = "multiply"
    DIVIDE = "divide"
    PERMUTE = "permute"  # x[operand]
    HADAMARD = "hadamard"  # `ops.hadamard`, whose block is the operand
    MIX = "mix"  # x kron(operand, I), which is x operand if that is as wide as x
    REFLECT = "reflect"  # in the plane whose unit normal is the operand
    SHIFT = "shift"  # nothing: the layer's input has lost the operand, and its bias has gained `weight @ operand`


@dataclass(frozen=True, eq=False)
class BasisStep:
    """One change of some channels. Calling it changes those along the last axis of a tensor, whatever `index` is."""

    kind: Kind
    operand: Any  # a tensor, or a Hadamard's block
    index: Tensor | None = None  # int64 [blocks, copies, width]: where the channels lie, unless they are all of them

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind is Kind.SHIFT:
            return x
        if self.kind is Kind.HADAMARD:
            return hadamard(x, self.operand)
        if self.kind is Kind.PERMUTE:
            return x.index_select(-1, self.operand.to(x.device))
        operand = self.operand.to(x)
        if self.kind is Kind.MIX:
            return (x.unflatten(-1, (len(operand), -1)).mT @ operand).mT.flatten(-2)
        if self.kind is Kind.REFLECT:
            return x - 2 * (x @ operand)[..., None] * operand
        return x * (operand if self.kind is Kind.MULTIPLY else operand.reciprocal())

    @property
    def steps(self) -> tuple[Self]:
        """A change of basis that can be recorded has `steps`, which do what calling it does."""
        return (self,)


@dataclass(frozen=True, eq=False)
class Basis:
    """The steps that lead from a matrix of the checkpoint to a weight `[outputs, inputs]`."""

    inputs: tuple[BasisStep, ...] = ()  # applied to each row, in order
    outputs: tuple[BasisStep, ...] = ()  # applied to each column
    is_transposed: bool = False  # the checkpoint holds it as [inputs, outputs]

    def then(self, inputs: tuple[BasisStep, ...] = (), outputs: tuple[BasisStep, ...] = ()) -> Self:
        return replace(self, inputs=self.inputs + inputs, outputs=self.outputs + outputs)

    def transposed(self) -> Self | None:
        """The basis of the transposed weight. Only that of an unchanged weight is known."""
        return None if self.inputs or self.outputs else replace(self, is_transposed=not self.is_transposed)
