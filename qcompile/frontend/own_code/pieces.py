"""Choose the modules and weights that become units, in a model that keeps its own code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.frontend.capture import example_tokens
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import as_written, copy_around
from qcompile.frontend.own_code.parts import find_parts
from qcompile.frontend.own_code.survey import Survey, Use, is_matrix, survey
from qcompile.frontend.own_code.units import Unit, lone
from qcompile.frontend.state import float_type
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.ir.nodes import EMBEDDINGS, constant_of, layers_of, shape_of, weight_of
from qcompile.ir.program import Constant
from qcompile.ir.weights import matrices_of
from qcompile.passes.totals import NOTABLE
from qcompile.report import Report


def units_within(
    model: nn.Module,
    example: Call | None,
    sample: Sample | None,
    constants: Mapping[str, Constant],
    failed: Sequence[nn.Module],
    report: Report,
) -> list[Unit]:
    """Find the parts, and make a unit of each other weight that is multiplied or looked up.

    The model is run on `sample` if there is one, which has more than text. With no `example`, it is a language model.
    """
    names, dtype = names_of(constants), float_type(model)
    call = example or Call((), dict(zip(TOKEN_INPUTS[:2], example_tokens(model), strict=False), use_cache=True))
    if sample:
        call = Call(*sample.call_of(model))
    parameters = {constants[name] for name, _ in model.named_parameters() if name in constants}
    device = next(model.parameters(), torch.empty(0)).device
    try:
        found = survey(model, constants, set(filter(is_matrix, parameters)), call, device)
    except QCompileError as error:
        if example or not error.__cause__ or sample:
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
            units[-1].program.inputs[0].meta["feeds_router"] = weight in found.routers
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
    model: nn.Module, sample: Sample | None, constants: Mapping[str, Constant], used: set[Constant], report: Report
) -> list[Unit]:
    """Make a unit of each weight that the whole graph does not use and `sample` does, such as a vision tower's."""
    names, dtype = names_of(constants), float_type(model)
    others = {constants[name] for name, _ in model.named_parameters() if name in constants} - used
    found = Survey()
    if sample:
        device = next(model.parameters()).device
        found = survey(model, constants, set(filter(is_matrix, others)), Call(*sample.call_of(model)), device)
        report.skip("the pictures and sound, in calibrating the language model", "its graph takes only their words")
    reached = [x for x in found.products if x not in found.others and x not in found.written]
    if left := [x for x in names if x in others and x not in reached and x.numel >= NOTABLE]:
        what = f"{names[left[0]][0]} and {len(left) - 1} more" if left[1:] else names[left[0]][0]
        report.skip(what, "they stay in float, since neither the graph nor a calibration sample multiplies by them")
    return [lone(x, names[x], found.products[x], None, dtype) for x in reached]


def spare_units(units: Sequence[Unit], constants: Mapping[str, Constant], dtype: torch.dtype) -> list[Unit]:
    """Make a unit of each parameter that a part quantizes only in slices, since the own code needs the whole of it."""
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
    """Tell the unit of the last product how long the tables are, so that it can be recognised as the output head."""
    lengths = {shape_of(weight_of(node))[0] for unit in units for node in unit.program.find(*EMBEDDINGS)}
    for unit in units:
        if found.last and {found.last, found.last.transposed} & matrices_of(unit.program):
            unit.program.inputs[0].meta["table_lengths"] = lengths


def names_of(constants: Mapping[str, Constant]) -> dict[Constant, tuple[str, ...]]:
    """Each constant's names. Tied parameters have several."""
    found: dict[Constant, tuple[str, ...]] = {}
    for name, constant in constants.items():
        found[constant] = (*found.get(constant, ()), name)
    return found
