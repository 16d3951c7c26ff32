"""Export a program in another tool's format."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from qcompile.errors import QCompileError, QCompileWarning, suggest
from qcompile.formats.assets import Assets, json_bytes
from qcompile.formats.external import awq, compressed_tensors, config, gguf, gguf_vocabulary, gptq
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.limits import Hazard, Limits, hazards_of
from qcompile.formats.external.recover import NoPlaceError, Template
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.pretrained import tokenizer_files
from qcompile.formats.pretrained.tensors import write_tensors
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.report import Skip, some
from qcompile.system.progress import progress, track

NO_VOCABULARY = "no_vocabulary"
WRITERS: dict[str, ModuleType | None] = {
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "gguf": gguf,
    "dense": None,
}
"""Each has `LIMITS`. Those that write safetensors have `layer_tensors` and `config`, and "dense" needs neither."""


@dataclass(frozen=True)
class Format:
    """An export format, as it will be served."""

    name: str
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in WRITERS:
            nearest = suggest(str(self.name), [*WRITERS, "aoti"])
            raise QCompileError(f"qcompile does not write the format {self.name!r}. {nearest}")
        if type(self.tensor_parallel) is not int or self.tensor_parallel < 1:
            raise QCompileError(f"tensor_parallel={self.tensor_parallel!r} is not possible: give a number of GPUs.")
        if self.tensor_parallel > 1 and self.name == "gguf":
            raise QCompileError("tensor_parallel is for the formats that vLLM serves. Leave it out for 'gguf'.")

    @property
    def limits(self) -> Limits | None:
        return writer.LIMITS if (writer := WRITERS[self.name]) else None

    def template(self, program: Program, assets: Assets) -> Template:
        if not program.signature.language_model or (settings := assets.config()) is None:
            raise QCompileError(
                f"The format {self.name!r} holds causal language models of transformers, and this is none. Use save."
            )
        with self._refusing():
            skeleton = Skeleton(settings, program.dtype)
            if self.name == "gguf":
                gguf.architecture(skeleton)
            for q, *_ in (node.args for node in program.find(qc.attention.default)):
                if (heads := q.meta["type"].shape[1]) % self.tensor_parallel:  # type: ignore[union-attr]
                    raise QCompileError(
                        f"{self.tensor_parallel} GPUs cannot share {heads} heads. Change tensor_parallel"
                    )
            with progress("Capturing the model's class"):
                return Template(skeleton)

    def checkpoint(self, template: Template, program: Program, assets: Assets) -> Checkpoint:
        """The program's weights as this format will hold them. None of the matrices is read."""
        with self._refusing():
            checkpoint, limits = template.checkpoint(program, assets.tensors), self.limits
            if program.find(qc.round_cache.default):
                raise QCompileError("it has no KV cache that is rounded token by token. Use kv_bits=16")
            if limits is None and program.find(qc.round_activations.default):
                raise QCompileError("it cannot round activations. Use activation_bits=16, or 'compressed-tensors'")
            tables = [name for name in checkpoint.layers if checkpoint.sites[name].is_table]
            plain = list(checkpoint.layers) if limits is None else [] if limits.packs_tables else tables
            checkpoint = checkpoint.unpacked(plain, program.dtype)
            for problem in limits.problems(checkpoint, self.tensor_parallel) if limits else ():
                raise QCompileError(problem)
            if limits and limits.served and not checkpoint.layers:
                raise QCompileError("it has no quantized linear. Use the format 'dense'")
            if self.name == "gguf" and checkpoint.carried:
                skip = Skip(some("tensor", list(checkpoint.carried)), "llama.cpp refuses tensors that it does not know")
                return replace(checkpoint, carried={}, left_out=(*checkpoint.left_out, skip))
            return checkpoint

    def warn(self, checkpoint: Checkpoint, skeleton: Skeleton) -> None:
        """Warn of what an export will lack, and of the tools that will not load it."""
        messages = [f"An export to {self.name!r} leaves out {x.what}: {x.why}." for x in checkpoint.left_out]
        reasons = self.limits.unserved(checkpoint) if self.limits else []
        if self.name == "awq" and awq.other_tensors(checkpoint, skeleton):
            reasons.append(
                "vLLM has dropped the act.scales that AWQ has in this architecture: use 'compressed-tensors'"
            )
        if reasons and self.limits:
            messages.append(f"This model in {self.name!r} is for {self.limits.readers}. {'. '.join(reasons)}.")
        for message in messages:
            warnings.warn(message, QCompileWarning, stacklevel=4)

    def vocabulary(self, assets: Assets) -> gguf_vocabulary.Vocabulary:
        try:
            return gguf_vocabulary.Vocabulary.of(assets)
        except QCompileError as error:
            raise QCompileError(
                f"llama.cpp could not chat with this model: {str(error).rstrip('.')}. Compile it with a tokenizer= "
                f"that it has, or pick another format. export with allow={NO_VOCABULARY!r} writes a file for token ids."
            ) from None

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except QCompileError as error:
            remedy = " With target= and method and rotate left at 'auto', compile makes only what the class can hold."
            raise QCompileError(
                f"The format {self.name!r} cannot hold this model: {str(error).rstrip('.')}."
                + remedy * isinstance(error, NoPlaceError)
            ) from None

    def export(
        self, program: Program, assets: Assets, destination: str | os.PathLike[str], allow: str | Iterable[str]
    ) -> None:
        allowed = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
        for name in (name for name in allowed if name not in [*(hazard.value for hazard in Hazard), NO_VOCABULARY]):
            raise QCompileError(
                f"allow={name!r} is not known: the choices are 'g_idx', 'hadamard' and {NO_VOCABULARY!r}."
            )
        check_destination(path := Path(os.path.expanduser(destination)))
        if path.suffix == gguf.SUFFIX and self.name != "gguf":
            raise QCompileError(f"The format {self.name!r} is a folder, and {path} names a GGUF file. Change either.")
        template = self.template(program, assets)
        checkpoint = self.checkpoint(template, program, assets)
        vocabulary = self.vocabulary(assets) if self.name == "gguf" and NO_VOCABULARY not in allowed else None
        hazards = hazards_of(checkpoint)
        for hazard in (hazard for hazard in hazards if hazard.value not in allowed):
            raise QCompileError(
                f"This model needs its reader to apply {hazard.value!r}, and {hazard.consequence}. Compile the float "
                f"model with target={self.name!r}, export to 'dense', or pass allow={hazard.value!r} all the same."
            )
        with _staging(path) as folder, self._refusing():
            with progress("Checking the weights against the model"):
                template.check(checkpoint, program)
            if self.name == "gguf":
                file = path.name if path.suffix == gguf.SUFFIX else f"model{gguf.SUFFIX}"
                gguf.write(checkpoint, template.skeleton, assets, vocabulary, folder / file)
                others = gguf.other_files(assets, has_vocabulary=vocabulary is not None)
                if path.suffix != gguf.SUFFIX:
                    Assets(others).write(folder)
                elif others:
                    skip = Skip(some("file", list(others), 20), "a GGUF file has no place for them. Export to a folder")
                    checkpoint = replace(checkpoint, left_out=(*checkpoint.left_out, skip))
            else:
                self._write(checkpoint, template.skeleton, assets, folder)
        self.warn(checkpoint, template.skeleton)
        for hazard in hazards:
            message = f"{destination} is right only for a reader that applies {hazard.value!r}. {hazard.consequence}."
            warnings.warn(message, QCompileWarning, stacklevel=3)

    def _write(self, checkpoint: Checkpoint, skeleton: Skeleton, assets: Assets, folder: Path) -> None:
        writer, copies = WRITERS[self.name], skeleton.copies(checkpoint)

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for name in track([name for name in skeleton.state if name not in copies], "Writing"):
                if name in checkpoint.floats:
                    yield skeleton.stored_name(name), checkpoint.floats[name].stored()
                elif writer:
                    layer = name.removesuffix(".weight")
                    for part, tensor in writer.layer_tensors(layer, checkpoint, skeleton.dtype):
                        yield skeleton.stored_name(f"{layer}.{part}"), tensor
            for name, tensor in awq.other_tensors(checkpoint, skeleton).items() if writer is awq else ():
                yield skeleton.stored_name(name), tensor
            yield from ((name, tensor.load()) for name, tensor in checkpoint.carried.items())

        write_tensors(tensors(), folder)
        tokenizer_files.portable(assets).write(folder)
        settings: dict[str, Any] = Assets.of(skeleton.model).json("config.json")
        settings |= {
            "architectures": [type(skeleton.model).__name__],
            "dtype": str(skeleton.dtype).removeprefix("torch."),
            "tie_word_embeddings": bool(copies),
        }
        if not copies and isinstance(settings.get("text_config"), dict):
            settings["text_config"]["tie_word_embeddings"] = False
        settings = config.portable(settings)
        if writer:
            settings["quantization_config"] = writer.config(checkpoint, skeleton)
        (folder / "config.json").write_bytes(json_bytes(settings))


def check_destination(path: Path) -> None:
    """An export replaces nothing: no file in it would tell it from someone's only copy of a checkpoint."""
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
    """A folder to write in. Its files appear at `path` only when all are whole, and `config.json` last."""
    home = path if path.is_dir() else path.absolute().parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".qcompile-", dir=home) as scratch:
            (folder := Path(scratch) / "export").mkdir()
            yield folder
            if home == path or (path.suffix == gguf.SUFFIX and (folder / path.name).is_file()):
                for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                    shutil.move(file, home)
            else:
                folder.rename(path)
    except (OSError, SafetensorError) as error:
        raise QCompileError(f"Cannot export to {path}: {error}. Put that right, or pick another place.") from error
