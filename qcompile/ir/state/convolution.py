"""The causal convolution of each channel over positions. Its state is the last `K - 1` inputs, `[B, K - 1, C]`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.ops import define, wide
from qcompile.ir.state.base import State


@define
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`y[t] = bias + sum(weight[:, i] * x[t - (K - 1) + i])`, for `x [B, L, C]` and `weight [C, K]`, after zeros."""
    return resume(empty(x, weight, bias), x, weight, bias)[0]


def empty(x: Tensor, weight: Tensor, bias: Tensor | None) -> State:
    return (x.new_zeros(x.shape[0], weight.shape[1] - 1, x.shape[2], dtype=torch.float32),)


def resume(state: State, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, State]:
    inputs = torch.cat([state[0], wide(x)], 1)
    taps, shift = weight[:, None].to(inputs.dtype), None if bias is None else bias.to(inputs.dtype)
    y = F.conv1d(inputs.mT, taps, shift, groups=len(weight)).mT
    return y.to(x.dtype), (inputs[:, x.shape[1] :],)
