"""The one list of passes, and the checks that they keep the model's function."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from qcompile.calibration.distance import is_ordinary
from qcompile.errors import QCompileError
from qcompile.ir.interpreter import draws, run
from qcompile.ir.program import Program
from qcompile.passes.canonicalize import canonicalize
from qcompile.passes.device import DEVICE_PASSES
from qcompile.passes.fold_norms import fold_norms
from qcompile.passes.insert_hadamard import insert_hadamard
from qcompile.passes.learn_scales import learn_scales
from qcompile.passes.quantize_linears import plan_linears, quantize_linears
from qcompile.passes.recipe import Recipe
from qcompile.passes.reorder_channels import reorder_channels
from qcompile.passes.rotate_keys import rotate_keys
from qcompile.passes.rotate_residual import rotate_residual
from qcompile.passes.rotate_values import rotate_values
from qcompile.passes.round_activations import round_activations
from qcompile.passes.round_cache import round_cache
from qcompile.passes.running import Pass, name_of, run_passes
from qcompile.passes.scale_channels import scale_channels
from qcompile.system.dump import dump


class Stage(Enum):
    """A group of consecutive passes that some caller runs apart from the others."""

    CANONICAL = auto()  # right after capture
    RESIDUAL = auto()  # R1, which the backend applies to each of its graphs
    FLOAT = auto()  # the other changes of basis. They keep the model's function, and `extra_passes` follow them
    ROUNDING = auto()  # of activations and the KV cache, at run time
    WEIGHTS = auto()
    TUNING = auto()  # the artifact holds the program as this stage leaves it
    DEVICE = auto()  # for one device, whenever a model is made or loaded


PASSES: tuple[tuple[Stage, Pass], ...] = (
    (Stage.CANONICAL, canonicalize),
    (Stage.RESIDUAL, fold_norms),
    (Stage.RESIDUAL, rotate_residual),
    (Stage.FLOAT, scale_channels),
    (Stage.FLOAT, rotate_values),
    (Stage.FLOAT, rotate_keys),
    (Stage.FLOAT, insert_hadamard),
    (Stage.ROUNDING, round_activations),
    (Stage.ROUNDING, round_cache),
    (Stage.WEIGHTS, quantize_linears),
    (Stage.WEIGHTS, reorder_channels),
    (Stage.TUNING, learn_scales),
    *((Stage.DEVICE, step) for step in DEVICE_PASSES),
)


def passes_of(*stages: Stage) -> tuple[Pass, ...]:
    return tuple(step for stage, step in PASSES if stage in stages)


FLOAT_PASSES = passes_of(Stage.RESIDUAL, Stage.FLOAT)
ROUNDING_PASSES = passes_of(Stage.ROUNDING)
QUANTIZING_PASSES = passes_of(Stage.ROUNDING, Stage.WEIGHTS)
PLANNING_PASSES = (*FLOAT_PASSES, *ROUNDING_PASSES, plan_linears)  # a dry run, which solves no weight

# The graph runs in float32, so beside a 16-bit model it differs by all of that model's own rounding.
_TOLERANCES = {torch.bfloat16: 0.2, torch.float16: 0.05}
_FLOAT32_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Example:
    """Inputs, and the outputs that a pass must keep."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


def tolerance_for(dtype: torch.dtype) -> float:
    """The largest relative error that is allowed between a graph's output and that of an original in this dtype."""
    return _TOLERANCES.get(dtype, _FLOAT32_TOLERANCE)


def run_canonicalize(program: Program, original: Example) -> Example:
    """Canonicalize, check against the original model, and give the float32 outputs that later passes must keep."""
    make_canonical(program)
    return check_canonical(program, original)


def make_canonical(program: Program) -> None:
    dump("capture.txt", program.__str__)
    run_passes(program, Recipe(), passes_of(Stage.CANONICAL))


def check_canonical(program: Program, original: Example) -> Example:
    outputs = run(program, original.inputs)
    rounded = [program.dtype, *(output.dtype for output in original.outputs)]
    if not draws(program):  # the original drew other numbers; only the proof gives both the same
        _compare(outputs, original, max(map(tolerance_for, rounded)), canonicalize)
    return Example(original.inputs, outputs)


def run_checked(program: Program, recipe: Recipe, passes: Sequence[Pass], example: Example) -> None:
    """Run passes that must keep the model's function. The graph is run once, and after each pass only if that fails."""
    stages, before, device = [], (program.constants(), str(program)), recipe.context.device
    for step in passes:
        run_passes(program, recipe, [step])
        stages.append((step, program.copy()))
    has_changed = (program.constants(), str(program)) != before
    if has_changed and not _distance(run(program, example.inputs, device), example) <= _FLOAT32_TOLERANCE:
        for step, stage in stages:
            _compare(run(stage, example.inputs, device), example, _FLOAT32_TOLERANCE, step)


def _distance(outputs: Sequence[Tensor], example: Example) -> float:
    """The largest relative error of a float output, where the example's `is_ordinary`."""
    errors = [torch.zeros((), dtype=torch.float64)]
    for actual, expected in zip(outputs, example.outputs, strict=True):
        if actual.shape != expected.shape:
            return torch.inf
        if expected.is_floating_point():
            actual, expected, finite = actual.cpu().double(), expected.cpu().double(), is_ordinary(expected).cpu()
            errors.append((actual - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-6))
    return float(torch.stack(errors).max())


def _compare(outputs: Sequence[Tensor], example: Example, tolerance: float, step: Pass) -> None:
    if not (distance := _distance(outputs, example)) <= tolerance:
        remedy = (
            "If the model's output overflows its dtype, load it in float32."
            if step is canonicalize
            else "Switch that pass off: rotate=() and method='gptq' or 'rtn' run none of qcompile's own."
        )
        raise QCompileError(
            f"The pass {name_of(step)} changed the model's output on the example by {distance:.2g} of its size, where "
            f"{tolerance:g} is allowed. {remedy}"
        )
