"""The pieces of a model that are quantized one at a time: a module that is one graph, or a weight outside any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.frontend.own_code.survey import Use
from qcompile.ir.interpreter import run
from qcompile.ir.nodes import (
    EMBEDDINGS,
    EXPERTS,
    args_of,
    constant_of,
    insert,
    insert_constant,
    is_constant,
    layers_of,
    remove_dead,
    shape_of,
    type_of,
    weight_of,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, TensorType
from qcompile.ir.signature import Axis, Input, Signature, flatten
from qcompile.ir.split_model import WeightUse
from qcompile.passes.order import Example

Names = Mapping[Constant, tuple[str, ...]]

_ROWS = sympy.Symbol("s0", integer=True, positive=True)
_IDS = sympy.Symbol("s1", integer=True, positive=True)
_PROLOGUE = (qc.hadamard.default, qc.permute_channels.default, qc.round_activations.default)


@dataclass(frozen=True, eq=False)
class Unit:
    program: Program  # canonical
    example: Example
    module: str | None = None  # of a part
    weight: Constant | None = None  # of a lone weight
    is_spare: bool = False

    @property
    def is_calibrated(self) -> bool:
        """Whether calibration has anything to tell it."""
        return not self.is_spare and (self.module is not None or self.example.inputs[0].is_floating_point())


def lone(weight: Constant, names: Sequence[str], product: Use | None, lookup: Use | None, dtype: torch.dtype) -> Unit:
    """The program `(rows, ids) -> (product, lookup)`, or the half of it that is needed."""
    graph, example, outputs = fx.Graph(), list[Tensor](), list[Node]()
    end = graph.output(())

    def operand(use: Use, constant: Constant) -> Node:
        return insert_constant(end, next((x for x in names if x.rpartition(".")[0] == use.module), names[0]), constant)

    if product:
        matrix = weight.transposed if product.is_transposed else weight
        *count, rows, columns = matrix.type.shape
        x, result = _input(graph, TensorType((_ROWS, columns), dtype)), TensorType((_ROWS, rows), dtype)
        example += [product.example.cpu(), *[torch.zeros(len(product.example), dtype=torch.int64)] * len(count)]
        third = _input(graph, TensorType((_ROWS,), torch.int64)) if count else None
        op = qc.float_experts.default if count else aten.linear.default
        outputs.append(insert(end, op, x, operand(product, matrix), third, type=result))
    if lookup:
        ids, result = _input(graph, TensorType((_IDS,), torch.int64)), TensorType((_IDS, weight.type.shape[1]), dtype)
        example.append(lookup.example.cpu())
        outputs.append(insert(end, aten.embedding.default, operand(lookup, weight), ids, type=result))
    program = _program(graph, outputs, dtype)
    return Unit(program, Example(example, ()), weight=weight)


def checked(unit: Unit) -> Unit:
    """With the outputs that the passes must keep, for which a lone weight is read."""
    example = unit.example
    return (
        unit if example.outputs else replace(unit, example=Example(example.inputs, run(unit.program, example.inputs)))
    )


def _input(graph: fx.Graph, type: TensorType) -> Node:
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before(next(iter(graph.nodes))):
        node = graph.placeholder(f"x{len(inputs)}")
    node.meta["type"] = type
    return node


def _program(graph: fx.Graph, outputs: list[Node], dtype: torch.dtype) -> Program:
    graph.output_node().args = (tuple(outputs),)
    remove_dead(graph)
    nodes, any_tensor = graph.find_nodes(op="placeholder"), torch.empty(0)
    shapes = (tuple(size if isinstance(size, int) else Axis(str(size)) for size in shape_of(x)) for x in nodes)
    inputs = tuple(Input(x.name, shape, type_of(x).dtype) for x, shape in zip(nodes, shapes, strict=True))
    names = tuple(x.name for x in inputs)
    arguments, result = flatten(dict.fromkeys(names, any_tensor))[0], flatten([any_tensor] * len(outputs))[0]
    return Program(graph, Signature(names, arguments, inputs, result), dtype)


def weight_uses_of(before: Unit, after: Program, names: Names) -> dict[tuple[Constant, bool], WeightUse]:
    """By parameter, and by whether it is looked up. Passes neither add layers nor reorder them."""
    found: dict[tuple[Constant, bool], WeightUse] = {}
    layers = (layers_of(program) for program in (before.program, after))
    for old, new in zip(*layers, strict=True):
        source, is_lookup = constant_of(weight_of(old)), new.target in EMBEDDINGS
        weight = source if source in names else source.transposed
        is_plain = weight in names and not (is_lookup and weight is not source)
        if is_plain and constant_of(weight_of(new)).format and (weight, is_lookup) not in found:
            program = _alone(new, after.dtype)
            is_spare = before.is_spare or before.module is not None
            found[weight, is_lookup] = WeightUse(names[weight], program, weight is not source, is_spare)
    return found


def _alone(layer: Node, dtype: torch.dtype) -> Program:
    """A packed layer with the ops that prepare its input, and no bias."""
    graph = fx.Graph()
    end = graph.output(())

    def copied(node: Node, *args: Any) -> Node:
        operands = [insert_constant(end, x.meta["name"], constant_of(x)) if is_constant(x) else x for x in args]
        return insert(end, node.target, *operands, type=TensorType((_ROWS, shape_of(node)[-1]), dtype))

    def prepared(node: Node) -> Node:
        if node.target in _PROLOGUE or node.meta.get("is_scaling"):
            return copied(node, prepared(args_of(node)[0]), *node.args[1:])
        return _input(graph, TensorType((_ROWS, shape_of(node)[-1]), dtype))

    x, *args = args_of(layer)
    if layer.target in EMBEDDINGS:
        result = copied(layer, _input(graph, TensorType((_ROWS,), torch.int64)), *args[:-1], dtype)
    else:
        x = prepared(x)
        args[3] = _input(graph, TensorType((_ROWS,), torch.int64)) if layer.target in EXPERTS else None
        result = copied(layer, x, *args)
    return _program(graph, [result], dtype)
