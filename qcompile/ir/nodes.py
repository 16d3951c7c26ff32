"""Functions that read and edit the nodes of a program."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.basis import Basis
from qcompile.ir.ops import EMBEDDINGS, LINEARS, PRODUCTS, aten, qc
from qcompile.ir.program import Constant, Program, TensorType, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.system.torch_private import OpOverload, schema_of


def is_call(value: object, *targets: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and value.target in targets


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result depends only on the same element of the broadcast inputs."""
    if node.target in (qc.activation.default, aten._to_copy.default):
        return True
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags


def is_random(node: Node) -> bool:
    """Whether the op draws random numbers. Attention and dropout have torch's tag, but draw none in inference."""
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(args_of(node)[4])
    if getattr(node.target, "__name__", "").partition(".")[0].endswith("dropout"):
        return bool(args_of(node)[1] and args_of(node)[2])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def args_of(node: Node) -> tuple[Any, ...]:
    """An op's arguments in its schema's order, however they were passed, with defaults filled in."""
    if not isinstance(node.target, OpOverload):
        return node.args
    if len(args := node.args) == len(_argument_names(node.target)):
        return args
    omitted = schema_of(node.target).arguments[len(args) :]
    return (*args, *(node.kwargs.get(argument.name, argument.default_value) for argument in omitted))


@functools.cache
def _argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema_of(op).arguments)


def arguments_of(node: Node) -> dict[str, Any]:
    """`args_of`, by their names in the op's schema. Anything but an op has none."""
    if not isinstance(node.target, OpOverload):
        return {}
    return dict(zip(_argument_names(node.target), args_of(node), strict=True))


def packet_of(node: Node) -> Any:
    """The op without its overload, such as `aten.add`, or `None`."""
    return getattr(node.target, "overloadpacket", None)


def tensor_inputs(node: Node) -> list[Node]:
    return [value for value in node.all_input_nodes if is_tensor(value)]


def reachable(
    start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]] = lambda node: node.all_input_nodes
) -> set[Node]:
    """`start`, and every node that following `neighbours` leads to. By default, all that `start` depends on."""
    pending = list(seen := set(start))
    while pending:
        pending += (unseen := set(neighbours(pending.pop())) - seen)
        seen |= unseen
    return seen


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def either_order(node: object, targets: Sequence[object]) -> Iterator[tuple[Any, Any]]:
    """The operands of a plain sum or product, both ways round."""
    if is_call(node, *targets):
        left, right, *alpha = args_of(node)
        if alpha in ([], [1]):
            yield from ((left, right), (right, left))


def weight_of(layer: Node) -> Node:
    """The weight operand of a linear, of experts or of an embedding, float or packed."""
    return args_of(layer)[0 if layer.target is aten.embedding.default else 1]


def bias_of(layer: Node) -> Node | None:
    return args_of(layer)[2] if layer.target in LINEARS else None


def order_of(layer: Node) -> Node | None:
    """The order in which a packed linear loads its input's channels, if it has one."""
    return args_of(layer)[3] if layer.target is qc.linear.default else None


def chosen_of(experts: Node) -> Node:
    return args_of(experts)[2]


def expert_count(experts: Node) -> int:
    return args_of(experts)[3] if experts.target is qc.experts.default else shape_of(weight_of(experts))[0]


def has_cacheable_mask(attention: Node) -> bool:
    """Whether an attention is causal, and has no `mask` other than an indexer's choice."""
    mask, _, causal = args_of(attention)[4:7]
    return causal and (mask is None or mask.target is qc.top_keys.default)


def is_layer(node: Node) -> bool:
    """Whether this is a linear, experts or an embedding whose weight is a constant matrix, or a stack of them."""
    if node.target not in PRODUCTS + EMBEDDINGS or not is_constant(weight := weight_of(node)):
        return False
    return len(shape_of(weight)) == 2 + (node.target is qc.float_experts.default)


def layers_of(program: Program) -> list[Node]:
    return list(filter(is_layer, program.graph.nodes))


