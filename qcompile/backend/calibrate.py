"""Calibrate the module that a graph came from, through the same pipeline as `compile`.

Calibration data is input for a whole model, but a graph of Dynamo's takes whatever is live at a graph break, at one
shape. So the module is captured on its own, and only its quantized layers are kept.
"""

import inspect
from collections.abc import Sequence

import torch
from torch import nn

from qcompile.backend.settings import Settings
from qcompile.backend.watch import values_of
from qcompile.calibration.journal import Journal
from qcompile.frontend.own_code.copies import copy_with
from qcompile.passes.order import Stage, passes_of, run_passes
from qcompile.pipeline.job import Job
from qcompile.pipeline.options import Options
from qcompile.pipeline.output_error import report_output_error
from qcompile.report import Report
from qcompile.system.torch_private import WRAPPED_FUNCTION, WRAPPED_MODULE, OptimizedModule, exporting, without_dynamo


def owner_of(parameters: Sequence[nn.Parameter]) -> nn.Module | None:
    """Search the call stack for the module that holds `parameters`: the compiled one, or else the outermost."""
    wanted, found, frame = set(map(id, parameters)), None, inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(module, nn.Module) and wanted <= set(map(id, module.parameters())):
            if isinstance(module, OptimizedModule):
                return getattr(module, WRAPPED_MODULE)
            found = module
    return found


def calibrate(model: nn.Module, settings: Settings, options: Options, device: torch.device, report: Report) -> None:
    """Quantize all of `model` on the calibration data, and put its layers in the cache."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with without_dynamo():
        request = settings.request(_uncompiled_copy(model), options, device)
        with exporting():
            job = Job(request)
        job.check()
        done, whole = job.quantize_units(Journal())
        report.add(whole)
        report_output_error(job, result := job.assembled(done, whole))
        for own in (program.report for program in done.values()):  # which the cache keeps with each layer
            own.output_error, own.calibration_tokens = result.report.output_error, result.report.calibration_tokens
        for unit in (unit for unit in done if not unit.is_fallback):
            run_passes(before := unit.program.copy(), job.start, passes_of(Stage.RESIDUAL))
            settings.layers.keep(before, done[unit], parameters)


def _uncompiled_copy(model: nn.Module) -> nn.Module:
    """Copy the modules but no weight. Capture changes a module for a while, and other threads may be calling it."""
    copy = copy_with(model, lambda _, x: values_of(x) if isinstance(x, nn.Parameter) else x.detach().clone())
    for module in copy.modules():
        if isinstance(module, OptimizedModule):
            module.forward = getattr(module, WRAPPED_MODULE).__call__
        elif hasattr(vars(module).get("forward"), WRAPPED_FUNCTION):
            del module.forward
    return copy
