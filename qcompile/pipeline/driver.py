"""From a request to a quantized program."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from qcompile.calibration.batch import Batch
from qcompile.calibration.data import make_batches, read_samples
from qcompile.calibration.journal import Journal
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileWarning
from qcompile.formats.assets import Assets
from qcompile.frontend.capture import Captured, language_example
from qcompile.ir.nodes import layer_name, layers_of
from qcompile.ir.program import Program
from qcompile.ir.weights import check_weights, matrices_of
from qcompile.model import CompiledModel
from qcompile.passes.learning.descent import Distillation, required_training_split
from qcompile.passes.learning.rotations import learn_rotations, learnable
from qcompile.passes.learning.scales import learn_scales
from qcompile.passes.order import (
    FLOAT_PASSES,
    PLANNING_PASSES,
    QUANTIZING_PASSES,
    Example,
    Pass,
    check_canonical,
    finish_pass,
    make_canonical,
    run_checked,
    run_passes,
)
from qcompile.passes.recipe import Learn, Recipe
from qcompile.passes.totals import count_totals, report_floats
from qcompile.pipeline import auto
from qcompile.pipeline.request import Request
from qcompile.pipeline.self_calibration import draft_recipe, written_rows
from qcompile.pipeline.target import constrain
from qcompile.runtime.bind import Machine
from qcompile.system.progress import progress


@dataclass(frozen=True)
class Work:
    """A canonical program that has been checked against its model."""

    program: Program
    example: Example
    recipe: Recipe
    machine: Machine
    samples: Sequence[Sample] = ()
    writes_text: bool = False
    extra_passes: Sequence[Pass] = ()


@dataclass(eq=False)
class Whole:
    """A model that is one graph. Until `check`, no matrix of a language model has been read."""

    request: Request
    captured: Program
    program: Program
    recipe: Recipe
    example: Example | None

    @classmethod
    def of(cls, request: Request, found: Captured) -> Self:
        example = None if request.call is None else Example(found.inputs, found.outputs)
        with progress("Capturing the graph"):
            make_canonical(program := found.program.copy())
        for gap in found.gaps:
            program.report.skip(gap, "the graph has no answer for it, and the model's own code is not kept")
        request = request.with_unused(found.program)
        recipe = request.recipe_for([layer_name(node) for node in layers_of(program)])
        if request.target:
            recipe = constrain(request.target, program, request.assets, recipe, request.is_calibrated)
        if Learn.ROTATIONS in recipe.learn:
            learnable(program, recipe)
        return cls(request, found.program, program, recipe, example)

    @property
    def programs(self) -> list[Program]:
        return [self.program]

    def check(self) -> int:
        """Read the weights, and compare the graph with the model. Gives the weights' checksum."""
        with progress("Checking the weights"):
            checksum = check_weights(self.captured)
            check_weights(self.program, known=matrices_of(self.captured))
            self.example = check_canonical(self.program, self.example or Example(*language_example(self.request.model)))
        return checksum

    def plan(self) -> Program:
        program, samples = self.program, self.request.samples
        if samples:
            batches = make_batches(samples, program.signature, program.report)
            if self.recipe.learn:
                required_training_split(batches, program.signature)
        return planned(program, auto.presume(program, self.recipe, self.request.is_calibrated))

    def quantize(self, journal: Journal) -> Program:
        assert self.example
        request, recipe = self.request, replace(self.recipe, journal=journal)
        data = request.samples, request.writes_text
        program = quantize(Work(self.program, self.example, recipe, request.machine, *data, request.extra_passes))
        if recipe.scheme:
            report_floats(program)
        return program


def planned(program: Program, recipe: Recipe) -> Program:
    """As it would be quantized, with no matrix read until it is asked for. Scaling changes no size, and is left out."""
    run_passes(program, replace(recipe, scale=False), PLANNING_PASSES)
    count_totals(program)
    return program


def quantize(work: Work) -> Program:
    """Calibrate, and run every pass that comes before a device is known."""
    program, recipe = work.program, work.recipe
    if work.samples or work.writes_text:
        recipe = replace(recipe, batches=_batches(work))
    distillation = Distillation.of(program.copy(), recipe, work.example.inputs) if recipe.learn else None
    recipe = auto.decide(program, recipe)

    def quantized(program: Program, recipe: Recipe) -> Program:
        run_checked(program, recipe, (*FLOAT_PASSES, *work.extra_passes), work.example)
        run_passes(program, recipe, QUANTIZING_PASSES)
        return program

    if distillation and Learn.ROTATIONS in recipe.learn:
        program = learn_rotations(program, recipe, distillation, quantized)
    else:
        program = quantized(program, recipe)
    if distillation and Learn.SCALES in recipe.learn:
        learn_scales(program, recipe, distillation)
        finish_pass(program, "learn_scales")
    count_totals(program)
    if program.signature.language_model and recipe.kv_bits < program.report.kv_bits:
        message = f"kv_bits={recipe.kv_bits} has no effect on this model. The report says why."
        warnings.warn(message, QCompileWarning, stacklevel=3)
    return program


def _batches(work: Work) -> list[Batch]:
    program, samples = work.program, work.samples

    def writer() -> torch.nn.Module:
        return CompiledModel(planned(program.copy(), draft_recipe(work.recipe)), Assets(), work.machine)

    if work.writes_text:
        samples = read_samples(written_rows(writer, program.signature.language_model, work.recipe), None)
    return make_batches(samples, program.signature, program.report)
