"""The ways in which a GGUF tensor differs from transformers' parameter.

Most are moves of whole rows, which keep a row's codes. Those are functions on the rows' numbers: a tensor with the
parameter's shape less its last axis, or with all of its shape for a vector.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.external.gguf.rules import setting

Move = Callable[[Tensor, Any], Tensor]  # of numbers, given the config


@dataclass(frozen=True)
class Transform:
    rows: Move | None = None
    columns: Move | None = None
    split: Callable[[Tensor, Any], Sequence[Tensor]] | None = None  # a file may also hold the tensor whole
    into: tuple[str, ...] = ()  # the parts' roles
    turned: tuple[str, ...] = ()  # those parts whose last two axes are swapped. Codes cannot be, so this is only read
    to_file: Callable[[Tensor], Tensor] | None = None  # of the values
    from_file: Callable[[Tensor], Tensor] | None = None
    is_transposed: bool = False  # the parameter is `[inputs, outputs]`


def _pairs_together(rows: Tensor, config: Any) -> Tensor:
    """transformers rotates a channel with the one half a head away, and these architectures with its neighbour."""
    return rows.view(-1, 2, setting(config, "head_dim") // 2).mT.flatten()


def _queries_first(rows: Tensor, config: Any) -> Tensor:
    """From each key head beside its queries and its values, to all queries, all keys and all values."""
    size, heads = setting(config, "head_dim"), config.num_attention_heads
    groups = rows.view((len(rows) // size - heads) // 2, -1, size)
    return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])


def _values_in_turns(rows: Tensor, config: Any) -> Tensor:
    """From the value heads of each key head together, to one for each key head in turn. They are the last rows."""
    heads = config.linear_num_value_heads
    size = 1 if len(rows) == heads else config.linear_value_head_dim
    others, values = rows.split([len(rows) - heads * size, heads * size])
    return torch.cat([others, values.view(config.linear_num_key_heads, -1, size).transpose(0, 1).flatten()])


def _without_gates(rows: Tensor, config: Any) -> Sequence[Tensor]:
    """From the queries, keys, values and gates of each key head, to all of the first three, and all gates."""
    groups, size = rows.view(config.linear_num_key_heads, -1), config.linear_key_head_dim
    *inputs, gates = (x.flatten() for x in groups.split([size, size, *[groups.shape[1] // 2 - size] * 2], 1))
    return torch.cat(inputs), gates


def _keys_and_values(rows: Tensor, config: Any) -> Sequence[Tensor]:
    return rows.view(config.num_attention_heads, -1).split([config.qk_nope_head_dim, config.v_head_dim], 1)


def halves(*into: str) -> Transform:
    return Transform(split=lambda rows, _: rows.chunk(2, -1), into=into)


def named(role: str) -> Transform:
    return Transform(split=lambda rows, _: [rows], into=(role,))


PAIRS_TOGETHER = Transform(_pairs_together)
QUERIES_FIRST = Transform(_queries_first)
VALUES_IN_TURNS = Transform(_values_in_turns)
READS_VALUES_IN_TURNS = Transform(columns=_values_in_turns)
EVEN_ROWS_FIRST = Transform(lambda rows, _: torch.cat([rows[..., 0::2], rows[..., 1::2]], -1))
WITHOUT_GATES = Transform(split=_without_gates, into=("attn_qkv", "attn_gate"))
KEYS_AND_VALUES = Transform(split=_keys_and_values, into=("attn_k_b", "attn_v_b"), turned=("attn_k_b",))
SQUEEZED = Transform(lambda rows, _: rows.squeeze(-1))
AS_COLUMN = Transform(lambda rows, _: rows[..., None])
TRANSPOSED = Transform(is_transposed=True)
PLUS_ONE = Transform(to_file=lambda x: x + 1, from_file=lambda x: x - 1)
MINUS_EXP = Transform(to_file=lambda x: -x.exp(), from_file=lambda x: (-x).log())
