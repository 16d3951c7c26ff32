"""The model that a command works on. Opening it is cheap, and it is built only after every check has passed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qcompile.cli.flags import RecipeFlags, RunFlags
from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.formats.assets import Assets
from qcompile.formats.opening import find_quantized, read_quantized
from qcompile.formats.pretrained.loading import (
    assets_of,
    load_pretrained,
    load_tokenizer,
    open_pretrained,
    tokenizer_of,
)
from qcompile.ir.language import LanguageModel
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel, language_model_of
from qcompile.model import CompiledModel
from qcompile.runtime.bind import Machine
from qcompile.system.progress import progress


@dataclass(frozen=True)
class Subject:
    """A causal language model that a command was given, either quantized or still in float."""

    name: str
    limits: LanguageModel
    source: str | None  # of the float model
    find_tokenizer: Callable[[], Any]
    find_processor: Callable[[], Any]
    build: Callable[[], CompiledModel]

    def tokenizer(self) -> Any:
        if (tokenizer := self.find_tokenizer()) is None:
            raise QCompileError(f"{self.name} has no tokenizer, so it cannot read text. Name one with --tokenizer.")
        return tokenizer

    def picture_processor(self) -> Any:
        if not hasattr(processor := self.find_processor(), "image_processor"):
            raise QCompileError(
                f"{self.name} takes no pictures, or has no processor for them. Leave --image out, or give a "
                "vision-language model."
            )
        return processor

    def original(self, named: str | None, dtype: torch.dtype | str, device: torch.device) -> tuple[str, nn.Module]:
        """Load the float model to compare with. Returns its name too."""
        if not (source := named or self.source):
            raise QCompileError(f"{self.name} does not say which model it was made from. Name it with --original.")
        if artifact.is_artifact(source):
            raise QCompileError(f"{source} is quantized. --original takes the float model.")
        try:
            model: Any = load_pretrained(source, dtype)
        except QCompileError as error:
            raise QCompileError(f"{error} It is the original to compare with, and --original names another.") from error
        if _limits(model, source).vocabulary != self.limits.vocabulary:
            raise QCompileError(f"{source} and {self.name} do not share one vocabulary. Name the right --original.")
        return source, model.to(device)


def open_subject(name: str, recipe: RecipeFlags, run: RunFlags) -> Subject:
    machine = run.start()
    if not artifact.is_artifact(name):
        recipe.arguments("none")  # so that no download comes before an error in the flags
    if folder := find_quantized(name):
        return _open_quantized(name, folder, recipe, machine)

    import qcompile.api

    arguments = compile_arguments(recipe, run, machine, "none")
    model = open_pretrained(name)
    limits = _limits(model, name)
    arguments["tokenizer"] = tokenizer = arguments["tokenizer"] or tokenizer_of(model)
    build = partial(qcompile.api.compile, model, **arguments)
    return Subject(
        name, limits, name, lambda: tokenizer, lambda: assets_of(model, None, is_given=False).processor(), build
    )


def compile_arguments(recipe: RecipeFlags, run: RunFlags, machine: Machine, default_calibration: str) -> dict[str, Any]:
    return recipe.arguments(default_calibration) | {
        "tokenizer": None if recipe.tokenizer is None else load_tokenizer(recipe.tokenizer),
        "device": machine.device,
        "kernels": run.kernels,
        "exact_activations": run.exact_activations,
        "seed": run.seed or 0,
    }


def _limits(model: Any, name: str) -> LanguageModel:
    from qcompile.frontend.calls import is_language_model, limits_of

    if not is_language_model(model):
        raise _not_a_language_model(name)
    return limits_of(model)


def _open_quantized(name: str, folder: Path, recipe: RecipeFlags, machine: Machine) -> Subject:
    if given := [flag for flag in recipe.given() if flag != "--tokenizer"]:
        raise QCompileError(f"{name} is already quantized, so {given[0]} cannot apply. Give the float model instead.")
    program, assets = read_quantized(folder, name)
    if (limits := language_model_of(program)) is None:
        raise _not_a_language_model(name)
    tokenizer = assets.tokenizer if recipe.tokenizer is None else partial(load_tokenizer, recipe.tokenizer)
    return Subject(name, limits, assets.source, tokenizer, assets.processor, partial(_build, program, assets, machine))


def _build(program: Program | SplitModel, assets: Assets, machine: Machine) -> CompiledModel:
    with progress("Building kernels"):
        return CompiledModel(program, assets, machine)


def _not_a_language_model(name: str) -> QCompileError:
    return QCompileError(f"{name} is not a causal language model, which this command needs. Use it from Python.")


def kernel_names(model: CompiledModel) -> str:
    return ", ".join(sorted({layer.kernel for layer in model.report.layers})) or "float"
