"""Lower a program for one device: replace each op that has a generated kernel by a `launch` of its `KernelSpec`.

`launch` computes `oracle(spec, ...)`, which equals the op it replaces. Its `meta["layers"]` names the source's layers.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from qcompile.codegen.oracle import Operands, oracle
from qcompile.codegen.spec import (
    EmbeddingSpec,
    FloatFormat,
    Format,
    KernelSpec,
    LinearSpec,
    Norm,
    RowSpec,
    RowTransform,
    Weight,
)
from qcompile.ir.interpreter import Placement
from qcompile.ir.layers import unrounded
from qcompile.ir.nodes import (
    args_of,
    bias_of,
    cast,
    chosen_of,
    expert_count,
    insert,
    insert_constant,
    is_call,
    is_layer,
    layer_name,
    only_user,
    order_of,
    reachable,
    remove_dead,
    replace_node,
    weight_of,
)
from qcompile.ir.ops import EMBEDDINGS, EXPERTS, PRODUCTS, ROW_TRANSFORMS, aten, qc
from qcompile.ir.program import Constant, Program, constant_of, is_constant, is_tensor, shape_of, type_of

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def launch(spec: KernelSpec, x: Tensor, weight: Weight | None, *others: Tensor | None) -> Tensor:
    return oracle(spec, x, weight, Operands((), *others))


class Launch(NamedTuple):
    """The arguments of a `launch` node."""

    spec: KernelSpec
    x: Node
    weight: Node | None = None
    bias: Node | None = None
    gain: Node | None = None
    shift: Node | None = None
    order: Node | None = None
    residual: Node | None = None
    chosen: Node | None = None


def format_for(weight: Constant, experts: int = 0) -> Format:
    """The weight's format in a kernel spec. With a count of `experts`, the format of one expert's matrix."""
    if weight.format:
        return replace(weight.format, rows=weight.format.rows // (experts or 1))
    dtype = weight.type.dtype if weight.type.dtype in _KERNEL_DTYPES else torch.float32
    return FloatFormat(*weight.type.shape[-2:], dtype)  # type: ignore[call-arg]


class Lowering(NamedTuple):
    """The settings of the passes for one device, which take it in place of a recipe."""

    placement: Placement
    exact_activations: bool = False
    kept: Collection[str] = ()  # linears that must stay linears, since an adapter runs beside them


def lower(program: Program, lowering: Lowering) -> None:
    placement, exact_activations = lowering.placement, lowering.exact_activations
    for node in program.graph.nodes:
        if node.op != "get_attr":
            _place(node, placement)
    scalings = set(filter(_scales_products, program.find(aten.mul.Tensor)))
    nodes = [node for node in program.graph.nodes if is_tensor(node) and type_of(node).dtype in _KERNEL_DTYPES]
    heads = _heads(program)
    for node in nodes:
        if is_layer(node) and constant_of(weight_of(node)).numel:
            _lower_layer(node, exact_activations, node in heads)
    remove_dead(program.graph)
    for node in nodes:
        if node.users and (call := _scaling_call(node) if node in scalings else _row_call(node)):
            replace_node(node, insert(node, launch, *call, type=type_of(node)))
    remove_dead(program.graph)


def _place(node: Node, placement: Placement) -> None:
    """Set a node's device, widen the dtypes that the device does not compute in, and drop casts that become no-ops."""
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), placement)  # type: ignore[assignment]
    if is_tensor(node):
        node.meta["type"] = replace(type_of(node), dtype=placement.dtype(type_of(node).dtype))
        if node.target is aten._to_copy.default and type_of(x := args_of(node)[0]) == type_of(node):
            replace_node(node, x)


def _heads(program: Program) -> set[Node]:
    """A language model's products that have an output for each token, and feed no other product."""
    if (limits := program.signature.language_model) is None:
        return set()
    wide = [x for x in program.find(*PRODUCTS) if type_of(x).shape[-1:] == (limits.vocabulary,)]
    return set(wide) - reachable(x for node in program.find(*PRODUCTS) for x in node.all_input_nodes)


