"""Join the pieces of a checkpoint into a stack of experts, and cut a stack into them. No code changes either way.

Pieces that differ in their scheme, or an expert's gate and up with different orders, cannot be one packed weight. The
stack then becomes several in the graph. Each gives zeros for the experts that it lacks, so their results add up.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.formats.external.checkpoint import Checkpoint, encoding_of, joined
from qcompile.formats.external.names import Names, Piece
from qcompile.formats.external.sites import Site
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import args_of, insert, insert_constant, layer_name, remove_dead, replace_node
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, TensorType, shape_of, type_of

Pieces = Mapping[Piece, QuantizedLayer]  # of one stack, in the order of its experts


def bias_of(stack: str) -> str:
    """The name that transformers gives to the biases of a stack's experts, which are a matrix `[E, N]`."""
    return f"{stack}_bias"


def site_of(piece: Piece, stack: Site) -> Site:
    """The site of a piece, as that of a plain linear."""
    rows = stack.rows // stack.experts // piece.roles
    return replace(
        stack, parameter=f"{piece.name}.weight", rows=rows, is_transposed=False, experts=0, stack=piece.stack
    )


def stacked_floats(pieces: Mapping[Piece, Constant], dtype: torch.dtype) -> Constant:
    """Join the pieces' float weights into `[E, N, K]`, or their biases into `[E, N]`."""
    first, *_, last = *pieces, *pieces
    rows, *columns = pieces[first].type.shape
    shape = last.expert + 1, rows * first.roles, *columns

    def load() -> Tensor:
        whole = torch.empty(shape, dtype=dtype)
        for piece, value in pieces.items():
            whole.flatten(0, 1)[piece.rows(shape[1])] = value.load()
        return whole

    return Constant(TensorType(shape, dtype), load)


def stacked(pieces: Pieces) -> QuantizedLayer | None:
    """Join pieces into one packed layer. `None` if they differ too much."""
    orders: dict[int, QuantizedLayer] = {}
    for piece, layer in pieces.items():
        first = orders.setdefault(piece.expert, layer)
        if not (layer.weight.format and not layer.after and _key(layer.order) == _key(first.order)):
            return None
    if len(set(map(_scheme, pieces.values()))) > 1:
        return None
    piece, layer = next(iter(pieces.items()))
    rows = torch.arange(len(pieces) * layer.weight.type.shape[0]) if piece.is_interleaved else None
    rows = None if rows is None else rows.view(len(orders), piece.roles, -1).mT.flatten()
    return replace(joined(list(pieces.values()), rows), order=_order_of(list(orders.values())))


def _key(value: Constant | Tensor | int | None) -> Hashable:
    value = value.load() if isinstance(value, Constant) else value
    return value.numpy().tobytes() if isinstance(value, Tensor) else value


def _scheme(layer: QuantizedLayer) -> Hashable:
    """A key that is equal for the layers that one kernel can run, given an order for each."""
    stored = layer.weight.format and replace(encoding_of(layer), scale_dtype=torch.float32)
    return stored, layer.rounding, tuple(map(_key, layer.before)), tuple(map(_key, layer.after))


def _order_of(experts: Sequence[QuantizedLayer]) -> Constant | None:
    """The order of the inputs that all the experts share, or else a row for each."""
    if len({_key(layer.order) for layer in experts}) == 1:
        return experts[0].order
    plain = torch.arange(experts[0].weight.type.shape[1], dtype=torch.int32)
    return Constant.of(torch.stack([layer.order.load() if layer.order else plain for layer in experts]))


@dataclass(frozen=True)
class _Part:
    """Those pieces of a stack that have one role and one scheme."""

    pieces: Pieces

    @property
    def name(self) -> str:
        return next(iter(self.pieces)).name

    def weight(self, dtype: torch.dtype) -> Constant:
        """Its matrices `[E, N, K]`, for the graph. Packed ones are replaced before they are read."""
        weights = [layer.weight for layer in self.pieces.values()]
        shape = len(weights), *weights[0].type.shape
        return Constant(TensorType(shape, dtype), lambda: torch.stack([weight.float() for weight in weights]))

    def layer(self) -> QuantizedLayer:
        first, *_ = layers = list(self.pieces.values())
        return replace(joined(layers), order=_order_of(layers)) if first.weight.format else first


