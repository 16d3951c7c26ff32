"""Choose channel scales (AWQ, Lin et al., 2023): `x W' = (x / s) (W s)'`, with `s` such that `W s` quantizes better.

Rounding noise grows with `sum(s^2 |W[:, i]|^2)` and is amplified by `sum(E[x_i^2] / s^2)`. Their product is least at `s
= (E[x_i^2] / |W[:, i]|^2)^(1/4)`, which `balanced_scales` returns. `searched_scales` tries other exponents.

After a rotation, GPTQ's error depends mostly on the Hessian's determinant, and so only on the product of all `s`. The
best `s` is then near `1 / |W[:, i]|`, and `solver_scales` moves the exponents that way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn

_LIMIT = 32.0  # no channel is scaled by more than this either way, which keeps 16-bit activations in range
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Reader:
    """A linear that reads the channels to be scaled."""

    weight: Tensor  # [N, K]
    moments: Tensor  # [K]: `E[x^2]` of its input
    channels: Tensor | None = None  # int64 [K]: each column's channel, where several share one

    def per_channel(self, columns: Tensor) -> Tensor:
        """Sum a value `[K]` over the columns of each channel."""
        if self.channels is None:
            return columns
        # On the CPU, where the sums are taken in a fixed order.
        return torch.bincount(self.channels.cpu(), columns.cpu()).to(columns)


def balanced_scales(readers: Sequence[Reader], input_power: float = 0.25, weight_power: float = 0.25) -> Tensor:
    """Return `s [channels]`, by which the readers' columns are multiplied and the channels' writers divided."""
    inputs = torch.stack([reader.per_channel(reader.moments.double()) for reader in readers]).sum(0)
    norms = [torch.linalg.vector_norm(reader.weight.detach(), dim=0, dtype=torch.float64) for reader in readers]
    weights = torch.stack([reader.per_channel(n.square()) for reader, n in zip(readers, norms, strict=True)]).sum(0)
    logs = input_power * _log_relative(inputs) - weight_power * _log_relative(weights).to(inputs)
    return (logs - logs.median()).exp().clamp(1 / _LIMIT, _LIMIT).float()


def solver_scales(readers: Sequence[Reader]) -> Tensor:
    """The scales for GPTQ on rotated channels. Inputs still count a little, because of damping and short blocks."""
    return balanced_scales(readers, 0.1, 0.4)


def searched_scales(readers: Sequence[Reader], grid: Grid) -> Tensor:
    """Try several pairs of exponents, and no scaling, and return the scales that give the least output error."""
    powers = [(0.0, 0.0), *((inputs, weights) for inputs in (0.1, 0.175, 0.25, 0.325) for weights in (0.1, 0.25))]
    candidates = [balanced_scales(readers, *pair) for pair in powers]
    return min(candidates, key=lambda scales: sum(_rounding_error(reader, scales, grid) for reader in readers))


def _log_relative(values: Tensor) -> Tensor:
    """The log of each value over their mean, with a floor for dead channels and those that calibration missed."""
    return (values / values.mean()).nan_to_num(1.0).clamp(min=1e-4).log()


def _rounding_error(reader: Reader, scales: Tensor, grid: Grid) -> float:
    step = -(-len(reader.weight) // _SAMPLED_ROWS)
    weight = reader.weight.detach()[::step].float()
    scales = (scales if reader.channels is None else scales[reader.channels.to(scales.device)]).to(weight)
    error = rtn(weight * scales, grid).dequantize() / scales - weight
    return step * (error * reader.moments.to(weight) * error).sum().item()
