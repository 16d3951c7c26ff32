"""Fill in the report's totals from the finished graph, and list what stayed in float."""

from qcompile.errors import warn
from qcompile.ir.nodes import describe, is_layer, weight_of
from qcompile.ir.ops import PRODUCTS
from qcompile.ir.program import Program, constant_of, is_constant, shape_of, type_of
from qcompile.ir.split_model import SplitModel, programs_of
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.passes.unfold_convolutions import convolutions_of
from qcompile.report import Report

NOTABLE = 1 << 12  # elements: a float tensor of this size is worth a line in the report


def count_totals(model: Program | SplitModel, *others: Program) -> None:
    """Set the size, quantized fraction and bits per weight in `model`'s report. `others` are more of its parts."""
    report, parts = model.report, (*programs_of(model), *others)
    constants = {constant for part in (model, *others) for constant in part.constants()}
    report.bytes = sum(constant.nbytes for constant in constants)
    parameters = sum(constant.numel for constant in constants if constant.type.dtype.is_floating_point)
    report.quantized_fraction = sum(constant.numel for constant in constants if constant.format) / max(parameters, 1)

    packed = [x for part in parts for x in part.find(*PRODUCTS) if is_layer(x) and constant_of(weight_of(x)).format]
    heads = {constant_of(weight_of(node)) for part in parts for node in tables_and_heads(part)}
    weights = {constant_of(weight_of(node)) for node in packed}
    weights = weights - heads or weights
    report.bits_per_weight = 8 * sum(w.nbytes for w in weights) / max(sum(w.numel for w in weights), 1)


def report_nothing(report: Report) -> None:
    report.skip("quantizing", "the graph has no linear or lookup with a constant matrix")
    warn("Nothing was quantized: the model has no linear or embedding, and no convolution that is worth it.")


def report_floats(program: Program) -> None:
    """List the large tensors that no pass could quantize."""
    report = program.report
    convolutions = {found.node for found in convolutions_of(program)}  # which are reported as they are chosen
    if not any(map(is_layer, program.graph.nodes)):
        report_nothing(report)
    for node in filter(is_constant, program.graph.nodes):
        is_matrix = type_of(node).dtype.is_floating_point and sum(size > 1 for size in shape_of(node)) > 1
        if is_matrix and constant_of(node).numel >= NOTABLE:
            for user in (user for user in node.users if not is_layer(user) and user not in convolutions):
                report.skip(node.meta["name"], f"it stays in float, since {describe(user)} is no linear or lookup")
