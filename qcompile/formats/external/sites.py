"""`Site`: the shape of a layer that a checkpoint may hold packed, and its place in the model's graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import Node

from qcompile.ir.nodes import args_of, bias_of, is_layer, layer_name, layers_of, reachable, tensor_inputs, weight_of
from qcompile.ir.ops import EMBEDDINGS, aten, qc
from qcompile.ir.program import Constant, Program, constant_of, shape_of
from qcompile.passes.layer_grids import routers, tables_and_heads

_WIDE = 128  # outputs: a linear with this many is no gate
_TINY = 16  # inputs or outputs: no kernel's tile is smaller
_GATE_RATIO = 8  # a gate has at least this many inputs for each output


@dataclass(frozen=True)
class Site:
    """A linear, an embedding table, or a stack of experts' matrices."""

    parameter: str  # the weight's name in the model's class
    rows: int  # of all its experts together
    columns: int
    source: str  # the same for siblings, which read one input
    is_table: bool = False  # a lookup or the output head
    is_transposed: bool = False  # its parameter's matrices are `[inputs, outputs]`
    is_inner: bool = False  # it reads attention or an activation, so tensor parallelism splits its columns
    has_bias: bool = False  # the biases of experts do not count: they are a parameter of their own
    experts: int = 0  # how many matrices it stacks, if its parameter is a stack
    stack: str = ""  # the stack that it is a piece of, in a checkpoint that stores each expert apart
    is_gate: bool = False  # a router, or a linear that gives a few numbers a token, such as one for each head
    is_tower: bool = False  # only the model's own code runs it, on pictures or sound


def sites_of(program: Program, parameters: Mapping[str, Constant]) -> dict[str, Site]:
    """The layers of a canonical program whose weight is one of `parameters`, or its transpose."""
    tables, choosers, sites = tables_and_heads(program), routers(program), {}
    for node in layers_of(program):
        weight = weight_of(node)
        parameter = parameters.get(weight.meta["name"])
        if not parameter or constant_of(weight) not in (parameter, parameter.transposed):
            continue  # a function of a parameter, which codes cannot stand for
        x, (*stack, rows, columns) = args_of(node)[node.target in EMBEDDINGS], shape_of(weight)
        is_inner, is_narrow = _is_inner(x), rows < _WIDE and rows * _GATE_RATIO <= columns
        is_small = min(rows, columns) < _TINY or (is_narrow and not is_inner)
        sites[layer_name(node)] = Site(
            weight.meta["name"],
            rows * max(stack, default=1),
            columns,
            x.name,
            is_table=node in tables,
            is_transposed=constant_of(weight) is not parameter,
            is_inner=is_inner,
            has_bias=bool(bias_of(node)),
            experts=max(stack, default=0),
            is_gate=node in choosers or (is_small and not (stack or node in tables or _attends(node))),
        )
    return sites


def _is_inner(x: Node) -> bool:
    """Whether a layer's input comes from attention or an activation, and not from the residual stream."""
    behind = reachable([x], lambda node: () if _ends_a_path(node) else tensor_inputs(node))
    inner = qc.attention.default, qc.activation.default, aten.relu.default, aten.sigmoid.default
    return any(node.target in inner and shape_of(node)[-1:] != (1,) for node in behind)


def _attends(layer: Node) -> bool:
    """Whether attention reads a layer's result, with no other layer or sum in between."""
    ahead = reachable(layer.users, lambda node: () if _ends_a_path(node) else node.users)
    return any(node.target is qc.attention.default for node in ahead)


def _ends_a_path(node: Node) -> bool:
    return is_layer(node) or node.target is aten.add.Tensor
