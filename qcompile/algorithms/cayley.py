"""Gradient descent that keeps a matrix orthogonal (Cayley SGD, Li et al., 2020, as SpinQuant uses it).

For a skew-symmetric `A`, the Cayley transform `(I + A / 2)^-1 (I - A / 2)` is orthogonal and close to `I - A`. Each
step multiplies `R` by it, with `A` proportional to the skew-symmetric part of `R' dL/dR`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qcompile.ir.basis import BasisStep, Kind
from qcompile.ir.interpreter import product

_MOMENTUM = 0.9
_MEMORY = 0.99  # the decay of the second moment, Adam's beta2


@dataclass(eq=False)
class DenseRotation:
    """A learnable rotation `x -> x R` of the last axis."""

    matrix: Tensor  # float64, so that a thousand steps leave it orthogonal
    keep_ones: bool = False  # `1 R = 1`, and stays so

    @classmethod
    def of(cls, start: Callable[[Tensor], Tensor], width: int, keep_ones: bool) -> Self:
        return cls(start(torch.eye(width, dtype=torch.float64)), keep_ones)

    @property
    def steps(self) -> tuple[BasisStep]:
        return (BasisStep(Kind.MIX, self.matrix),)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.clone() if x.is_inference() else x  # autograd cannot save an inference tensor
        return product(x.reshape(-1, x.shape[-1]), self.matrix.T.to(x)).view(x.shape)


class Cayley:
    """An Adam optimizer for orthogonal matrices, with one second moment for each matrix."""

    def __init__(self, rotations: list[DenseRotation]) -> None:
        self._rotations = rotations
        self._means = [torch.zeros_like(rotation.matrix) for rotation in rotations]
        self._squares = [0.0] * len(rotations)
        self._steps = 0

    @torch.no_grad()
    def __call__(self, gradients: list[Tensor], angle: float) -> None:
        """Take one step. With a constant gradient, each step turns a typical vector by `angle`."""
        self._steps += 1
        for index, (rotation, gradient) in enumerate(zip(self._rotations, gradients, strict=True)):
            matrix, mean = rotation.matrix, self._means[index]
            skew = matrix.T @ gradient
            skew = skew - skew.T
            if rotation.keep_ones:  # `1 A = 0`
                skew = skew - skew.mean(0) - skew.mean(1, keepdim=True)
            mean.lerp_(skew, 1 - _MOMENTUM)
            self._squares[index] += (1 - _MEMORY) * (float(skew.square().sum()) / len(skew) - self._squares[index])
            size = (self._squares[index] / (1 - _MEMORY**self._steps)) ** 0.5 * (1 - _MOMENTUM**self._steps)
            half, identity = mean * (angle / 2 / max(size, 1e-30)), torch.eye(len(skew), dtype=torch.float64)
            matrix.copy_(matrix @ torch.linalg.solve(identity + half, identity - half))
