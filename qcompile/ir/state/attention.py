"""The state of causal `ops.attention`: the keys and values `[B, G, S, width]` that a later query can still see."""

from typing import Any

import torch
from torch import Tensor

from qcompile.ir import ops
from qcompile.ir.state.base import State


def empty(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> State:
    return k[:, :, :0], v[:, :, :0]


def resume(state: State, q: Tensor, k: Tensor, v: Tensor, padding: Tensor, *settings: Any) -> tuple[Tensor, State]:
    """`padding` covers every position so far, as transformers' `attention_mask` does. The state keeps its dtype."""
    keys, values = (torch.cat([old, new.to(old.dtype)], 2) for old, new in zip(state, (k, v), strict=True))
    y = ops.attention(q, keys.to(q.dtype), values.to(q.dtype), padding, *settings)
    _, _, _, window, _, chunk, *_ = settings
    seen = slice(-(window or chunk), None)
    return y, (keys[:, :, seen], values[:, :, seen])
