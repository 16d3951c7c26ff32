"""Export a program in another tool's format."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
from qcompile.formats.external.limits import HAZARDS, Limits, hazards_of
from qcompile.formats.external.recover import NoPlaceError, Template
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.pretrained import tokenizer_files
from qcompile.formats.pretrained.tensors import write_tensors
from qcompile.ir.encodings import TieredEncoding
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import args_of, layer_name, weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, shape_of
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.report import Skip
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
        yield from ()

    def as_stored(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
        """The checkpoint as `limits` is to see it, without what `write` and the format's readers take care of."""
        return checkpoint

    def vocabulary(self, assets: Assets) -> Any:
        """Describe the tokenizer for `write`, or refuse it. Only a format with tokenizers of its own needs this."""

    def unserved(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Iterator[str]:
        """Give each reason why vLLM would refuse the export."""
        if self.limits and self.limits.served:
            yield from self.limits.unserved(checkpoint, self.tensor_parallel)

    def template(self, program: Program, assets: Assets) -> Template:
        """Capture the model's class, to find out which parameter each of the program's constants is."""
        if not program.signature.language_model or (settings := assets.config()) is None:
            raise QCompileError(
                f"The format {self.name!r} holds causal language models of transformers, and this is none. Use save."
            )
        with self._refusing():
            skeleton = Skeleton(settings, program.dtype)
            self.check_architecture(skeleton)
            for heads in (shape_of(args_of(node)[0])[1] for node in program.find(qc.attention.default)):
                if heads % self.tensor_parallel:
                    raise QCompileError(
                        f"{self.tensor_parallel} GPUs cannot share {heads} heads. Change tensor_parallel"
                    )
            if self.limits and (problem := next(self.limits.lacks(_body(program, skeleton), self.name), None)):
                raise QCompileError(problem)  # before the capture, which takes far longer
            with progress("Capturing the model's class"):
                return Template(skeleton)

    def checkpoint(self, template: Template, program: Program, assets: Assets) -> Checkpoint:
        """Return the program's weights as this format will hold them, or refuse. No matrix is read."""
        with self._refusing():
            checkpoint, limits = template.checkpoint(program, assets.tensors), self.limits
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
            stored = self.as_stored(checkpoint, template.skeleton)
            if problem := next(limits.problems(stored, self.tensor_parallel, self.name), None):
                raise QCompileError(problem)
            if limits.served and not checkpoint.layers:
                raise QCompileError("it has no quantized linear. Use the format 'dense'")
            return checkpoint

    def warn(self, checkpoint: Checkpoint, skeleton: Skeleton) -> None:
        """Warn of what an export will lack, and of the tools that will not load it."""
        for skip in checkpoint.left_out:
            warn(f"An export to {self.name!r} leaves out {skip.what}: {skip.why}.")
        if self.limits and (reasons := dict.fromkeys(self.unserved(checkpoint, skeleton))):
            warn(f"This model in {self.name!r} is for {self.limits.readers}. {'. '.join(reasons)}.")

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
        self, program: Program, assets: Assets, destination: str | os.PathLike[str], allow: str | Iterable[str]
    ) -> None:
        """Check that the format holds the program exactly, and write it."""
        allowed = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        for name in (name for name in allowed if name not in [*HAZARDS, NO_VOCABULARY]):
            choices = ", ".join(map(repr, HAZARDS))
            raise QCompileError(f"allow={name!r} is not known: the choices are {choices} and {NO_VOCABULARY!r}.")
        check_destination(path := Path(os.path.expanduser(destination)))
        if path.suffix == GGUF_SUFFIX and self.name != "gguf":
            raise QCompileError(f"The format {self.name!r} is a folder, and {path} names a GGUF file. Change either.")
        template = self.template(program, assets)
        checkpoint = self.checkpoint(template, program, assets)
        vocabulary = None if NO_VOCABULARY in allowed else self.vocabulary(assets)
        hazards = hazards_of(self.as_stored(checkpoint, template.skeleton))
        for hazard in (hazard for hazard in hazards if hazard not in allowed):
            raise QCompileError(
                f"This model needs its reader to apply {hazard!r}, and {HAZARDS[hazard]}. Compile the float "
                f"model with target={self.name!r}, export to 'dense', or pass allow={hazard!r} all the same."
            )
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
        copies = skeleton.copies(checkpoint)

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for name in track([name for name in skeleton.state if name not in copies], "Writing"):
                if name in checkpoint.floats:
                    yield skeleton.stored_name(name), checkpoint.floats[name].stored()
                else:
                    layer = name.removesuffix(".weight")
                    for part, tensor in self.layer_tensors(layer, checkpoint, skeleton.dtype):
                        yield skeleton.stored_name(f"{layer}.{part}"), tensor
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


def _body(program: Program, skeleton: Skeleton) -> dict[str, QuantizedLayer]:
    """The packed linears that are matrices of the class, without the head."""
    heads, matrices = tables_and_heads(program), {name for name, x in skeleton.state.items() if x.ndim in (2, 3)}
    linears = (
        x
        for x in program.find(qc.linear.default, qc.experts.default)
        if x not in heads and weight_of(x).meta["name"] in matrices
    )
    return {layer_name(linear): QuantizedLayer.of(linear) for linear in linears}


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
