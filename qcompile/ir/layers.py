"""`QuantizedLayer`: one layer's weight and the transforms around it, apart from any graph.

Checkpoint readers and writers, the `torch.compile` backend and own-code models all move layers between graphs in this
form.
"""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir import ops
from qcompile.ir.basis import Basis, BasisStep, Kind
from qcompile.ir.nodes import (
    args_of,
    cast,
    chosen_of,
    insert,
    insert_constant,
    is_call,
    layer_name,
    order_of,
    remove_dead,
    rewrite_packed,
    set_operand,
    weight_of,
)
from qcompile.ir.ops import EMBEDDINGS, aten, qc
from qcompile.ir.program import SCALING, Constant, Program, TensorType, constant_of, is_constant, shape_of, type_of
from qcompile.ir.rounding import Rounding

DIVISORS = ".divisors"  # the suffix of the name of a `QuantizedLayer.divisors` in a graph
_ORDERS = ".orders"  # and that of an order with a row for each expert

Mixing = int | Tensor
"""A transform at run time: a block size for `ops.hadamard`, or a matrix `M` that maps each block `x` to `x M`."""


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """A layer that computes `after(rounding(before(x * scales / divisors)[order]) W' + bias)`.

    `W [outputs, inputs]` is in float if only the transforms were applied. An embedding has no input transforms.
    """

    weight: Constant
    order: Constant | None = None  # int32. Experts may have a row of it for each
    before: tuple[Mixing, ...] = ()
    after: tuple[Mixing, ...] = ()
    rounding: Rounding | None = None
    scales: Constant | None = None  # channel scales that could not be folded into the layer before
    divisors: Constant | None = None  # such scales as AWQ's checkpoints store them after an activation
    rotation: str | None = None  # the kind of rotation that `before` is, if a pass made it

    @classmethod
    def of(cls, node: Node) -> Self:
        """Read a linear, experts or a lookup out of a graph, with the transforms that passes put on its input."""
        weight = constant_of(weight_of(node))
        if node.target in EMBEDDINGS:
            return cls(weight)
        x, rounding = unrounded(args_of(node)[0])
        order, before, rotation = order_of(node), list[Mixing](), None
        if not order and is_call(x, qc.permute_channels.default):
            x, order = args_of(x)
        elif not order and is_call(x, aten.gather.default) and (order := _expert_orders(x)):
            x = args_of(args_of(x)[0])[0]
        while is_call(x, qc.hadamard.default):
            rotation, (x, block) = x.meta.get("rotation"), args_of(x)
            before.insert(0, block)
        factor = args_of(x)[1] if is_call(x, aten.mul.Tensor, aten.div.Tensor) else None
        scales = constant_of(factor) if is_constant(factor) and x.meta.get("is_scaling") else None
        divisors = constant_of(factor) if is_constant(factor) and factor.meta["name"].endswith(DIVISORS) else None
        permutation = constant_of(order) if order else None
        return cls(weight, permutation, tuple(before), (), rounding, scales, divisors, rotation)

    @property
    def transforms_input(self) -> bool:
        """Whether anything but rounding is done to the input."""
        return bool(self.order or self.before or self.scales or self.divisors)

    @property
    def has_expert_orders(self) -> bool:
        return self.order is not None and len(self.order.type.shape) > 1

    def folded(self) -> Tensor:
        """Return the float32 weight with every input transform folded into it, except the rounding."""
        weight = self.weight.float()
        if self.order:
            places = torch.atleast_2d(self.order.load().argsort())[:, None]  # [E or 1, 1, K]
            weight = weight.reshape(len(places), -1, weight.shape[-1]).take_along_dim(places, -1).view(weight.shape)
        for mixing in reversed(self.before):
            weight = mix(weight, mixing if isinstance(mixing, int) else mixing.T)
        weight = weight * self.scales.float() if self.scales else weight
        return weight / self.divisors.float() if self.divisors else weight

    def basis_after(self, source: Basis) -> Basis:
        """The basis of a checkpoint's weight. Its `divisors` are left out: they belong to the module before it."""
        rows, columns = self.weight.type.shape
        inputs = [_undoing(x if isinstance(x, int) else x.T, columns) for x in self.before]
        inputs += [BasisStep(Kind.PERMUTE, self.order.load())] if self.order else []
        return source.then(tuple(inputs), tuple(_undoing(x, rows) for x in reversed(self.after)))


def _undoing(mixing: Mixing, width: int) -> BasisStep:
    if isinstance(mixing, int):
        return BasisStep(Kind.HADAMARD, mixing)
    return BasisStep(
        Kind.MIX, torch.linalg.inv_ex(mixing.float()).inverse, torch.arange(width).view(-1, 1, len(mixing))
    )


