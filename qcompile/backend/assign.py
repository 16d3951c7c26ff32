"""Quantize one of Dynamo's graphs. Each layer comes from the cache, else from calibration, else from rounding."""

from dataclasses import replace

from torch import nn
from torch.fx import Node

from qcompile.backend.cache import Cached, fingerprint, install_cached
from qcompile.backend.calibrate import calibrate
from qcompile.backend.settings import Settings
from qcompile.errors import QCompileError, first_line
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.program import Program, constant_of
from qcompile.passes.order import Example, Stage, passes_of, run_checked
from qcompile.passes.recipe import Context, Rotation
from qcompile.passes.totals import report_floats
from qcompile.pipeline.auto import starting_recipe
from qcompile.pipeline.convolutions import unfold_graph
from qcompile.pipeline.made_up import MADE_UP
from qcompile.pipeline.quantize import quantize, without_data
from qcompile.report import Report


def quantize_graph(
    program: Program, example: Example, parameters: dict[str, nn.Parameter], owner: nn.Module | None, settings: Settings
) -> None:
    """Quantize `program` in place. `owner` is the module that it came from, if one was found."""
    if settings.calibrated and owner is None:
        raise QCompileError("Calibration needs a module to call. Give torch.compile the module, or its forward method.")
    context, report = Context(device=next(iter(parameters.values())).device), program.report
    every = dict(owner.named_parameters(remove_duplicate=False)) if owner else parameters
    matrices = [name.removesuffix(".weight") for name, weight in every.items() if weight.ndim >= 2]
    options = settings.options(matrices, owner is not None, report)
    # The graph knows a tied weight by one name, so what was asked for any of its names holds for all.
    layers = {name.removesuffix(".weight"): id(weight) for name, weight in every.items()}
    asked = {weight: options.exceptions[name] for name, weight in layers.items() if name in options.exceptions}
    tied = {name: asked[weight] for name, weight in layers.items() if weight in asked}
    options = replace(options, exceptions=tied | dict(options.exceptions))

    asked_for, options = options, unfold_graph(program, options)
    run_checked(program, options.recipe(context), passes_of(Stage.RESIDUAL), example)
    report.skipped = [
        replace(x, why=x.why.replace("by the model's", "by a graph break or the model's")) for x in report.skipped
    ]
    without_r1 = options.without(Rotation.R1)
    prints = {x: fingerprint(x) for x in layers_of(program) if weight_of(x).meta["name"] in parameters}

    def cached() -> dict[Node, Cached]:
        found = {x: settings.layers.find(parameters[weight_of(x).meta["name"]], x, prints[x]) for x in prints}
        return {layer: entry for layer, entry in found.items() if entry}

    if prints.keys() - cached().keys() and settings.calibrated and owner:
        whole_model = asked_for if program.basis_changes["R1"] else asked_for.without(Rotation.R1)
        calibrate(owner, settings, whole_model, context.device, report)
    elif prints.keys() - cached().keys() and owner and settings.makes_up_data(owner):
        try:
            calibrate(owner, settings, asked_for, context.device, report)
        except QCompileError as error:
            report.skip(MADE_UP, f"the model cannot be run on it: {first_line(error):.200}")
    if missing := sorted(prints.keys() - cached().keys()):
        weights = {constant_of(weight_of(layer)) for layer in missing}
        done = {layer_name(x) for x in layers_of(program) if constant_of(weight_of(x)) not in weights}
        done -= set(map(layer_name, missing))
        rest, recipe = replace(without_r1, exceptions={**options.exceptions, **dict.fromkeys(done)}), None
        if settings.calibrated:
            recipe = without_data(starting_recipe(rest, context, calibrated=False, has_cache=False))
            for layer in missing:
                report.skip(f"calibrating {layer_name(layer)}", "no sample reached it, so it is rounded to nearest")
        after = quantize(
            replace(program.copy(), report=Report()), example, rest, context, settings.extra_passes, recipe
        )
        if options.scheme:
            report_floats(after)
        after.report.skipped = [skip for skip in after.report.skipped if skip.what not in done]
        settings.layers.keep(program, after, parameters)
    install_cached(program, cached())
