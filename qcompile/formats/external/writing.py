"""Export a program in another tool's format."""

import os
import shutil
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError
from torch import Tensor

from qcompile.errors import QCompileError, suggest, warn
from qcompile.formats.assets import Assets, json_bytes
from qcompile.formats.card import with_card
from qcompile.formats.external import WRITERS, config, import_class
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.experts import in_pieces
from qcompile.formats.external.limits import HAZARDS, Limits, has_interleaved_pieces, hazards_of
from qcompile.formats.external.recover import NoPlaceError, Template
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.towers import tower_weights
from qcompile.formats.pretrained import tokenizer_files
from qcompile.formats.pretrained.tensors import write_tensors
from qcompile.frontend.capture import CaptureError
from qcompile.ir.encodings import TieredEncoding
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import args_of, layer_name, layers_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, shape_of
from qcompile.ir.split_model import SplitModel, graph_of
from qcompile.report import Skip, some
from qcompile.scheme import Scheme
from qcompile.system.progress import progress, track

NO_VOCABULARY = "no_vocabulary"
GGUF_SUFFIX = ".gguf"


@dataclass(frozen=True)
class Writer:
    """Exports a program as a transformers checkpoint. This class writes float weights, which is the format "dense".

    A quantized format's subclass gives `limits`, `layer_tensors` and `quantization_config`. One that is no transformers
    checkpoint gives `limits` and `write`.
    """

    limits: ClassVar[Limits | None] = None
    halves_experts: ClassVar[bool] = False  # see `Names.cuts`
    converts_floats: ClassVar[bool] = True  # to the shapes of the original checkpoints, such as one for each expert
    separator: ClassVar[str] = "."  # between a layer's name and that of one of its tensors

    name: str
    tensor_parallel: int  # how many GPUs a server will split the model across

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Give the tensors that store one quantized layer, by their names within it. `dtype` is the model's."""
        raise NotImplementedError

    def other_tensors(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Tensor]:
        """Any further tensors that the format's readers need, by their full names."""
        return {}

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        raise NotImplementedError

    def check_architecture(self, skeleton: Skeleton) -> None:
        """Refuse a model that the format's readers would compute differently."""

    def exceptions(self, template: Template, scheme: Scheme) -> Iterator[tuple[str, Scheme | None, str]]:
        """Give each layer that the format cannot hold under `scheme`, with the scheme that it can, and the reason."""
        for name, site in template.sites.items():
            if why := self._why_float(name, site, template.skeleton):
                yield name, None, why

    def as_stored(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
        """The checkpoint as `limits` is to see it, without what `write` and the format's readers take care of."""
        is_served = self.limits and self.limits.served
        return in_pieces(checkpoint, skeleton, in_halves=self.halves_experts) if is_served else checkpoint

    def why_not_transformers(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        """Why transformers would fail on the export, or leave its experts random."""
        has_experts = any(checkpoint.sites[name].experts for name in checkpoint.layers)
        return "it takes no quantized experts" if has_experts else None

    def other_reader(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        """The tool besides vLLM that loads what transformers cannot. GPTQModel knows experts by the usual names."""
        stack = next(name for name in checkpoint.layers if checkpoint.sites[name].experts)
        names = skeleton.cuts(stack)[0][0].name, skeleton.stored_name(stack)
        return "GPTQModel" if all(name.endswith("_proj") for name in names) else None

    def vocabulary(self, assets: Assets) -> Any:
        """Describe the tokenizer for `write`, or refuse it. Only a format with tokenizers of its own needs this."""

    def unserved(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Iterator[str]:
        """Give each reason why vLLM would refuse the export."""
        if self.limits and self.limits.served:
            yield from self.limits.unserved(checkpoint, self.tensor_parallel)
            if has_interleaved_pieces(checkpoint, skeleton):
                yield f"{HAZARDS['interleaved']}, so export needs allow='interleaved'"

    def require_language_model(self, is_language_model: bool, assets: Assets) -> None:
        if not is_language_model or assets.config() is None:
            raise QCompileError(
                f"The format {self.name!r} holds causal language models of transformers, and this is none. Use save."
            )

    def template(self, assets: Assets, dtype: torch.dtype, traits: Mapping[str, Hashable] | None = None) -> Template:
        """Capture the model's class, to find out which parameter each of a program's constants is.

        With `traits` it is short, as for a `Skeleton`. That is quick, and enough for `checkpoint` to refuse a model.
        """
        with self._refusing(), progress("Capturing the model's class"):
            self.check_architecture(skeleton := Skeleton(assets.config(), dtype, traits))
            try:
                template = Template(skeleton)
            except CaptureError:
                if not skeleton.skipped:
                    raise
                template = Template(Skeleton(assets.config(), dtype))  # its code needs the blocks that were skipped
            if self.limits and (problem := next(self.limits.unfit(template.sites), None)):
                raise QCompileError(problem)
            return template

    def checkpoint(self, template: Template, program: Program, assets: Assets) -> Checkpoint:
        """Return the program's weights as this format will hold them, or refuse. No matrix is read."""
        with self._refusing():
            skeleton, limits = template.skeleton, self.limits
            for heads in (shape_of(args_of(node)[0])[1] for node in program.find(qc.attention.default)):
                if heads % self.tensor_parallel:
                    raise QCompileError(
                        f"{self.tensor_parallel} GPUs cannot share {heads} heads. Change tensor_parallel"
                    )
            checkpoint = template.checkpoint(program, assets.tensors)
            if program.find(qc.round_cache.default):
                raise QCompileError("it has no KV cache that is rounded token by token. Use kv_bits=16")
            if limits is None:
                if program.find(qc.round_activations.default):
                    raise QCompileError("it cannot round activations. Use activation_bits=16, or 'compressed-tensors'")
                return checkpoint.unpacked(checkpoint.layers, program.dtype)
            tables = [name for name in checkpoint.layers if checkpoint.sites[name].is_table]
            if limits.packs_tables:
                tables = [name for name in tables if isinstance(checkpoint.layers[name].weight.format, TieredEncoding)]
                why = f"it has no tiered tables, so they are written in float. target={self.name!r} keeps them small"
                checkpoint = checkpoint.with_skips(*[Skip(f"the codes of {name}", why) for name in tables[:1]])
            checkpoint = checkpoint.unpacked(tables, program.dtype)
            floats = (name for name in checkpoint.layers if self._why_float(name, checkpoint.sites[name], skeleton))
            checkpoint = checkpoint.unpacked([x for x in floats if not checkpoint.layers[x].rounding], program.dtype)
            checkpoint = self._with_towers_that_fit(checkpoint, skeleton)
            if problem := self._problem(checkpoint, skeleton):
                raise QCompileError(problem)
            if limits.served and not checkpoint.layers:
                raise QCompileError("it has no quantized linear. Use the format 'dense'")
            return checkpoint

    def _why_float(self, name: str, site: Site, skeleton: Skeleton) -> str | None:
        if not (self.limits and self.limits.served) or site.is_table or site.experts:
            return None
        if site.is_gate:
            return "it is a router or a small gate, which servers keep in float"
        return None if skeleton.is_linear(name) else "it is no linear module, so readers cannot load it packed"

    def _problem(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        stored = self.as_stored(checkpoint, skeleton)
        return next(self.limits.problems(stored, self.tensor_parallel, self.name), None) if self.limits else None

    def _with_towers_that_fit(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
        """Dequantize the towers, unless the format's readers take them as they are."""
        if not (towers := [name for name in checkpoint.layers if checkpoint.sites[name].is_tower]):
            return checkpoint
        is_taken = self.limits and self.limits.towers and skeleton.loads_packed(towers)
        if not (why := self._problem(checkpoint, skeleton) if is_taken else "readers take no packed tower here"):
            return checkpoint
        skip = Skip(f"the codes of {some('layer', towers)}", f"they are written in float: {why.partition('. ')[0]}")
        return checkpoint.unpacked(towers, skeleton.dtype).with_skips(skip)

    def check(self, template: Template, program: Program, assets: Assets) -> None:
        """Refuse a float program that computes something else than its class."""
        with self._refusing():
            template.check(template.checkpoint(program, assets.tensors), program)

    def warn(self, checkpoint: Checkpoint, skeleton: Skeleton) -> None:
        """Warn of what an export will lack, and of the tools that will not load it."""
        for skip in checkpoint.left_out:
            warn(f"An export to {self.name!r} leaves out {skip.what}: {skip.why}.")
        if not (self.limits and self.limits.served):
            return
        why = self.why_not_transformers(checkpoint, skeleton)
        readers = self.other_reader(checkpoint, skeleton) if why else self.limits.readers
        if reasons := dict.fromkeys(self.unserved(self.as_stored(checkpoint, skeleton), skeleton)):
            use = f"is for {readers}" if readers else "may run in no other tool"
            warn(f"This model in {self.name!r} {use}. {'. '.join(reasons)}.")
        if why:
            others = " or ".join(filter(None, ("" if reasons else "vLLM", readers)))
            warn(f"transformers cannot load this model in {self.name!r}: {why}." + f" Use {others}." * bool(others))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Give any error of the block as the reason why the format cannot hold the model."""
        try:
            yield
        except QCompileError as error:
            remedy = f" With target={self.name!r}, and method and rotate at 'auto', compile makes only what fits."
            raise QCompileError(
                f"The format {self.name!r} cannot hold this model: {str(error).rstrip('.')}."
                + remedy * isinstance(error, NoPlaceError)
            ) from None

    def export(
        self,
        model: Program | SplitModel,
        assets: Assets,
        destination: str | os.PathLike[str],
        allow: str | Iterable[str],
    ) -> None:
        """Check that the format holds the program exactly, and write it."""
        allowed = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        for name in (name for name in allowed if name not in [*HAZARDS, NO_VOCABULARY]):
            choices = ", ".join(map(repr, HAZARDS))
            raise QCompileError(f"allow={name!r} is not known: the choices are {choices} and {NO_VOCABULARY!r}.")
        check_destination(path := Path(os.path.expanduser(destination)))
        if path.suffix == GGUF_SUFFIX and self.name != "gguf":
            raise QCompileError(f"The format {self.name!r} is a folder, and {path} names a GGUF file. Change either.")
        program = graph_of(model, self.name)
        self.require_language_model(bool(program.signature.language_model), assets)
        traits = {layer_name(node): _trait(QuantizedLayer.of(node)) for node in layers_of(program)}
        for short in (traits, None):  # a short template finds nearly every refusal, in a fraction of the time
            template = self.template(assets, program.dtype, short)
            checkpoint = self.checkpoint(template, program, _with_towers(model, assets, template.skeleton))
            vocabulary = None if NO_VOCABULARY in allowed else self.vocabulary(assets)
            hazards = hazards_of(self.as_stored(checkpoint, template.skeleton), template.skeleton)
            for hazard in (hazard for hazard in hazards if hazard not in allowed):
                target = "mxfp4" if hazard == "interleaved" else self.name
                raise QCompileError(
                    f"This model needs its reader to apply {hazard!r}, and {HAZARDS[hazard]}. Compile the float "
                    f"model with target={target!r}, export to 'dense', or pass allow={hazard!r} all the same."
                )
            if not template.skeleton.skipped:
                break
        with _staging(path) as staged, self._refusing():
            with progress("Checking the weights against the model"):
                template.check(checkpoint, program)
            assets = with_card(assets, program.report, self.name)
            left_out = self.write(checkpoint, template.skeleton, assets, vocabulary, staged)
        self.warn(checkpoint.with_skips(*left_out), template.skeleton)
        for hazard in hazards:
            warn(f"{destination} is right only for a reader that applies {hazard!r}. {HAZARDS[hazard]}.")

    def write(
        self, checkpoint: Checkpoint, skeleton: Skeleton, assets: Assets, vocabulary: Any, path: Path
    ) -> list[Skip]:
        """Create the export at `path`, as a folder or as one file. Return what it has no place for."""
        copies, checkpoint = skeleton.copies(checkpoint), self.as_stored(checkpoint, skeleton)

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for group, is_converted in track(self._float_groups(checkpoint, skeleton, copies), "Writing"):
                floats = {name: checkpoint.floats[name].stored() for name in group}
                floats = skeleton.conversions.converted(floats, reverse=True) if is_converted else floats
                yield from ((skeleton.stored_name(name), tensor) for name, tensor in floats.items())
            for layer in track([name for name in checkpoint.layers if f"{name}.weight" not in copies], "Writing"):
                for part, tensor in self.layer_tensors(layer, checkpoint, skeleton.dtype):
                    yield f"{skeleton.stored_layer(layer)}{self.separator}{part}", tensor
            for name, tensor in self.other_tensors(checkpoint, skeleton).items():
                yield skeleton.stored_name(name), tensor
            yield from ((name, tensor.load()) for name, tensor in checkpoint.carried.items())

        path.mkdir()
        write_tensors(tensors(), path)
        tokenizer_files.portable(assets).write(path)
        settings: dict[str, Any] = Assets.of(skeleton.model).json("config.json")
        settings |= {
            "architectures": [type(skeleton.model).__name__],
            "dtype": str(skeleton.dtype).removeprefix("torch."),
            "tie_word_embeddings": bool(copies),
        }
        if not copies and isinstance(settings.get("text_config"), dict):
            settings["text_config"]["tie_word_embeddings"] = False
        settings = config.portable(settings)
        if self.limits:
            settings["quantization_config"] = self.quantization_config(checkpoint, skeleton)
        (path / "config.json").write_bytes(json_bytes(settings))
        return []

    def _float_groups(
        self, checkpoint: Checkpoint, skeleton: Skeleton, copies: set[str]
    ) -> list[tuple[list[str], bool]]:
        """The floats to write together, and whether to split or join them first as `save_pretrained` does."""
        floats = [name for name in checkpoint.floats if name not in copies]
        groups = skeleton.conversions.groups(skeleton.state, reverse=True) if self.converts_floats else []
        groups = [group for group in groups if set(floats).issuperset(group)]
        converted = {name for group in groups for name in group}
        return [(group, True) for group in groups] + [([name], False) for name in floats if name not in converted]


def _trait(layer: QuantizedLayer) -> Hashable:
    """What a format may object to in a layer, apart from its shape."""
    return layer.weight.format, layer.rounding, bool(layer.order), bool(layer.scales), len(layer.before)


def _with_towers(model: Program | SplitModel, assets: Assets, skeleton: Skeleton) -> Assets:
    if isinstance(model, Program):
        return assets
    return replace(assets, tensors={**assets.tensors, **tower_weights(model, skeleton)})


def writer_for(name: object, tensor_parallel: object = 1) -> Writer:
    """The writer of the format that a caller names. Both arguments are checked."""
    if not isinstance(name, str) or name not in WRITERS:
        raise QCompileError(f"qcompile does not write the format {name!r}. {suggest(str(name), [*WRITERS, 'aoti'])}")
    if type(tensor_parallel) is not int or tensor_parallel < 1:
        raise QCompileError(f"tensor_parallel={tensor_parallel!r} is not possible: give a number of GPUs.")
    writer = import_class(WRITERS[name])(name, tensor_parallel)
    if tensor_parallel > 1 and writer.limits and not writer.limits.served:
        raise QCompileError(f"tensor_parallel is for the formats that vLLM serves. Leave it out for {name!r}.")
    return writer


def check_destination(path: Path) -> None:
    """Refuse a path that is in use. An earlier export looks just like someone's only copy of a checkpoint."""
    try:
        is_free = not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))
    except (OSError, ValueError) as error:
        raise QCompileError(f"Cannot export to {path}: {error}. Pick another place.") from error
    if not is_free:
        raise QCompileError(
            f"{path} is not an empty folder, and an export replaces nothing. Delete it, or pick another."
        )


@contextmanager
def _staging(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. What is written moves to `path` when it is whole, `config.json` last."""
    home = path if path.is_dir() else path.absolute().parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".qcompile-", dir=home) as scratch:
            yield (staged := Path(scratch, path.name if path.suffix == GGUF_SUFFIX else "export"))
            if home == path:
                files = staged.iterdir() if staged.is_dir() else [staged]
                for file in sorted(files, key=lambda file: file.name == "config.json"):
                    shutil.move(file, home)
            else:
                staged.rename(path)
    except (OSError, SafetensorError) as error:
        raise QCompileError(f"Cannot export to {path}: {error}. Put that right, or pick another place.") from error
