"""`compile` and `load`."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qcompile import aoti, arguments
from qcompile.driver import prepare, quantize
from qcompile.formats import artifact
from qcompile.model import CompiledModel
from qcompile.packaged import PackagedModel
from qcompile.passes import auto
from qcompile.passes.pipeline import (
    FLOAT_PASSES,
    Pass,
    run_passes,
)
from qcompile.passes.quantize_linears import plan_linears
from qcompile.passes.totals import count_totals
from qcompile.progress import progress
from qcompile.report import Report
from qcompile.scheme import Scheme

Source = nn.Module | str | os.PathLike[str]
_DEFAULT_SCHEME = Scheme()


def compile(
    model: Source,
    scheme: Scheme | str = _DEFAULT_SCHEME,
    example_inputs: Sequence[object] | None = None,
    calibration: Any = None,
    tokenizer: Any = None,
    method: str = "auto",
    rotate: str | Iterable[str] = "auto",
    act_order: str = "auto",
    learn: Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    overrides: Mapping[str, Scheme | str] | None = None,
    target: str | None = None,
    kernels: str = "auto",
    exact_activations: bool = False,
    *,
    example_kwargs: Mapping[str, object] | None = None,
    dynamic_shapes: Any = None,
    device: torch.device | str | None = None,
    inplace: bool = False,
    seed: int = 0,
    extra_passes: Sequence[Pass] = (),
    **unknown: object,
) -> CompiledModel:
    """Quantize a model, and generate its kernels.

    Args:
        model: a module, or the hub id or folder of a transformers model.
        scheme: a `Scheme`, or a preset's name such as "W4A16" or "float".
        example_inputs, example_kwargs: one call's arguments. A causal language model needs none, nor does a model
            whose calibration samples are calls.
        calibration: samples in a list, a data set, a loader or a file; "self" to have the model write them.
        tokenizer: for calibration text, and to be saved with the model. The default is the one saved beside it.
        method: "rtn", "hqq", "gptq" or "awq".
        rotate: any of "R1", "R2", "R4" and "online".
        act_order: "none", "static" or "group".
        learn, target: only the defaults are supported.
        ignore: layers to leave in float, as names, globs or "re:" and an expression.
        overrides: another scheme for the layers that each pattern matches.
        kernels: "cpp", "triton" or "reference".
        exact_activations: keep CPU kernels from rounding activations to int8.
        dynamic_shapes: as for `torch.export`. By default every size that the code does not fix is dynamic.
        device: where to calibrate and run. The default is the model's own.
        inplace: free the model's parameters when done, which leaves it unusable.
        seed: for the rotations, and for the text that the model writes.
        extra_passes: functions `(program, recipe)` to run before quantizing. Each must keep the model's function.
    """
    arguments.refuse_unknown("compile", unknown, inspect.signature(compile).parameters)
    with torch.random.fork_rng([]):
        work = prepare(locals())
        program = quantize(work)
        with progress("Building kernels"):
            compiled = CompiledModel(program, work.companions, work.machine)
    if inplace:
        work.model.to_empty(device="meta")
    return compiled


def plan(model: Source, *args: Any, **kwargs: Any) -> Report:
    """The report that `compile` would give, short of errors: nothing is calibrated, measured or quantized."""
    given = inspect.signature(compile).bind(model, *args, **kwargs)
    given.apply_defaults()
    with torch.random.fork_rng([]):
        work = prepare(given.arguments)
        recipe = auto.presume(work.program, work.recipe, calibrated=work.writes_text or bool(work.samples))
        run_passes(work.program, recipe, (*FLOAT_PASSES, plan_linears))
    count_totals(work.program)
    return work.program.report


def load(
    folder: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    kernels: str = "auto",
    exact_activations: bool = False,
    allow_native_code: bool = False,
    **unknown: object,
) -> CompiledModel:
    """Open what `save` wrote, and build its kernels for this machine. Nothing in the folder is run.

    A package from `export(format="aoti")` is machine code, and opens only with `allow_native_code=True`.
    """
    arguments.refuse_unknown("load", unknown, inspect.signature(load).parameters)
    machine = arguments.machine_for(device, kernels, exact_activations)
    if aoti.is_package(folder):
        return PackagedModel(aoti.load(folder, machine, allow_native_code))
    return CompiledModel(*artifact.load(folder), machine)
