"""Error feedback between blocks of columns, which GPTQ on integers and on trellis codes share.

A row's error `e = w - q` costs `e H e'`. With `H = R R'` for an upper triangular `R`, the cost is `|e R|^2`, whose term
`j` depends only on columns up to `j`. So column `j` is rounded from `w_j + sum(e_i R_ij / R_jj for i < j)`. This is the
LDLQ form (Chee et al., 2023), which gives GPTQ's codes from one Cholesky factorisation and no inverse.

It works on the transpose `[K, N]`, where a column is contiguous.
"""

import torch
from torch import Tensor

from qcompile.algorithms.search import Block
from qcompile.ir.interpreter import product

DAMPINGS = (0.01, 0.1, 1.0)  # shares of the mean diagonal, tried in turn


def factor(hessian: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, float] | None:
    """Factor `hessian + sinks' sinks` as `R R'`, up to a scale. Return `R` and the damping that it took, if any did."""
    energy = hessian.diagonal().mean()
    hessian = hessian.flip(0, 1).div_(energy)
    if sinks is not None:
        sinks = sinks.flip(1) / energy.sqrt()
        hessian.addmm_(sinks.T, sinks)
    if hessian.sum().isfinite():
        undamped = hessian.diagonal().clone()
        for damping in DAMPINGS:
            hessian.diagonal().copy_(undamped + damping)
            lower, failed = torch.linalg.cholesky_ex(hessian)
            if not failed:
                return lower.flip(0, 1), damping
    return None


class Feedback:
    """Hands out a weight's columns block by block, with targets that make up for the errors of the earlier blocks.

    Args:
        root: `R [K, K]` for the columns in the order `sequence`, or only its diagonal `[K]`, which feeds nothing back.
    """

    def __init__(self, weight: Tensor, sequence: Tensor, root: Tensor) -> None:
        self._errors = weight.T[sequence].float()  # [K, N]: a column holds its weights until it is rounded
        self._root, self._start = root, 0

    def next(self, length: int) -> tuple[Block, Tensor]:
        """The next `length` columns, and their own part of `R`."""
        start, block = self._start, slice(self._start, self._start + length)
        target = self._errors[block]
        local = self._root[block].diag() if self._root.ndim == 1 else self._root[block, block]
        if start and self._root.ndim == 2:  # the best float values for these weights, given the errors so far
            shares = torch.linalg.solve_triangular(local, self._root[:start, block], upper=True, left=False)
            target = target + product(shares.T.contiguous(), self._errors[:start].T)
        return Block(target, (local / local.diagonal()).T, local.diagonal().square()), local

    def costs(self) -> Tensor:
        """`[N]`: the root of each row's cost, up to one factor, once all columns are settled."""
        errors = self._errors / self._errors.abs().max().clamp(min=1e-37)
        weighted = self._root[:, None] * errors if self._root.ndim == 1 else self._root.T @ errors
        return torch.linalg.vector_norm(weighted, dim=0)

    def settle(self, levels: Tensor, scales: Tensor) -> None:
        """Record the quantized values `levels * scales` of the columns that `next` gave."""
        self._errors[self._start : self._start + len(levels)].addcmul_(levels, scales, value=-1)
        self._start += len(levels)
