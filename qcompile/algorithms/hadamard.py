"""Random Hadamard rotations of any width, which spread each channel evenly over all, to be folded into weights.

For a width `m * 2^k` the matrix is the Kronecker product of Paley's Hadamard matrix of order `m` and Sylvester's of
order `2^k`. If Paley has none, the Hartley matrix is used, whose entries are at most `sqrt(2)` times as large.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Self

import sympy
import torch
from sympy.polys import galoistools
from torch import Tensor

from qcompile.ir.basis import BasisStep, Kind

_LARGEST_PALEY = 2048  # the factor is applied as a dense matrix


@dataclass(frozen=True, eq=False)
class RandomRotation:
    """A rotation `x -> x R` of the last axis: random signs, a Hadamard transform, and an optional reflection."""

    signs: Tensor
    mirror: Tensor | None = None  # a unit vector

    @classmethod
    def of(cls, width: int, generator: torch.Generator, keep_ones: bool = False) -> Self:
        """Draw a rotation. With `keep_ones`, `1 R = 1`, so `R` keeps a row's mean and commutes with a LayerNorm."""
        plain = cls(torch.randint(2, (width,), generator=generator) * 2.0 - 1)
        moved = plain(ones := torch.ones(width, dtype=torch.float64)) - ones
        return cls(plain.signs, moved / moved.norm()) if keep_ones and moved.norm() > 1e-6 else plain

    @property
    def steps(self) -> tuple[BasisStep, ...]:
        factor = dense_factor(len(self.signs))
        steps = [BasisStep(Kind.MULTIPLY, self.signs), BasisStep(Kind.HADAMARD, len(self.signs) // len(factor))]
        if len(factor) > 1:
            steps.append(BasisStep(Kind.MIX, factor))
        return tuple(steps) if self.mirror is None else (*steps, BasisStep(Kind.REFLECT, self.mirror))

    def __call__(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x


@functools.cache
def dense_factor(width: int) -> Tensor:
    """The Paley or Hartley matrix, in float64, of the least order that divides `width` into a power of two."""
    odd = width // (width & -width)
    orders = [odd << k for k in range((width // odd).bit_length()) if odd << k <= _LARGEST_PALEY]
    for order in orders if odd > 1 else ():
        if (matrix := paley(order)) is not None:
            return matrix / math.sqrt(order)
    steps = torch.arange(odd)
    angles = (torch.outer(steps, steps) % odd).double() * (2 * math.pi / odd)
    return (angles.cos() + angles.sin()) / math.sqrt(odd)


def paley(order: int) -> Tensor | None:
    """A Hadamard matrix, if `order` is `q + 1` for a prime power `q = 3 mod 4`, or `2 (q + 1)` for `q = 1 mod 4`."""
    if order % 4:
        return None
    if (conference := _conference(order - 1)) is not None:
        return conference + torch.eye(order)
    if order % 8 and (conference := _conference(order // 2 - 1)) is not None:
        elsewhere, diagonal = torch.tensor([[[1.0, 1], [1, -1]], [[1, -1], [-1, -1]]], dtype=torch.float64)
        return torch.kron(conference, elsewhere) + torch.kron(torch.eye(order // 2), diagonal)
    return None


def _conference(q: int) -> Tensor | None:
    """Paley's conference matrix of order `q + 1`, from the squares of GF(q). `None` unless `q` is a prime power."""
    if len(factors := sympy.factorint(q)) != 1:
        return None
    ((p, degree),) = factors.items()
    elements = list(itertools.product(range(p), repeat=degree))  # polynomials, in the order of their value at p
    modulus = next([1, *low] for low in elements if galoistools.gf_irreducible_p([1, *low], p, sympy.ZZ))
    character = -torch.ones(q, dtype=torch.float64)
    for element in elements:
        square = galoistools.gf_pow_mod(galoistools.gf_strip(list(element)), 2, modulus, p, sympy.ZZ)
        character[sum(int(digit) * p**place for place, digit in enumerate(reversed(square)))] = 1
    character[0] = 0
    digits = torch.tensor(elements)
    differences = ((digits[:, None] - digits) % p * p ** torch.arange(degree - 1, -1, -1)).sum(-1)
    matrix = torch.ones(q + 1, q + 1, dtype=torch.float64)
    matrix[0, 0], matrix[1:, 0], matrix[1:, 1:] = 0, 1 if q % 4 == 1 else -1, character[differences]
    return matrix
