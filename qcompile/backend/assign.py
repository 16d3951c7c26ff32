"""Give each layer of one graph its rewrite: a kept one, else one from calibration, else one made with no data."""

from dataclasses import replace

from torch import nn
from torch.fx import Node

from qcompile.backend.calibrate import R1_PASSES, calibrate, keep_rewrites
from qcompile.backend.rewrites import Rewrite, install, signature_of
from qcompile.backend.settings import Settings
from qcompile.errors import QCompileError
from qcompile.ir.nodes import constant_of, layer_name, layers_of, weight_of
from qcompile.ir.program import Program
from qcompile.passes.order import Example, run_checked
from qcompile.passes.recipe import Method, Rotation
from qcompile.pipeline.driver import Work
from qcompile.report import Report


def quantize_graph(
    program: Program, example: Example, parameters: dict[str, nn.Parameter], owner: nn.Module | None, settings: Settings
) -> None:
    if settings.calibrated and owner is None:
        raise QCompileError("Calibration needs a module to call. Give torch.compile the module, or its forward method.")
    machine, report = settings.machine(next(iter(parameters.values())).device), program.report
    every = dict(owner.named_parameters(remove_duplicate=False)) if owner else parameters
    matrices = [name.removesuffix(".weight") for name, weight in every.items() if weight.ndim in (2, 3)]
    recipe = settings.recipe(matrices, owner is not None, machine.device, report)
    # The graph knows a tied weight by one name, so what was asked for any of its names holds for all.
    asked = {
        id(every[name]): recipe.exceptions[x]
        for name in every
        if (x := name.removesuffix(".weight")) in recipe.exceptions
    }
    tied = {name.removesuffix(".weight"): asked[id(weight)] for name, weight in every.items() if id(weight) in asked}
    recipe = replace(recipe, exceptions=tied | dict(recipe.exceptions))

    run_checked(program, recipe, R1_PASSES, example)
    report.skipped = [
        replace(x, why=x.why.replace("by the model's", "by a graph break or the model's")) for x in report.skipped
    ]
    without_r1 = replace(recipe, rotations=recipe.rotations - {Rotation.R1})
    signatures = {x: signature_of(x) for x in layers_of(program) if weight_of(x).meta["name"] in parameters}

    def kept() -> dict[Node, Rewrite]:
        found = {x: settings.rewrites.find(parameters[weight_of(x).meta["name"]], x, signatures[x]) for x in signatures}
        return {layer: made for layer, made in found.items() if made}

    if signatures.keys() - kept().keys() and settings.calibrated and owner:
        calibrate(owner, settings, recipe if report.rotations["R1"] else without_r1, machine, report)
    if missing := sorted(signatures.keys() - kept().keys()):
        if settings.calibrated:
            without_r1 = replace(without_r1, method=Method.RTN, clip=True, learn=frozenset())
            for layer in missing:
                report.skip(f"calibrating {layer_name(layer)}", "no module that could be captured ran it on the data")
        weights = {constant_of(weight_of(layer)) for layer in missing}
        done = {layer_name(x) for x in layers_of(program) if constant_of(weight_of(x)) not in weights}
        done -= set(map(layer_name, missing))
        recipe = replace(without_r1, exceptions={**recipe.exceptions, **dict.fromkeys(done)})
        draft = replace(program.copy(), report=Report(rotations=dict(report.rotations)))
        work = Work(draft, example, recipe, machine, extra_passes=settings.extra_passes)
        keep_rewrites(work, settings, parameters)
        draft.report.skipped = [skip for skip in draft.report.skipped if skip.what not in done]
    install(program, kept())