def mix(x: Tensor, mixing: Mixing) -> Tensor:
    if isinstance(mixing, int):
        return ops.hadamard(x, mixing)
    return (x.unflatten(-1, (-1, len(mixing))) @ mixing.to(x)).flatten(-2)


def install(program: Program, layers: Mapping[Node, QuantizedLayer]) -> None:
    """Put `layers` in place of a canonical program's float layers. Siblings share equal transforms, so they stack."""
    shared: dict[Hashable, Node] = {}
    for node in [node for node in program.graph.nodes if node in layers]:
        layer, name, following = layers[node], layer_name(node), node.next
        if node.target not in EMBEDDINGS:
            x = args_of(node)[0]
            steps = [("scales", layer.scales), ("divisors", layer.divisors), *(("mixing", m) for m in layer.before)]
            for kind, step in (*steps, ("order", layer.order)):
                if step is not None:
                    value = step.load() if isinstance(step, Constant) else step
                    key = x, kind, value if isinstance(value, int) else value.double().numpy().tobytes()
                    if layer.order and step is layer.order and layer.has_expert_orders:
                        shared[key] = _gathered(node, x, insert_constant(node, name + _ORDERS, layer.order))
                    elif key not in shared:
                        shared[key] = _transformed(node, name, kind, x, step)
                        if change := {"scales": SCALING, "mixing": layer.rotation}.get(kind):
                            program.record(change)
                    x = shared[key]
            node.update_arg(0, rounded(node, x, layer.rounding))
        if layer.weight.format:
            node = rewrite_packed(node, args_of(node)[0], layer.weight)
        else:
            set_operand(node, node.args.index(weight_of(node)), layer.weight)
        users = list(node.users)
        y = functools.reduce(functools.partial(_transformed, following, name, "mixing"), layer.after, node)
        for user in users:
            user.replace_input_with(node, y)
    remove_dead(program.graph)


def _transformed(before: Node, name: str, kind: str, x: Node, step: Mixing | Constant) -> Node:
    result = type_of(x)
    if isinstance(step, int):
        return insert(before, qc.hadamard.default, x, step, type=result)
    if isinstance(step, Constant):
        op = {"scales": aten.mul.Tensor, "divisors": aten.div.Tensor, "order": qc.permute_channels.default}[kind]
        if kind == "divisors":
            step = replace(step, type=replace(step.type, dtype=result.dtype))
        return insert(before, op, x, insert_constant(before, f"{name}.{kind}", step), type=result)
    # Use `matmul` and not `linear`, so that the transform does not count as one of the model's layers.
    blocks = replace(result, shape=(*result.shape[:-1], result.shape[-1] // len(step), len(step)))
    split = insert(before, aten.unflatten.int, x, -1, list(blocks.shape[-2:]), type=blocks)
    matrix = insert_constant(before, f"{name}.transform", Constant.of(step, result.dtype))
    mixed = insert(before, aten.matmul.default, split, matrix, type=blocks)
    return insert(before, aten.flatten.using_ints, mixed, -2, -1, type=result)


def _gathered(experts: Node, x: Node, orders: Node) -> Node:
    """Give each chosen expert its own copy of `x`, in that expert's row of `orders`."""
    chosen = chosen_of(experts)
    shape = *shape_of(chosen), shape_of(x)[-1]
    index = insert(experts, aten.index.Tensor, orders, [chosen], type=TensorType(shape, type_of(orders).dtype))
    sizes = [-1 if own == size else size for own, size in zip(shape_of(x), shape, strict=True)]
    rows = insert(experts, aten.expand.default, x, sizes, type=replace(type_of(x), shape=shape))
    return insert(experts, aten.gather.default, rows, -1, cast(experts, index, torch.int64), type=type_of(rows))


def _expert_orders(gather: Node) -> Node | None:
    """The `orders` of a node that `_gathered` made."""
    index = args_of(gather)[2]
    lookup = args_of(index)[0] if is_call(index, aten._to_copy.default) else None
    orders = args_of(lookup)[0] if is_call(lookup, aten.index.Tensor) else None
    return orders if is_constant(orders) and orders.meta["name"].endswith(_ORDERS) else None


def rounded(before: Node, x: Node, rounding: Rounding | None) -> Node:
    """Return a node that rounds `x`. It reuses an equal node ahead of `before`, so that siblings share one."""
    if rounding is None:
        return x
    twin = next((user for user in x.users if unrounded(user) == (x, rounding) and user < before), None)
    return twin or insert(before, qc.round_activations.default, x, *rounding, type=type_of(x))


def unrounded(x: Node) -> tuple[Node, Rounding | None]:
    """The inverse of `rounded`: return the node before the rounding, and the rounding if there is one."""
    if not is_call(x, qc.round_activations.default):
        return x, None
    source, *settings = args_of(x)
    return source, Rounding(*settings)
