"""A linear recurrence, such as Mamba's selective scan or the gated delta rule. Its state is `[B, H, K, V]`."""

import torch
from torch import Tensor

from qcompile.ir.ops import define, wide
from qcompile.ir.state.base import State


@define
def scan(q: Tensor, k: Tensor, v: Tensor, steps: Tensor, rates: Tensor | None, beta: Tensor | None) -> Tensor:
    """For each of `H` heads, keep a matrix `S [K, V]` that starts at zero, and at each position compute:

        S = S * exp(steps * rates)
        S = S + outer(k, v)                       with no `beta`, or else the delta rule:
        S = S + outer(k, beta * (v - k @ S))
        y = q @ S

    `q` and `k` are `[B, L, G, K]`, where `H / G` heads share one of each. `v` and `y` are `[B, L, H, V]`, and `beta` is
    `[B, L, H]`. `steps` is `[B, L, H, K or 1, V or 1]`. `rates` is `[H, K or 1, V or 1]`, or `None` for ones.
    """
    return resume(empty(q, k, v), q, k, v, steps, rates, beta)[0]


def empty(q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> State:
    return (v.new_zeros(v.shape[0], v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32),)


def resume(
    state: State, q: Tensor, k: Tensor, v: Tensor, steps: Tensor, rates: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, State]:
    (matrix,), outputs = state, []
    q, k = (wide(x).repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))  # [B, L, H, K, 1]
    for t in range(v.shape[1]):
        matrix = matrix * (wide(steps[:, t]) * (1 if rates is None else rates)).exp()
        value = wide(v[:, t, :, None])  # [B, H, 1, V]
        if beta is not None:
            value = beta[:, t, :, None, None] * (value - k[:, t].mT @ matrix)
        matrix = matrix + k[:, t] * value
        outputs.append((q[:, t].mT @ matrix)[:, :, 0])
    return torch.stack(outputs, 1).to(v.dtype), (matrix,)
