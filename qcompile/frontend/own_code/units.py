"""The pieces of a model that are quantized one at a time: a module that is one graph, or a weight outside any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.frontend.own_code.survey import Use
from qcompile.ir.interpreter import run
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import (
    EMBEDDINGS,
    constant_of,
    insert,
    insert_constant,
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

WeightUses = dict[tuple[Constant, bool], WeightUse]  # by parameter, and by whether it is looked up
Names = Mapping[Constant, tuple[str, ...]]

_ROWS = sympy.Symbol("s0", integer=True, positive=True)
_IDS = sympy.Symbol("s1", integer=True, positive=True)


@dataclass(frozen=True, eq=False)
class Unit:
    """A piece of a model that is quantized on its own: the whole graph, a part, or a lone weight."""

    program: Program  # canonical
    example: Example | None  # that of a language model's whole graph is made when it is first needed
    module: str | None = None  # the name of a part, or `ROOT`
    weight: Constant | None = None  # of a lone weight
    is_spare: bool = False  # see `WeightUse`

    @property
    def is_calibrated(self) -> bool:
        """Whether calibration data is of any use to it. A table is only looked up."""
        return not self.is_spare and (
            self.module is not None or type_of(self.program.inputs[0]).dtype.is_floating_point
        )


def lone(weight: Constant, names: Sequence[str], product: Use | None, lookup: Use | None, dtype: torch.dtype) -> Unit:
    """Make the unit of a lone weight: `(rows, ids) -> (product, lookup)`, or the half of it that is needed."""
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


def example_of(unit: Unit) -> Example:
    """The unit's example, with the outputs that the passes must keep. For those, a lone weight is read."""
    example = unit.example
    assert example
    return example if example.outputs else Example(example.inputs, run(unit.program, example.inputs))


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


def weight_uses_of(done: Mapping[Unit, Program], names: Names) -> WeightUses:
    """Make a program of each quantized layer whose weight is a whole parameter. The first use of each kind counts."""
    found: WeightUses = {}
    for unit, after in done.items():
        for old, new in zip(layers_of(unit.program), layers_of(after), strict=True):  # passes keep the layers' order
            source, is_lookup = constant_of(weight_of(old)), new.target in EMBEDDINGS
            weight = source if source in names else source.transposed
            is_plain = weight in names and not (is_lookup and weight is not source)
            if is_plain and constant_of(weight_of(new)).format and (weight, is_lookup) not in found:
                use = Use("", torch.empty(0))
                uses = (None, use) if is_lookup else (use, None)
                program = lone(source, [weight_of(new).meta["name"]], uses[0], uses[1], after.dtype).program
                install(program, {program.outputs[0]: QuantizedLayer.of(new)})
                is_spare = unit.is_spare or unit.module is not None
                found[weight, is_lookup] = WeightUse(names[weight], program, weight is not source, is_spare)
    return found
