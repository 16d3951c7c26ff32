"""The indexer of sparse attention, as in DeepSeek-V3.2. Its state is its own keys so far, `[B, 1, S, D]`."""

import math
from typing import Any

import torch
from torch import Tensor

from qcompile.ir.ops import define, wide
from qcompile.ir.state.base import State

_QUERIES_AT_A_TIME = 64  # so that the scores of each head take memory that is linear in the length


@define
def top_keys(q: Tensor, k: Tensor, weights: Tensor, padding: Tensor | None, mask: Tensor | None, count: int) -> Tensor:
    """Choose for each query the `count` keys with the highest `sum_h weights[h] * relu(q[h] . k)`, of those it sees.

    `q` is `[B, L, H, D]`, `k` is `[B, 1, S, D]`, and `weights` is `[B, L, H]`. A query sees the keys that it would in a
    causal `ops.attention` with this `padding` and boolean `mask`. The result `[B, 1, L, S]` is a `mask` for that op.

    Among equal scores `torch.topk` decides, on a row of all `S` keys. So ties fall as they do in the model's own code,
    and there too they may fall otherwise when a text is cut otherwise.
    """
    length, keys = q.shape[1], k.shape[2]
    slots = torch.arange(keys, device=q.device)
    visible = (slots <= slots[keys - length :, None])[None, None]
    if padding is not None:
        visible = visible & (padding[:, None, None, -keys:] != 0)
    if mask is not None:
        visible = visible & mask
    q, k, weights = (wide(x.detach()) for x in (q, k, weights))

    def score(q: Tensor, weights: Tensor) -> Tensor:
        products = (q.flatten(1, 2) @ k[:, 0].mT).unflatten(1, q.shape[1:3])  # [B, L, H, S]
        return (weights[:, :, None] @ products.relu()).transpose(1, 2)

    parts = (x.split(_QUERIES_AT_A_TIME, 1) if isinstance(length, int) else [x] for x in (q, weights))
    scores = torch.cat(list(map(score, *parts)), 2).masked_fill(~visible, -math.inf)
    chosen = scores.topk(torch.sym_min(count, keys)).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True) & visible


def empty(q: Tensor, k: Tensor, *_: Any) -> State:
    return (k[:, :, :0],)


def resume(state: State, q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, State]:
    """The padding and the result cover every position so far. The state keeps its dtype."""
    keys = torch.cat([state[0], k.to(state[0].dtype)], 2)
    return top_keys(q, keys.to(k.dtype), *rest), (keys,)