def split_in_graph(program: Program, pieces: Pieces) -> dict[str, QuantizedLayer]:
    """Put several float stacks in place of the one that these pieces make. Return the layers to attach to them."""
    first, *_, last = *pieces, *pieces
    roles: list[dict[Hashable, dict[Piece, QuantizedLayer]]] = [{} for _ in range(first.roles)]
    for piece, layer in pieces.items():
        roles[piece.role].setdefault(_scheme(layer), {})[piece] = layer
    parts = [list(map(_Part, role.values())) for role in roles]
    for node in [node for node in program.find(qc.float_experts.default) if layer_name(node) == first.stack]:
        whole, each = type_of(node), type_of(node).with_width(shape_of(node)[-1] // first.roles)
        add = functools.partial(insert, node, aten.add.Tensor, type=each)
        sums = [functools.reduce(add, [_product(node, part, last.expert + 1, each) for part in role]) for role in parts]
        if first.is_interleaved:
            pairs = insert(node, aten.stack.default, sums, -1, type=replace(each, shape=(*each.shape, first.roles)))
            replace_node(node, insert(node, aten.flatten.using_ints, pairs, -2, -1, type=whole))
        else:
            replace_node(node, insert(node, aten.cat.default, sums, -1, type=whole) if sums[1:] else sums[0])
    remove_dead(program.graph)
    return {part.name: part.layer() for role in parts for part in role}


def _product(node: Node, part: _Part, count: int, result: TensorType) -> Node:
    x, weight, chosen = args_of(node)
    if len(part.pieces) < count:
        places = torch.full((count,), -1)
        places[[piece.expert for piece in part.pieces]] = torch.arange(len(part.pieces))
        table = insert_constant(node, f"{part.name}.experts", Constant.of(places))
        chosen = insert(node, aten.index.Tensor, table, [chosen], type=type_of(chosen))
    matrices = insert_constant(node, part.name, part.weight(type_of(weight).dtype))
    return insert(node, qc.float_experts.default, x, matrices, chosen, type=result)


def in_pieces(checkpoint: Checkpoint, names: Names, *, in_halves: bool) -> Checkpoint:
    """Replace each packed stack, and its biases, by pieces. To read those in order loads each stack once."""
    layers, floats, sites = dict[str, QuantizedLayer](), dict(checkpoint.floats), dict(checkpoint.sites)
    loaded = functools.lru_cache(maxsize=1)(lambda weight: weight.load())

    def load(weight: Constant, rows: slice) -> PackedWeight:
        return (part := loaded(weight)[rows]).with_tensors(**{k: x.contiguous() for k, x in part.tensors.items()})

    for name, layer in checkpoint.layers.items():
        if not sites[name].experts:
            layers[name] = layer
            continue
        stack, biases, is_each = sites.pop(name), floats.pop(bias_of(name), None), layer.has_expert_orders
        for piece in names.cuts(name, in_halves=in_halves)[0]:
            site, rows = site_of(piece, stack), piece.rows(stack.rows // stack.experts)
            matrix, stored = TensorType((site.rows, site.columns), layer.weight.type.dtype), encoding_of(layer)
            weight = Constant(matrix, functools.partial(load, layer.weight, rows), replace(stored, rows=site.rows))
            order = Constant.of(layer.order.load()[piece.expert]) if layer.order and is_each else layer.order
            layers[piece.name] = replace(layer, weight=weight, order=order)
            sites[piece.name] = replace(site, has_bias=bool(biases))
            if biases:
                load_bias = functools.partial(_rows_of, biases, rows)
                floats[f"{piece.name}.bias"] = Constant(replace(biases.type, shape=(site.rows,)), load_bias)
    return replace(checkpoint, layers=layers, floats=floats, sites=sites)


def _rows_of(biases: Constant, rows: slice) -> Tensor:
    return biases.load().flatten()[rows]
