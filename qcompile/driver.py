"""From `compile`'s arguments to a quantized program."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from qcompile import arguments
from qcompile.calibration.data import make_batches, read_samples
from qcompile.calibration.samples import Sample
from qcompile.companions import Companions
from qcompile.errors import QCompileError, QCompileWarning
from qcompile.formats import artifact
from qcompile.ir.capture import Captured, capture_language_model, capture_module, is_language_model
from qcompile.ir.nodes import is_layer, layer_name
from qcompile.ir.program import Program
from qcompile.model import CompiledModel
from qcompile.passes import auto
from qcompile.passes.guard_heads import guard_heads
from qcompile.passes.learning.descent import Course
from qcompile.passes.learning.rotations import learn_rotations, learnable
from qcompile.passes.learning.scales import learn_scales
from qcompile.passes.patterns import exceptions
from qcompile.passes.pipeline import (
    FLOAT_PASSES,
    QUANTIZING_PASSES,
    Example,
    Pass,
    run_canonicalize,
    run_checked,
    run_passes,
)
from qcompile.passes.quantize_linears import check_weights
from qcompile.passes.recipe import Learn, Recipe
from qcompile.passes.totals import count_totals, report_floats
from qcompile.pretrained import load_pretrained, refuse_quantized, tokenizer_of
from qcompile.progress import progress
from qcompile.runtime.bind import Machine
from qcompile.self_calibration import written_rows

_ENCODER_INPUTS = ("input_ids", "attention_mask")


@dataclass(frozen=True)
class Work:
    """A canonical program, with every argument checked."""

    model: nn.Module
    program: Program
    example: Example
    recipe: Recipe
    machine: Machine
    companions: Companions
    samples: list[Sample]
    writes_text: bool
    extra_passes: Sequence[Pass]


def prepare(given: Mapping[str, Any]) -> Work:
    """All that can fail on a caller's argument, cheapest first."""
    model, calibration = given["model"], given["calibration"]
    if not isinstance(model, nn.Module | str | os.PathLike) or isinstance(model, CompiledModel):
        found = "is already compiled" if isinstance(model, CompiledModel) else f"is a {type(model).__name__}"
        raise QCompileError(f"The model {found}. Pass a float nn.Module, a hub id or a folder.")
    choices = (given[name] for name in ("scheme", "method", "rotate", "act_order", "learn", "seed"))
    recipe = arguments.recipe_for(*choices, calibration is not None)  # type: ignore[call-arg]
    ignore, overrides = arguments.layer_rules(given["ignore"], given["overrides"], recipe)
    extra_passes = arguments.passes(given["extra_passes"])
    target = arguments.target_for(given["target"], given["tensor_parallel"])
    own = next(model.parameters(), torch.empty(0)).device if isinstance(model, nn.Module) else "cpu"
    device = own if given["device"] is None else given["device"]
    machine = arguments.machine_for(device, given["kernels"], given["exact_activations"])

    model = model if isinstance(model, nn.Module) else _load_float(model)
    refuse_quantized(getattr(model, "config", None), "The model")
    if empty := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise QCompileError(f"The parameter {empty[0]} is on the meta device. Load the model's weights first.")
    tokenizer = tokenizer_of(model) if given["tokenizer"] is None else given["tokenizer"]
    writes_text = isinstance(calibration, str) and calibration == "self"
    if writes_text and not is_language_model(model):
        raise QCompileError("calibration='self' needs a causal language model. Pass samples, or calibration=None.")
    samples = [] if writes_text or calibration is None else read_samples(calibration, tokenizer)

    with progress("Capturing the graph"):
        captured = _capture(model, given, samples)
        check_weights(program := captured.program)
        example = run_canonicalize(program, Example(captured.inputs, captured.outputs))
        check_weights(program)
    layers = list(dict.fromkeys(layer_name(node) for node in program.graph.nodes if is_layer(node)))
    recipe = replace(recipe, exceptions=exceptions(layers, ignore, overrides), device=machine.device)
    companions = Companions.of(model, tokenizer)
    if target:
        from qcompile.formats.target import constrain

        recipe = constrain(target, program, companions, recipe, calibration is not None)
    if Learn.ROTATIONS in recipe.learn:
        learnable(program, recipe)
    return Work(model, program, example, recipe, machine, companions, samples, writes_text, extra_passes)


def quantize(work: Work) -> Program:
    """Calibrate, and run every pass that comes before a device is known."""
    program, recipe, samples = work.program, work.recipe, work.samples
    if work.writes_text:
        samples = read_samples(written_rows(program, work.machine, recipe.seed), None)
    if samples:
        recipe = replace(recipe, batches=make_batches(samples, program.signature, program.report))
    course = Course.of(program.copy(), recipe, work.example.inputs) if recipe.learn else None
    recipe = auto.decide(program, recipe)

    def quantized(program: Program, recipe: Recipe) -> Program:
        run_checked(program, recipe, (*FLOAT_PASSES, *work.extra_passes), work.example)
        run_passes(program, recipe, QUANTIZING_PASSES)
        return program

    if course and Learn.ROTATIONS in recipe.learn:
        program = learn_rotations(program, recipe, course, quantized)
    else:
        program = quantized(program, recipe)
    if course and Learn.SCALES in recipe.learn:
        learn_scales(program, recipe, course)
    guard_heads(program, work.example.inputs, recipe.device)
    count_totals(program)
    if recipe.scheme:
        report_floats(program)
    if program.signature.language_model and recipe.kv_bits < program.report.kv_bits:
        message = f"kv_bits={recipe.kv_bits} has no effect on this model. The report says why."
        warnings.warn(message, QCompileWarning, stacklevel=3)
    return program


def _load_float(source: str | os.PathLike[str]) -> nn.Module:
    if artifact.is_artifact(source):
        raise QCompileError(f"{os.fspath(source)} is already compiled. Open it with qcompile.load.")
    return load_pretrained(source)


def _capture(model: nn.Module, given: Mapping[str, Any], samples: list[Sample]) -> Captured:
    args, kwargs = given["example_inputs"], given["example_kwargs"]
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = None, args
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
        raise QCompileError("example_inputs is a tuple of one call's arguments, and example_kwargs a dict of them.")
    token_arguments = {"input_ids", "attention_mask", "position_ids"}
    if is_language_model(model) and token_arguments.issuperset(kwargs or ()) and given["dynamic_shapes"] is None:
        return capture_language_model(model)
    if args is None and kwargs is None:
        if samples:
            args, kwargs = samples[0].call_of(model)
        elif getattr(model, "main_input_name", None) == "input_ids":
            ones = torch.ones(2, 8, dtype=torch.int64, device=next(model.parameters()).device)
            kwargs = dict.fromkeys(_ENCODER_INPUTS, ones)
        else:
            raise QCompileError(
                "qcompile must see the model called once. Pass example_inputs=(x, ...), or calibration."
            )
    return capture_module(model, args or (), kwargs or {}, given["dynamic_shapes"])