def _lower_layer(node: Node, exact_activations: bool, is_head: bool) -> None:
    weight, args, result = weight_of(node), args_of(node), type_of(node)
    stored, late_bias = format_for(constant_of(weight)), None
    if node.target in EMBEDDINGS:
        ids = args[1 if node.target is aten.embedding.default else 0]
        call = Launch(EmbeddingSpec(stored, result.dtype), cast(node, ids, torch.int64), weight)
    elif node.target in EXPERTS:
        count, chosen = expert_count(node), chosen_of(node)
        (x, rounding), each = unrounded(args[0]), format_for(constant_of(weight), count)
        fan = 1 if shape_of(x)[:-1] == shape_of(chosen) else shape_of(chosen)[-1]
        spec = LinearSpec(each, result.dtype, RowTransform(rounding=rounding), exact_activations=exact_activations)
        call = Launch(replace(spec, experts=count, fan=fan), x, weight, chosen=chosen)
    else:
        bias, order = bias_of(node), order_of(node)
        if bias is not None and not (is_constant(bias) and shape_of(bias) == result.shape[-1:]):
            bias, late_bias = None, bias
        # Each linear rounds its own input, even a shared one, since only then can its kernel multiply integers.
        x, rounding = (args[0], None) if order else unrounded(args[0])
        prologue = RowTransform(permute=order is not None, rounding=rounding)
        spec = LinearSpec(stored, result.dtype, prologue, bias is not None, exact_activations=exact_activations)
        call = Launch(replace(spec, logits=is_head), x, weight, bias, order=order)
    lowered = insert(node, launch, *call, type=result)
    lowered.meta["layers"] = (layer_name(node),)
    replace_node(node, insert(node, aten.add.Tensor, lowered, late_bias, type=result) if late_bias else lowered)


def _row_call(node: Node) -> Launch | None:
    if node.target not in ROW_TRANSFORMS:
        return None
    x, *rest = args_of(node)
    if not isinstance(width := shape_of(x)[-1], int) or not all(is_constant(n) for n in rest if isinstance(n, Node)):
        return None
    spec = partial(RowSpec, width, type_of(node).dtype)
    if node.target is qc.permute_channels.default:
        return Launch(spec(RowTransform(permute=True)), x, order=rest[0])
    if node.target is qc.hadamard.default:
        return Launch(spec(RowTransform(hadamard=rest[0])), x)
    if node.target is qc.round_activations.default:
        return Launch(spec(RowTransform(rounding=unrounded(node)[1])), x)
    gain, shift, eps, centre = rest
    transform = RowTransform(Norm.LAYER if centre else Norm.RMS, eps, gain is not None, shift is not None)
    return Launch(spec(transform), x, gain=gain, shift=shift)


def _scales_products(node: Node) -> bool:
    """Whether a product multiplies each channel by a constant, on its way to linears and nothing else."""
    x, factors = args_of(node)
    if not (is_constant(factors) and is_tensor(x) and type_of(x) == type_of(node) and not is_constant(x)):
        return False
    later = reachable(node.users, lambda user: user.users if user.target in ROW_TRANSFORMS else ())
    is_for_products = all(user.target in PRODUCTS or user.target in ROW_TRANSFORMS for user in later)
    return is_for_products and len(shape_of(factors)) == 1 and shape_of(factors) == shape_of(x)[-1:]


def _scaling_call(node: Node) -> Launch:
    """Scales become a gain, which can join the linears' kernel. If a norm comes before them, they join its own."""
    x, factors = args_of(node)
    before = Launch(*args_of(x)) if is_call(x, launch) and only_user(x) is node else None
    if not (before and isinstance(before.spec, RowSpec) and before.spec.transform.norm):
        return Launch(RowSpec(shape_of(x)[-1], type_of(node).dtype, RowTransform(gain=True)), x, gain=factors)

    def scaled(vector: Node) -> Node:
        own, scales = constant_of(vector), constant_of(factors)
        product = Constant(replace(own.type, dtype=torch.float32), lambda: own.stored().float() * scales.stored())
        return insert_constant(node, vector.meta["name"], product)

    spec = replace(before.spec, transform=replace(before.spec.transform, gain=True))
    gain, shift = scaled(before.gain) if before.gain else factors, before.shift and scaled(before.shift)
    return before._replace(spec=spec, gain=gain, shift=shift)
