"""Quantize the module that a graph came from, as `compile` would.

Calibration data is input for a whole model, and a graph of Dynamo's takes whatever is live at a graph break, at one
shape. So the module is captured on its own. If it is not one graph, its children are, each on the calls that it gets.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from qcompile.backend.dynamo import exporting
from qcompile.backend.settings import Settings
from qcompile.backend.watch import values_of
from qcompile.calibration.data import CANNOT_WRITE
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.frontend.capture import Captured, CaptureError, capture_module, is_language_model, language_example
from qcompile.frontend.eager import without_dynamo
from qcompile.frontend.own_code.copies import copy_around
from qcompile.frontend.proof import proved_language_model
from qcompile.ir.nodes import is_constant
from qcompile.ir.program import Program
from qcompile.ir.weights import check_weights
from qcompile.passes.fold_norms import fold_norms
from qcompile.passes.order import Example, run_canonicalize, run_checked
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.passes.rotate_residual import rotate_residual
from qcompile.passes.totals import report_floats
from qcompile.pipeline.driver import Work, quantize
from qcompile.report import Report
from qcompile.runtime.bind import Machine

R1_PASSES = (fold_norms, rotate_residual)


def owner_of(parameters: Sequence[nn.Parameter]) -> nn.Module | None:
    """The module being called that holds `parameters`: the one given to `torch.compile`, or else the outermost."""
    wanted, found, frame = set(map(id, parameters)), None, inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(module, nn.Module) and wanted <= set(map(id, module.parameters())):
            if isinstance(module, OptimizedModule):
                return module._orig_mod
            found = module
    return found


def keep_rewrites(work: Work, settings: Settings, parameters: Mapping[str, nn.Parameter]) -> None:
    """Quantize a canonical program, for the sake of its weights."""
    before = work.program.copy()
    run_checked(before, work.recipe, R1_PASSES, work.example)
    after = quantize(work)
    if work.recipe.scheme:
        report_floats(after)
    after.report.skipped = [skip for skip in after.report.skipped if skip not in before.report.skipped]
    settings.rewrites.keep(before, after, parameters)


def calibrate(model: nn.Module, settings: Settings, recipe: Recipe, machine: Machine, report: Report) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if settings.writes_text and not is_language_model(model):
        raise QCompileError(CANNOT_WRITE)

    def visit(module: nn.Module, prefix: str, samples: list[Sample], recipe: Recipe) -> None:
        try:
            program, example = _canonical(module, prefix, samples)
        except CaptureError as error:
            if settings.writes_text:
                raise
            report.skip(f"calibrating {prefix.rstrip('.') or 'the model'} as a whole", str(error).rstrip("."))
            for name, (child, calls) in _calls_of_children(module, samples).items():
                visit(child, f"{prefix}{name}.", calls, replace(recipe, rotations=recipe.rotations - {Rotation.R1}))
            return
        others = machine, samples, settings.writes_text, settings.extra_passes
        keep_rewrites(Work(program, example, recipe, *others), settings, parameters)

    with without_dynamo():
        visit(_uncompiled_copy(model), "", settings.samples(model), recipe)


def _uncompiled_copy(model: nn.Module) -> nn.Module:
    """Capture changes a module while it lasts, and other threads may be calling this one. No weight is copied."""
    copy = copy_around(model, lambda _, x: values_of(x) if isinstance(x, nn.Parameter) else x.detach().clone())
    for module in copy.modules():
        if isinstance(module, OptimizedModule):
            module.forward = module._orig_mod.__call__
        elif hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            del module.forward
    return copy


def _canonical(module: nn.Module, prefix: str, samples: list[Sample]) -> tuple[Program, Example]:
    with exporting():
        if is_language_model(module):
            captured = Captured(proved_language_model(module).program, *language_example(module))
        else:
            captured = capture_module(module, *samples[0].call_of(module))
    for node in filter(is_constant, captured.program.graph.nodes):
        node.meta["name"] = prefix + node.meta["name"]
    check_weights(captured.program)
    return captured.program, run_canonicalize(captured.program, Example(captured.inputs, captured.outputs))


def _callable_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from ((f"{name}.{inner}", found) for inner, found in _callable_children(child))
        elif any(parameter.ndim in (2, 3) for parameter in child.parameters()):
            yield name, child


def _calls_of_children(module: nn.Module, samples: list[Sample]) -> dict[str, tuple[nn.Module, list[Sample]]]:
    found = {name: (child, list[Sample]()) for name, child in _callable_children(module)}
    hooks = [
        child.register_forward_pre_hook(
            lambda _, args, kwargs, name=name: found[name][1].append(Sample(f"a call of {name}", args, kwargs)),  # type: ignore[misc]
            with_kwargs=True,
        )
        for name, (child, _) in found.items()
    ]
    settings = {"use_cache": False} if is_language_model(module) else {}
    try:
        for sample in samples:
            args, kwargs = sample.call_of(module)
            module(*args, **settings | kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    return {name: entry for name, entry in found.items() if entry[1]}
