"""Which modules and weights of a model that keeps its own code become units."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from qcompile.errors import QCompileError
from qcompile.frontend.capture import example_tokens
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import as_written, copy_around
from qcompile.frontend.own_code.parts import find_parts
from qcompile.frontend.own_code.survey import Survey, Use, is_matrix, survey
from qcompile.frontend.own_code.units import Unit, lone
from qcompile.frontend.state import float_type
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.ir.nodes import EMBEDDINGS, constant_of, layer_name, layers_of, shape_of, weight_of
from qcompile.ir.program import Constant
from qcompile.ir.weights import matrices_of
from qcompile.passes.layer_grids import ROUTER
from qcompile.passes.totals import NOTABLE
from qcompile.pipeline.own_code.calls import with_more_than_text
from qcompile.pipeline.request import Request
from qcompile.report import Report


def units_within(
    request: Request, constants: Mapping[str, Constant], failed: Sequence[nn.Module], report: Report
) -> list[Unit]:
    """The parts, and a unit for each other weight that is multiplied or looked up."""
    model, names, dtype = request.model, names_of(constants), float_type(request.model)
    call = request.call or Call((), dict(zip(TOKEN_INPUTS[:2], example_tokens(model), strict=False), use_cache=True))
    for sample in with_more_than_text(request)[:1]:
        call = Call(*sample.call_of(model))
    parameters = {constants[name] for name, _ in model.named_parameters() if name in constants}
    device = next(model.parameters(), torch.empty(0)).device
    try:
        found = survey(model, constants, set(filter(is_matrix, parameters)), call, device)
    except QCompileError as error:
        if request.call or not error.__cause__ or with_more_than_text(request):
            raise
        raise QCompileError(
            f"The model fails on text alone: {error.__cause__!s:.200}. Pass example_kwargs that it accepts."
        ) from error
    unchanged = parameters - found.written.keys()
    with as_written():
        plain = copy_around(model, lambda name, x: x if constants[name] in unchanged else x.detach().clone())
    units = list(find_parts(plain, found, constants, failed, report))
    inside = tuple(f"{unit.module}." for unit in units)
    for weight, (name, *_) in names.items():
        if name.startswith(inside) or weight not in parameters or not is_matrix(weight):
            continue
        if weight in found.written:
            report.skip(name, f"it stays in float, since {found.written[weight]} writes to it")
        elif weight in found.products or weight in found.lookups:
            units.append(lone(weight, names[weight], found.products.get(weight), found.lookups.get(weight), dtype))
            if weight in found.routers:
                report.skip(layer_name(units[-1].program.outputs[0]), ROUTER)
        elif weight.numel >= NOTABLE:
            use = (
                f"{found.others[weight]} is no linear or lookup"
                if weight in found.others
                else "the example does not use it"
            )
            report.skip(name, f"it stays in float, since {use}")
    _mark_head(units, found)
    return units


def units_beside(
    request: Request, constants: Mapping[str, Constant], used: set[Constant], report: Report
) -> list[Unit]:
    """Of the weights that the graph does not use, such as a vision tower's, those that calibration samples reach."""
    model, names, dtype = request.model, names_of(constants), float_type(request.model)
    others = {constants[name] for name, _ in model.named_parameters() if name in constants} - used
    found = Survey()
    for sample in with_more_than_text(request)[:1]:
        device = next(model.parameters()).device
        found = survey(model, constants, set(filter(is_matrix, others)), Call(*sample.call_of(model)), device)
        report.skip("the pictures and sound, in calibrating the language model", "its graph takes only their words")
    reached = [x for x in found.products if x not in found.others and x not in found.written]
    if left := [x for x in names if x in others and x not in reached and x.numel >= NOTABLE]:
        what = f"{names[left[0]][0]} and {len(left) - 1} more" if left[1:] else names[left[0]][0]
        report.skip(what, "they stay in float, since neither the graph nor a calibration sample multiplies by them")
    return [lone(x, names[x], found.products[x], None, dtype) for x in reached]


def spare_units(units: Sequence[Unit], constants: Mapping[str, Constant], dtype: torch.dtype) -> list[Unit]:
    """Where a part quantizes only pieces of a parameter, the model's own code gets the whole of it, quantized again."""
    names = names_of(constants)
    layers = [node for unit in units for node in layers_of(unit.program)]
    whole = {x for node in layers for x in (constant_of(weight_of(node)), constant_of(weight_of(node)).transposed)}
    cut = dict.fromkeys(constants.get(weight_of(node).meta["name"]) for node in layers)
    return [
        replace(lone(x, names[x], Use("", torch.ones(2, x.type.shape[1])), None, dtype), is_spare=True)
        for x in cut
        if x and x not in whole and len(x.type.shape) == 2
    ]


def _mark_head(units: Sequence[Unit], found: Survey) -> None:
    lengths = {shape_of(weight_of(node))[0] for unit in units for node in unit.program.find(*EMBEDDINGS)}
    for unit in units:
        if found.last and {found.last, found.last.transposed} & matrices_of(unit.program):
            unit.program.inputs[0].meta["table_lengths"] = lengths


def names_of(constants: Mapping[str, Constant]) -> dict[Constant, tuple[str, ...]]:
    found: dict[Constant, tuple[str, ...]] = {}
    for name, constant in constants.items():
        found[constant] = (*found.get(constant, ()), name)
    return found
