"""Let attention run on a latent `c`, where one linear makes every head's keys and values from it (multi-head latent
attention). The KV cache then holds `c` and not the heads, which is several times smaller.

With `k = [c K', r]` and `v = c V'` for each head's matrices `K` and `V`, and a part `r` that all heads share:

    q k' = [q1 K, q2] [c, r]'        softmax(s) v = (softmax(s) c) V'

So `K` moves to the queries and `V` to the result. Each is a stack of experts, of which head `h` chooses the `h`-th.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.nodes import (
    args_of,
    bias_of,
    has_cacheable_mask,
    insert,
    insert_constant,
    is_call,
    is_layer,
    layer_name,
    order_of,
    permuted,
    remove_dead,
    replace_node,
    weight_of,
)
from qcompile.ir.ops import LINEARS, RESHAPES, aten, qc
from qcompile.ir.program import Constant, Program, Size, TensorType, constant_of, shape_of, type_of
from qcompile.passes.fuse import stack
from qcompile.passes.lower import Lowering

_SWAP = [0, 2, 1, 3]  # between [B, L, H, D] and [B, H, L, D]


class _Latent(NamedTuple):
    linear: Node  # gives each head `width` channels of its keys, and then its values
    width: int
    shared: Node  # `r`, as [B, 1, L, width]


def absorb_latents(program: Program, lowering: Lowering) -> None:
    for node in program.find(qc.attention.default):
        if (latent := latent_of(program, node)) and layer_name(latent.linear) not in lowering.kept:
            _absorb(node, latent)
    remove_dead(program.graph)


def latent_of(program: Program, attention: Node) -> _Latent | None:
    """What this pass would cache in place of the attention's heads. Any other op on its keys would prevent that."""
    if not program.signature.language_model:
        return None
    q, k, v, *_ = args_of(attention)
    parts, axis = args_of(k) if is_call(k, aten.cat.default) else ((), 0)
    if not has_cacheable_mask(attention) or len(parts) != 2 or axis not in (-1, 3) or not is_call(v, aten.slice.Tensor):
        return None
    (own, spread), both = parts, args_of(v)[0]
    (batch, heads, length, total), width = shape_of(both), shape_of(own)[3]
    if own.target is not v.target or (own.args, v.args) != ((both, 3, 0, width), (both, 3, width, total)):
        return None
    if not is_call(spread, aten.expand.default) or shape_of(shared := args_of(spread)[0])[:-1] != (batch, 1, length):
        return None
    if not is_call(both, aten.permute.default) or list(args_of(both)[1]) != _SWAP or shape_of(q)[1] != heads:
        return None
    linear = args_of(both)[0]
    while is_call(linear, *RESHAPES):
        linear = args_of(linear)[0]
    if linear.target not in LINEARS or not is_layer(linear) or bias_of(linear) or shape_of(linear)[-1] != heads * total:
        return None
    is_smaller = 2 * shape_of(weight_of(linear))[1] + shape_of(shared)[3] < heads * (shape_of(k)[3] + shape_of(v)[3])
    is_by_token = shape_of(linear)[:-1] in ((batch, length), (batch, 1, length))
    return _Latent(linear, width, shared) if is_smaller and is_by_token else None


def _absorb(node: Node, latent: _Latent) -> None:
    q, _, v, *settings = args_of(node)
    (batch, heads, length, key_width), value_width = shape_of(q), shape_of(v)[3]
    weight, c = weight_of(latent.linear), args_of(latent.linear)[0]
    rank, (to_latent, to_values) = shape_of(c)[-1], _matrices(constant_of(weight), heads, latent.width)

    def add(target: Any, shape: tuple[Size, ...], *args: Any, dtype: torch.dtype | None = None) -> Node:
        return insert(node, target, *args, type=TensorType(shape, dtype or type_of(node).dtype))

    def by_head(x: Node, matrices: Constant, width: int) -> Node:
        operands = permuted(node, x, _SWAP), insert_constant(node, weight.meta["name"], matrices), chosen
        op, count = (qc.experts.default, [heads]) if matrices.format else (qc.float_experts.default, [])
        return permuted(node, add(op, (batch, length, heads, width), *operands, *count), _SWAP)

    ids = node.graph.find_nodes(op="placeholder")[0]
    sizes = [insert(node, aten.sym_size.int, ids, axis, type=None) for axis in (0, 1)]
    numbers = insert_constant(node, "heads", Constant.of(torch.arange(heads, device="cpu")))
    chosen = add(aten.expand.default, (batch, length, heads), numbers, [*sizes, heads], dtype=torch.int64)
    if order := order_of(latent.linear):
        c = add(qc.permute_channels.default, shape_of(c), c, order)
    if len(shape_of(c)) == 3:
        c = add(aten.unsqueeze.default, (batch, 1, length, rank), c, 1)

    bounds = (0, latent.width), (latent.width, key_width)
    own, rest = (add(aten.slice.Tensor, (batch, heads, length, end - start), q, 3, start, end) for start, end in bounds)
    width = rank + key_width - latent.width
    queries = add(aten.cat.default, (batch, heads, length, width), [by_head(own, to_latent, rank), rest], 3)
    keys = add(aten.cat.default, (batch, 1, length, width), [c, latent.shared], 3)
    mixed = add(qc.attention.default, (batch, heads, length, rank), queries, keys, c, *settings)
    replace_node(node, by_head(mixed, to_values, value_width))


def _matrices(weight: Constant, heads: int, width: int) -> tuple[Constant, Constant]:
    """The stacks of `K'` and `V`. `V` keeps its codes. `K'` cannot, since it is transposed, and takes 16 bits."""
    (rows, rank), dtype = weight.type.shape, weight.type.dtype
    each = rows // heads

    def floats() -> Tensor:
        return (weight.float() if weight.format else weight.stored()).view(heads, each, rank)

    def packed_values() -> Any:
        return stack([head[width:] for head in weight.load().chunks(heads)])

    narrow = torch.float16 if weight.format and dtype.itemsize > 2 else dtype
    keys = Constant(TensorType((heads, rank, width), narrow), lambda: floats()[:, :width].mT)
    if weight.format is None:
        return keys, Constant(TensorType((heads, each - width, rank), dtype), lambda: floats()[:, width:])
    kept = replace(weight.format, rows=heads * (each - width))
    return keys, Constant(TensorType((kept.rows, rank), dtype), packed_values, kept)
