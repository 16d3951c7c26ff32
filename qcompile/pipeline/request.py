"""`Request`: the arguments of `compile`, checked, with the model opened and the calibration data read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from qcompile.calibration.data import CANNOT_WRITE, read_samples
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets
from qcompile.formats.external.writing import Writer
from qcompile.formats.pretrained.loading import as_tokenizer, assets_of, open_pretrained, refuse_quantized, tokenizer_of
from qcompile.formats.pretrained.merging import merged
from qcompile.formats.pretrained.source import source_of
from qcompile.frontend.calls import is_language_model
from qcompile.frontend.example import Call, example_for
from qcompile.frontend.state import constants_of
from qcompile.ir.program import Constant
from qcompile.model import CompiledModel
from qcompile.passes.order import Pass
from qcompile.pipeline.options import (
    DEFAULT_SCHEME,
    Options,
    checked_passes,
    default_scheme,
    strings,
    target_for,
)
from qcompile.pipeline.target import Fit
from qcompile.runtime.bind import Machine, machine_for


@dataclass(frozen=True, eq=False)
class Request:
    model: nn.Module
    call: Call | None
    options: Options
    target: Writer | None
    machine: Machine
    assets: Assets
    samples: list[Sample]
    writes_text: bool
    extra_passes: Sequence[Pass]
    output: Path | None  # where the result goes, if it is not to be run
    fit: Fit | None = None  # of the model's class to `target`
    layers_only: bool = False  # the backend's: it takes the quantized layers, and Dynamo runs the code around them
    is_dry: bool = False  # only a plan is wanted

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        output: Path | None = None,
        samples: list[Sample] | None = None,
        *,
        layers_only: bool = False,
    ) -> Self:
        """Check the arguments that `compile` was `given`, the cheapest first. `samples` were read earlier."""
        model, calibration = given["model"], given["calibration"]
        if not isinstance(model, nn.Module | str | os.PathLike) or isinstance(model, CompiledModel):
            found = "is already compiled" if isinstance(model, CompiledModel) else f"is a {type(model).__name__}"
            raise QCompileError(f"The model {found}. Pass a float nn.Module, a hub id or a folder.")
        if isinstance(model, torch.jit.ScriptModule):
            raise QCompileError("The model is TorchScript. Pass it as it was before torch.jit.script or trace.")
        scheme = given["scheme"]
        scheme = default_scheme(given["target"]) if scheme is DEFAULT_SCHEME else scheme
        options = Options.of({**given, "scheme": scheme})
        passes = checked_passes(given["extra_passes"])
        target = target_for(given["target"], given["tensor_parallel"], options)
        own = next(model.parameters(), torch.empty(0)).device if isinstance(model, nn.Module) else "cpu"
        device = own if given["device"] is None else given["device"]
        machine = machine_for(device, given["kernels"], given["exact_activations"])

        samples, fit = samples or [], None
        fitted = partial(Fit.of, options=options, is_calibrated=calibration is not None or bool(samples))
        if target and not isinstance(model, nn.Module) and not os.path.exists(os.path.expanduser(model)):
            empty, _, assets = _opened(given, shapes_only=True)  # so that a refusal comes before the download
            fit = fitted(target, empty, assets)
        model, tokenizer, assets = _opened(given, merges=not layers_only)
        writes = isinstance(calibration, str) and calibration == "self"
        if writes and not is_language_model(model):
            raise QCompileError(CANNOT_WRITE)
        fit = fit or (fitted(target, model, assets) if target else None)
        if not (writes or samples) and calibration is not None:
            columns = strings("calibration_column", given["calibration_column"])
            samples = read_samples(calibration, tokenizer, model, assets.processor, columns, with_spare=True)
        call = example_for(model, given, samples)
        return cls(
            model,
            call,
            options,
            target,
            machine,
            assets,
            samples,
            writes,
            passes,
            output,
            fit,
            layers_only,
        )

    @property
    def is_calibrated(self) -> bool:
        return self.writes_text or bool(self.samples)

    @property
    def with_more_than_text(self) -> list[Sample]:
        """The samples of a language model that only its own code can run, such as those with pictures."""
        return [sample for sample in self.samples if not sample.is_text] if self.call is None else []

    @cached_property
    def constants(self) -> dict[str, Constant]:
        """The model's parameters and buffers, by name."""
        return constants_of(self.model)


def _opened(
    given: Mapping[str, Any], *, merges: bool = True, shapes_only: bool = False
) -> tuple[nn.Module, Any, Assets]:
    """The model that `compile` was `given`, with its tokenizer and its assets."""
    model, revision = given["model"], given["revision"]
    if not isinstance(model, nn.Module):
        model, revision = open_pretrained(model, revision, shapes_only=shapes_only), None
    elif revision is not None and (source := source_of(model, revision)):
        revision = source.commit  # so that a branch that moves now changes nothing
    refuse_quantized(getattr(model, "config", None), "The model")
    if empty := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise QCompileError(f"The parameter {empty[0]} is on the meta device. Load the model's weights first.")
    model, unmerged = merged(model) if merges else (model, ())
    is_given = given["tokenizer"] is not None
    tokenizer = as_tokenizer(given["tokenizer"]) if is_given else tokenizer_of(model, revision)
    return model, tokenizer, assets_of(model, tokenizer, is_given=is_given, revision=revision).with_skips(*unmerged)
