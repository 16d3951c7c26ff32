"""The model that a command works on. Opening it is cheap, and it is built only after every check has passed."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from qcompile.cli.flags import RecipeFlags, RunFlags
from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.formats.assets import MODULES, Assets
from qcompile.formats.opening import Quantized, find_quantized
from qcompile.formats.pretrained.source import Source, hub_errors, source_of
from qcompile.formats.quick_tokenizer import quick_tokenizer
from qcompile.ir.language import LanguageModel
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel, language_model_of
from qcompile.model import CompiledModel
from qcompile.runtime.bind import Machine
from qcompile.system import background
from qcompile.system.collector import gc_paused
from qcompile.system.progress import progress_if_slow


class NotALanguageModelError(QCompileError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not a causal language model, which this command needs. Use it from Python.")


@dataclass(frozen=True)
class Subject:
    """The model that a command was given, either quantized or still in float."""

    name: str
    language_model: LanguageModel | None
    source: Source | None  # of the float model
    find_tokenizer: Callable[[], Any]
    find_processor: Callable[[], Any]
    build: Callable[[], CompiledModel]
    find_quick_tokenizer: Callable[[], Any] | None = None

    @property
    def limits(self) -> LanguageModel:
        if self.language_model is None:
            raise NotALanguageModelError(self.name)
        return self.language_model

    def tokenizer(self, *, quick: bool = False) -> Any:
        """A `quick` one serves prompts and replies, and may spare importing transformers."""
        if (tokenizer := ((quick and self.find_quick_tokenizer) or self.find_tokenizer)()) is None:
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
        from qcompile.formats.pretrained.loading import load_pretrained

        own = self.source and str(self.source)
        if not (source := own if self.source and named == self.source.name else named or own):
            raise QCompileError(f"{self.name} does not say which model it was made from. Name it with --original.")
        if artifact.is_artifact(source):
            raise QCompileError(f"{source} is quantized. --original takes the float model.")
        try:
            model: Any = load_pretrained(source, dtype)
        except QCompileError as error:
            raise QCompileError(f"{error} It is the original to compare with, and --original names another.") from error
        if len({limits and limits.vocabulary for limits in (_limits(model), self.language_model)}) > 1:
            raise QCompileError(f"{source} and {self.name} do not share one vocabulary. Name the right --original.")
        return source, model.to(device)


def open_subject(name: str, recipe: RecipeFlags, run: RunFlags) -> Subject:
    """Open a causal language model."""
    if (subject := open_any(name, recipe, run)).language_model is None:
        raise NotALanguageModelError(name)
    return subject


def open_any(name: str, recipe: RecipeFlags, run: RunFlags) -> Subject:
    machine = run.start()
    if not artifact.is_artifact(name):
        recipe.arguments("none")  # so that no download comes before an error in the flags
    if found := find_quantized(name, recipe.revision):
        return _open_quantized(name, found, recipe, machine)

    import qcompile.api
    from qcompile.formats.pretrained.adapter_folder import adapter_of
    from qcompile.formats.pretrained.loading import assets_of, open_pretrained, tokenizer_of

    arguments = compile_arguments(name, recipe, run, machine, "none")
    model = open_pretrained(name, recipe.revision)
    limits = _limits(model)
    arguments["tokenizer"] = tokenizer = arguments["tokenizer"] or tokenizer_of(model)
    build = partial(qcompile.api.compile, model, **arguments)
    return Subject(
        name,
        limits,
        adapter_of(model) or source_of(model),
        lambda: tokenizer,
        lambda: assets_of(model, None, is_given=False).processor(),
        build,
    )


def open_encoder(name: str, recipe: RecipeFlags, run: RunFlags) -> Any:
    """For a model that `open_subject` has refused: a `SentenceTransformer` whose transformer is compiled."""
    import sentence_transformers

    import qcompile.api
    from qcompile.formats.pretrained.loading import open_pretrained

    if recipe.tokenizer is not None:
        raise QCompileError("An encoder keeps its own tokenizer. Leave --tokenizer out.")
    machine, found = run.start(), find_quantized(name, recipe.revision)
    source = Source(str(found.path)) if found else Source.of(name, recipe.revision)
    if not (found or source.fetch(MODULES)) and getattr(open_pretrained(source).config, "is_encoder_decoder", False):
        raise QCompileError(f"{name} is an encoder-decoder, which cannot be served. Use it from Python.")
    settings = {"kernels": run.kernels, "exact_activations": run.exact_activations}
    with hub_errors(f"{name} is no causal language model, and no encoder of text:", "Use it from Python"):
        encoder = sentence_transformers.SentenceTransformer(
            source.name,
            revision=source.commit,
            device=str(machine.device) if found else "cpu",
            model_kwargs=settings if found else None,
            local_files_only=bool(found),
        )
    # Where a tokenizer's files are missing, transformers makes one of special tokens alone.
    if not encoder.supports("text") or len(encoder.tokenizer) <= len(encoder.tokenizer.all_special_ids):
        raise QCompileError(f"{name} takes no text, or has no tokenizer, so it cannot be served.")
    if found:
        return encoder
    arguments = compile_arguments(name, recipe, run, machine, "none")
    return qcompile.api.compile(encoder, revision=source.commit, **arguments)


def compile_arguments(
    name: str, recipe: RecipeFlags, run: RunFlags, machine: Machine, default_calibration: str
) -> dict[str, Any]:
    from qcompile.formats.pretrained.loading import as_tokenizer

    return recipe.arguments(default_calibration) | {
        "tokenizer": as_tokenizer(_tokenizer_name(name, recipe)),
        "device": machine.device,
        "kernels": run.kernels,
        "exact_activations": run.exact_activations,
        "seed": run.seed or 0,
    }


def _tokenizer_name(name: str, recipe: RecipeFlags) -> str | None:
    """The tokenizer of the model's own repository has the model's revision."""
    is_own = recipe.tokenizer == name and recipe.revision and not os.path.exists(os.path.expanduser(name))
    return f"{name}@{recipe.revision}" if is_own else recipe.tokenizer


def _limits(model: Any) -> LanguageModel | None:
    from qcompile.frontend.calls import is_language_model, limits_of

    return limits_of(model) if is_language_model(model) else None


def _open_quantized(name: str, found: Quantized, recipe: RecipeFlags, machine: Machine) -> Subject:
    if given := [flag for flag in recipe.given() if flag not in ("--tokenizer", "--revision")]:
        raise QCompileError(f"{name} is already quantized, so {given[0]} cannot apply. Give the float model instead.")
    program, assets = found.read(_tokenizer_name(name, recipe))
    source, build = assets.source and Source(assets.source, assets.commit), partial(_build, program, assets, machine)
    tools = assets.tokenizer, assets.processor, build, partial(quick_tokenizer, assets)
    return Subject(name, language_model_of(program), source or None, *tools)


def _build(program: Program | SplitModel, assets: Assets, machine: Machine) -> CompiledModel:
    with progress_if_slow("Building kernels"), gc_paused(freeze=True) if assets.checksum else nullcontext():
        model = CompiledModel(program, assets, machine)
    background.forget()
    return model


def kernel_names(model: CompiledModel) -> str:
    return ", ".join(sorted({layer.kernel for layer in model.report.layers})) or "float"
