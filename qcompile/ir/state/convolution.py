"""The causal convolution of each channel over positions. Its state is the last `K - 1` inputs, `[B, K - 1, C]`."""

import torch
from torch import Tensor

from qcompile.ir.ops import define, wide
from qcompile.ir.state.base import State


@define
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`y[t] = bias + sum(weight[:, i] * x[t - (K - 1) + i])`, for `x [B, L, C]` and `weight [C, K]`, after zeros."""
    return _convolved(torch.cat([*empty(x, weight, bias), wide(x)], 1), weight, bias).to(x.dtype)


def empty(x: Tensor, weight: Tensor, bias: Tensor | None) -> State:
    return (wide(x.new_zeros(x.shape[0], weight.shape[1] - 1, x.shape[2])),)


def resume(state: State, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, State]:
    inputs = torch.cat([*state, wide(x)], 1)
    return _convolved(inputs, weight, bias).to(x.dtype), (inputs[:, x.shape[1] :].clone(),)


def _convolved(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A sum of shifted inputs. `conv1d` wants the channels first, and transposing takes longer than all of this."""
    taps, length = weight.T.contiguous(), inputs.shape[1] - weight.shape[1] + 1
    y = inputs[:, :length] * taps[0]
    for index in range(1, len(taps)):
        y = y.addcmul(inputs[:, index : index + length], taps[index])
    return y if bias is None else y + bias
