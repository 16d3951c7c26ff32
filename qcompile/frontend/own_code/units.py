"""`Unit`, and the one-layer programs that quantize and run a single weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.frontend.own_code.usage import FirstUse
from qcompile.ir.interpreter import run
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import insert, insert_constant, layers_of, weight_of
from qcompile.ir.ops import EMBEDDINGS, aten, qc
from qcompile.ir.program import Constant, Program, TensorType, constant_of, type_of
from qcompile.ir.signature import Axis, Input, Kind, Signature, Structure, flatten
from qcompile.ir.split_model import WeightUse
from qcompile.passes.order import Example

WeightUses = dict[tuple[Constant, bool], WeightUse]  # by parameter, and by whether it is looked up

_ROWS = sympy.Symbol("s0", integer=True, positive=True)
_IDS = sympy.Symbol("s1", integer=True, positive=True)


@dataclass(frozen=True, eq=False)
class Unit:
    """A program that is quantized on its own: the whole graph, a part, or a single weight."""

    program: Program  # canonical
    example: Example | None  # that of a language model's whole graph is made when it is first needed
    module: str | None = None  # the name of a part, or `ROOT`
    weight: Constant | None = None  # set for a single weight
    is_fallback: bool = False  # see `WeightUse`
    is_convolution: bool = False  # the program multiplies patches by `weight.as_matrix`
    is_unreached: bool = False  # in a tower for which neither the example nor a sample has an input

    @property
    def is_calibrated(self) -> bool:
        """Whether calibration data is of any use to it. A table is only looked up."""
        is_useful = self.module is not None or type_of(self.program.inputs[0]).dtype.is_floating_point
        return is_useful and not (self.is_fallback or self.is_unreached)


def weight_unit(
    weight: Constant, names: Sequence[str], dtype: torch.dtype, product: FirstUse | None, lookup: FirstUse | None = None
) -> Unit:
    """Make the unit of a single weight: `(rows, ids) -> (product, lookup)`, or the half of it that is needed."""
    graph, inputs, example, outputs = fx.Graph(), list[Input](), list[Tensor](), list[Node]()
    end = graph.output(())

    def new_input(value: Tensor, dtype: torch.dtype, rows: sympy.Symbol, *width: int) -> Node:
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            node = graph.placeholder(f"x{len(inputs)}")
        node.meta["type"] = TensorType((rows, *width), dtype)
        inputs.append(Input(node.name, (Axis(str(rows)), *width), dtype))
        example.append(value.cpu())
        return node

    def operand(use: FirstUse, constant: Constant) -> Node:
        return insert_constant(end, next((x for x in names if x.rpartition(".")[0] == use.module), names[0]), constant)

    if product:
        matrix = weight.transposed if product.is_transposed else weight
        *stack, rows, columns = matrix.type.shape
        x = new_input(product.example, dtype, _ROWS, columns)
        experts = new_input(torch.zeros(len(product.example)).long(), torch.int64, _ROWS) if stack else None
        op = qc.float_experts.default if stack else aten.linear.default
        outputs.append(insert(end, op, x, operand(product, matrix), experts, type=TensorType((_ROWS, rows), dtype)))
    if lookup:
        ids, result = new_input(lookup.example, torch.int64, _IDS), TensorType((_IDS, weight.type.shape[1]), dtype)
        outputs.append(insert(end, aten.embedding.default, operand(lookup, weight), ids, type=result))
    end.args = (tuple(outputs),)
    named = {spec.name: x for spec, x in zip(inputs, example, strict=True)}
    results = Structure(Kind.LIST, (Structure(Kind.TENSOR),) * len(outputs))
    signature = Signature(tuple(named), flatten(named)[0], tuple(inputs), results)
    return Unit(Program(graph, signature, dtype), Example(example, ()), weight=weight)


def convolution_unit(weight: Constant, names: Sequence[str], dtype: torch.dtype, use: FirstUse) -> Unit:
    """Make the unit of a convolution's weight: `patches -> product`."""
    return replace(weight_unit(weight.as_matrix, names, dtype, use), weight=weight, is_convolution=True)


def example_of(unit: Unit) -> Example:
    """Return the unit's example, with the outputs that the passes must keep. A single weight's are computed now."""
    example = unit.example
    assert example
    return example if example.outputs else Example(example.inputs, run(unit.program, example.inputs))


def weight_uses_of(done: Mapping[Unit, Program], names: Mapping[Constant, tuple[str, ...]]) -> WeightUses:
    """Make a program of each quantized layer whose weight is a whole parameter. The first use of each kind counts."""
    found: WeightUses = {}
    kernels = {x.as_matrix: x for x in names if len(x.type.shape) > 2}
    for unit, after in done.items():
        for old, new in zip(layers_of(unit.program), layers_of(after), strict=True):  # passes keep the layers' order
            source, is_lookup = constant_of(weight_of(old)), new.target in EMBEDDINGS
            weight = source if source in names else kernels.get(source) or source.transposed
            is_plain = weight in names and not (is_lookup and weight is not source)
            if is_plain and constant_of(weight_of(new)).format and (weight, is_lookup) not in found:
                use = FirstUse(torch.empty(0))
                uses = (None, use) if is_lookup else (use, None)
                program = weight_unit(source, [weight_of(new).meta["name"]], after.dtype, *uses).program
                install(program, {program.outputs[0]: QuantizedLayer.of(new)})
                is_fallback = unit.is_fallback or unit.module is not None
                kernel = weight.type.shape[2:] if source in kernels else ()
                is_transposed = weight is not source and not kernel
                found[weight, is_lookup] = WeightUse(names[weight], program, is_transposed, is_fallback, kernel)
    return found
