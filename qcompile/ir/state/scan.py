"""A linear recurrence, such as Mamba's selective scan or the gated delta rule. Its state is `[B, H, K, V]`.

Where all of a state's columns decay alike, a block of positions is a few matrix products, as in attention: each query
reads the state from before the block, and then the block's own keys and values, each weighted by its decay since.
"""

import torch
from torch import Tensor

from qcompile.ir.ops import define_opaque, wide
from qcompile.ir.state.base import State

_BLOCK = 64  # positions at a time
_BLOCK_BY_KEY = 16  # where each row of the state has its own decay, and so each pair of positions has K of them
_LEAST_LOG = -50.0  # a smaller decay is as good as zero, and its products would be subnormal, which is slow


@define_opaque(like="v")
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
    return (wide(v.new_zeros(v.shape[0], v.shape[2], k.shape[3], v.shape[3])),)


def resume(
    state: State, q: Tensor, k: Tensor, v: Tensor, steps: Tensor, rates: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, State]:
    groups, outputs = k.shape[2], list[Tensor]()
    matrix = state[0].unflatten(1, (groups, -1))  # [B, G, H / G, K, V]
    rates = matrix.new_ones(v.shape[2], 1, 1) if rates is None else rates
    by_key, by_value = (max(steps.shape[axis], rates.shape[axis]) > 1 for axis in (-2, -1))
    size = 1 if by_value else _BLOCK_BY_KEY if by_key else _BLOCK

    def blocks(x: Tensor) -> tuple[Tensor, ...]:  # [B, L, H or G, ...] -> each [B, G, H / G or 1, size, ...]
        return x.to(matrix.dtype).unflatten(2, (groups, -1)).movedim(1, 3).split(size, 3)

    rates = rates.to(matrix.dtype).unflatten(0, (groups, -1))[:, :, None]
    operands = map(blocks, (q, k, v, steps, *([] if beta is None else [beta[..., None]])))
    for queries, keys, values, step, *strength in zip(*operands, strict=True):
        y, matrix = (_one if values.shape[3] == 1 else _block)(matrix, queries, keys, values, step * rates, *strength)
        outputs.append(y.movedim(3, 1).flatten(2, 3))
    return torch.cat(outputs, 1).to(v.dtype).contiguous(), (matrix.flatten(1, 2),)


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(min=_LEAST_LOG).exp()


def _one(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, logs: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One position, as `scan` states it."""
    matrix = matrix * _decay(logs[..., 0, :, :])
    matrix = matrix.addcmul(k.mT, v if beta is None else beta * (v - k @ matrix))
    return q @ matrix, matrix


def _block(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, logs: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`C` positions, with `q, k [..., C, K]`, `v [..., C, V]`, `logs [..., C, K or 1, 1]` and `beta [..., C, 1]`."""
    is_later = torch.ones(v.shape[-2], v.shape[-2], dtype=torch.bool, device=v.device).tril(-1)
    # Each pair's logs are summed on their own. A difference of running sums would lose small ones after a large one.
    between = _decay(logs.mT.where(is_later[..., None], 0).cumsum(-3))  # [..., t, s, K or 1], from position s to t
    so_far = _decay(logs[..., 0].cumsum(-2))  # from the state to each position

    def scores(x: Tensor) -> Tensor:  # [..., t, s]
        if between.shape[-1] == 1:
            return (x @ k.mT).tril() * between[..., 0]
        return ((between * k[..., None, :, :]) @ x[..., None])[..., 0].tril()

    if beta is not None:  # each position's correction depends on the earlier ones', which is a triangular system
        errors = beta * (v - (k * so_far) @ matrix)
        v = torch.linalg.solve_triangular(beta * scores(k), errors, upper=False, unitriangular=True)
    y = (q * so_far) @ matrix + scores(q) @ v
    return y, ((k * between[..., -1, :, :]).mT @ v).addcmul(matrix, so_far[..., -1, :, None])
