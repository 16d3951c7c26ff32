"""What `compile` was asked for, with all checked that can be before the model is captured."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from qcompile.calibration.data import CANNOT_WRITE, read_samples
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets
from qcompile.formats.external.writing import Format
from qcompile.formats.pretrained.carried import with_unused
from qcompile.formats.pretrained.loading import assets_of, open_pretrained, refuse_quantized, tokenizer_of
from qcompile.frontend.capture import is_language_model
from qcompile.frontend.example import Call, example_for
from qcompile.ir.program import Program
from qcompile.model import CompiledModel
from qcompile.passes.order import Pass
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.pipeline import arguments
from qcompile.pipeline.patterns import exceptions
from qcompile.runtime.bind import Machine
from qcompile.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Request:
    model: nn.Module
    call: Call | None
    recipe: Recipe
    ignore: Sequence[str]
    overrides: Mapping[str, Scheme | None]
    target: Format | None
    machine: Machine
    assets: Assets
    samples: list[Sample]
    writes_text: bool
    extra_passes: Sequence[Pass]
    output: Path | None  # where the result goes, if it is not to be run

    @classmethod
    def of(cls, given: Mapping[str, Any], output: Path | None = None) -> Self:
        """The cheapest checks come first."""
        model, calibration = given["model"], given["calibration"]
        if not isinstance(model, nn.Module | str | os.PathLike) or isinstance(model, CompiledModel):
            found = "is already compiled" if isinstance(model, CompiledModel) else f"is a {type(model).__name__}"
            raise QCompileError(f"The model {found}. Pass a float nn.Module, a hub id or a folder.")
        if isinstance(model, torch.jit.ScriptModule):
            raise QCompileError("The model is TorchScript. Pass it as it was before torch.jit.script or trace.")
        scheme = given["scheme"]
        scheme = arguments.default_scheme(given["target"]) if scheme is arguments.DEFAULT_SCHEME else scheme
        choices = (given[name] for name in ("method", "rotate", "act_order", "learn", "seed"))
        recipe = arguments.recipe_for(scheme, *choices, calibration is not None)  # type: ignore[call-arg]
        ignore, overrides = arguments.layer_rules(given["ignore"], given["overrides"], recipe)
        passes = arguments.passes(given["extra_passes"])
        target = arguments.target_for(given["target"], given["tensor_parallel"])
        own = next(model.parameters(), torch.empty(0)).device if isinstance(model, nn.Module) else "cpu"
        device = own if given["device"] is None else given["device"]
        machine = arguments.machine_for(device, given["kernels"], given["exact_activations"])

        model = model if isinstance(model, nn.Module) else open_pretrained(model)
        refuse_quantized(getattr(model, "config", None), "The model")
        if empty := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise QCompileError(f"The parameter {empty[0]} is on the meta device. Load the model's weights first.")
        tokenizer = tokenizer_of(model) if given["tokenizer"] is None else given["tokenizer"]
        writes = isinstance(calibration, str) and calibration == "self"
        if writes and not is_language_model(model):
            raise QCompileError(CANNOT_WRITE)
        assets, samples = assets_of(model, tokenizer, is_given=given["tokenizer"] is not None), list[Sample]()
        if not writes and calibration is not None:
            columns = arguments.strings("calibration_column", given["calibration_column"])
            samples = read_samples(calibration, tokenizer, model, assets.processor, columns)
        call = example_for(model, given, samples)
        recipe = replace(recipe, device=machine.device)
        return cls(model, call, recipe, ignore, overrides, target, machine, assets, samples, writes, passes, output)

    @property
    def is_calibrated(self) -> bool:
        return self.writes_text or bool(self.samples)

    def with_unused(self, captured: Program) -> Self:
        """For a model that is this one graph, with the parameters that it never reads among the assets."""
        return replace(self, assets=with_unused(self.assets, self.model, captured))

    def recipe_for(self, layers: Sequence[str]) -> Recipe:
        recipe = replace(self.recipe, exceptions=exceptions(list(dict.fromkeys(layers)), self.ignore, self.overrides))
        if self.assets.tensors and is_language_model(self.model):  # see `formats.carried`
            recipe = replace(recipe, barred=recipe.barred | {Rotation.R1.value})
        return recipe