def layer_name(layer: Node) -> str:
    """The layer's name in the source checkpoint."""
    return weight_of(layer).meta["name"].removesuffix(".weight")


def describe(node: Node) -> str:
    """Name a node for the report or for an error message."""
    if node.op in ("placeholder", "output"):
        return f"the model's {'input' if node.op == 'placeholder' else 'output'}"
    if is_constant(node):
        return f"the constant {node.meta['name']}"
    return f"node {node.name}" + (f" ({node.meta['origin']})" if node.meta.get("origin") else "")


def insert(before: Node, target: Any, *args: Any, type: TensorType | None, **kwargs: Any) -> Node:
    """Insert a call just ahead of `before`, with the same origin in the source."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta["origin"] = before.meta.get("origin")
    if type:
        node.meta["type"] = type
    return node


def cast(before: Node, x: Node, dtype: torch.dtype) -> Node:
    """Return `x` in `dtype`, inserting a cast ahead of `before` if it needs one."""
    if type_of(x).dtype == dtype:
        return x
    return insert(before, aten._to_copy.default, x, dtype=dtype, type=replace(type_of(x), dtype=dtype))


def permuted(before: Node, x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(shape_of(x)[axis] for axis in axes)
    return insert(before, aten.permute.default, x, list(axes), type=replace(type_of(x), shape=shape))


def rewrite(node: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Replace `node` by another call with the same type."""
    return replace_node(node, insert(node, target, *args, type=type_of(node), **kwargs))


def replace_node(node: Node, by: Node) -> Node:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)
    return by


def insert_constant(before: Node, name: str, constant: Constant) -> Node:
    """Insert a node for one use of a constant. `name` may be any text, so it goes in `meta` and not in `node.name`."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("get_attr", "constant")
    node.meta.update(constant=constant, name=name, type=constant.type)
    return node


def set_operand(node: Node, position: int, constant: Constant | None, name: str = "") -> None:
    """Set `node`'s operand at `position` to `constant`. It takes the old constant's name, or else `name`."""
    old = node.args[position]
    new = insert_constant(node, old.meta["name"] if is_constant(old) else name, constant) if constant else None
    node.update_arg(position, new)
    if is_constant(old) and not old.users:
        node.graph.erase_node(old)


def map_operand(node: Node, position: int, function: Callable[[Tensor], Tensor], basis: Basis | None = None) -> None:
    """Replace `node`'s constant at `position`, if any, by `function` of it. Its other users keep the old value.

    For experts' weights, `function` is applied to each matrix in turn.
    """
    if node.target is qc.float_experts.default:
        function = functools.partial(_on_each, function)
    if is_constant(old := node.args[position]):
        set_operand(node, position, constant_of(old).map(function, basis))


def _on_each(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # the gradient of each write below would copy the whole stack
        return torch.stack([function(matrix) for matrix in matrices])
    result = matrices.new_empty(matrices.shape)
    for index, matrix in enumerate(matrices):
        result[index] = function(matrix)
    return result


def rewrite_packed(layer: Node, x: Node, weight: Constant, order: Node | None = None) -> Node:
    """Replace a float layer by its op on the packed `weight`. `x` is a product's input, and a lookup ignores it."""
    packed = insert_constant(layer, weight_of(layer).meta["name"], weight)
    if layer.target is aten.embedding.default:
        return rewrite(layer, qc.embedding.default, layer.args[1], packed, type_of(layer).dtype)
    if layer.target is qc.float_experts.default:
        return rewrite(layer, qc.experts.default, x, packed, chosen_of(layer), expert_count(layer))
    return rewrite(layer, qc.linear.default, x, packed, bias_of(layer), order)


def remove_dead(graph: fx.Graph) -> None:
    """Erase the nodes that nothing uses, which is safe since every op is pure. Assertions on sizes stay."""
    for node in reversed(graph.nodes):
        is_kept = node.op in ("placeholder", "output") or node.target is aten._assert_scalar.default
        if not node.users and not is_kept:
            graph.erase_node(node)
