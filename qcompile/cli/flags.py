"""The flags that several commands share, which mirror the arguments of `qcompile.compile`."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qcompile.errors import QCompileError
from qcompile.scheme import Scheme, resolve_scheme
from qcompile.system.progress import note

if TYPE_CHECKING:
    from qcompile.runtime.bind import Machine

ModelOrArtifact = Annotated[
    str,
    typer.Argument(
        metavar="MODEL_OR_DIR",
        help="An artifact, a quantized checkpoint, a GGUF file or REPO:TYPE, or a float model to quantize on the spot.",
    ),
]
Original = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The float model. The default is the one that the artifact was made from."),
]
Revision = Annotated[
    str | None,
    typer.Option(metavar="REV", help="The model's branch, tag or commit on the hub. Any other hub id takes ID@REV."),
]
Tokenizer = Annotated[str | None, typer.Option(metavar="MODEL", help="In place of the model's own.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _flag(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


@dataclass(frozen=True)
class RecipeFlags:
    """The flags that say how to quantize a float model. `None` is a flag that was not given."""

    scheme: Annotated[str | None, _flag("A preset, such as W4A16 or float.", metavar="PRESET")] = None
    bits: Annotated[int | None, _flag("1 to 8. Default: 4.")] = None
    size: Annotated[
        str | None, _flag("Such as 2GB: choose each layer's bits so that the model fits.", "--size", metavar="SIZE")
    ] = None
    group_size: Annotated[int | None, _flag("Weights that share a scale; -1 for a whole row. Default: 64.")] = None
    symmetric: Annotated[bool | None, _flag("Store no zero points.", "--symmetric/--asymmetric")] = None
    activation_bits: Annotated[int | None, _flag("8 or 4, to round each linear's input. Default: 16, float.")] = None
    activation_group_size: Annotated[int | None, _flag("Inputs that share a scale. Default: -1, a token.")] = None
    kv_bits: Annotated[int | None, _flag("8 or 4, for the KV cache. Default: 16, the model's own type.")] = None
    head_bits: Annotated[int | None, _flag("For embeddings and the head; 16 is float. Default: auto.")] = None
    encoding: Annotated[str | None, _flag("auto, int, trellis, fp8, nvfp4, mxfp4, k or iq4.", metavar="NAME")] = None
    group_rows: Annotated[int | None, _flag("For fp8, rows that share their scales; -1 for all. Default: 1.")] = None
    calibration: Annotated[
        str | None,
        _flag(
            "A file of text (.txt, .md), records (.json, .jsonl, .ndjson, .csv, .tsv, .parquet) or tensors "
            "(.safetensors, .npz, .npy), or a .gz of one; pictures or sound, in a file or a folder; `self` for text "
            "that the model writes; or `none`. "
            "Default: `self` where quantize is given a causal language model, and otherwise `none`.",
            metavar="DATA",
        ),
    ] = None
    calibration_column: Annotated[
        list[str] | None, _flag("The column that holds the text. Can be repeated, to join several.", metavar="NAME")
    ] = None
    method: Annotated[str | None, _flag("auto, rtn, hqq, gptq or awq.", metavar="NAME")] = None
    rotate: Annotated[
        list[str] | None, _flag("auto, none, or any of R1, R2, R3, R4 and online, with commas.", metavar="LIST")
    ] = None
    act_order: Annotated[str | None, _flag("auto, none, static or group.", metavar="NAME")] = None
    learn: Annotated[list[str] | None, _flag("rotations, scales or both, with commas.", metavar="LIST")] = None
    ignore: Annotated[
        list[str] | None,
        _flag("Layers to leave in float: a name, a glob or re:EXPRESSION. Can be repeated.", metavar="PATTERN"),
    ] = None
    override: Annotated[
        list[str] | None,
        _flag(
            "Another scheme for some layers: a preset, BITS or BITS:GROUP_SIZE. Can be repeated.",
            "--override",
            metavar="PATTERN=SCHEME",
        ),
    ] = None
    target: Annotated[str | None, _flag("Keep to what this export format can hold.", metavar="FORMAT")] = None
    tensor_parallel: Annotated[int | None, _flag("With --target: the GPUs that will share the model.")] = None
    tokenizer: Tokenizer = None  # these two apply to a quantized model too
    revision: Revision = None

    def given(self) -> list[str]:
        names = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) is not None)
        return ["--" + name.replace("_", "-") for name in names]

    def arguments(self, default_calibration: str) -> dict[str, Any]:
        """The arguments of `compile`, except the tokenizer and the revision. They are checked before any download."""
        if self.size is not None and (self.bits, self.head_bits) != (None, None):
            raise QCompileError("--size chooses the bits. Leave out --bits and --head-bits, or use --override.")
        scheme = self._scheme()
        overrides = dict(_override(text, scheme) for text in self.override or ())
        calibration = default_calibration if self.calibration is None else self.calibration
        if calibration not in ("none", "self") and not os.path.exists(os.path.expanduser(calibration)):
            raise QCompileError(f"There is no calibration file {calibration!r}. Give a file's path, 'self' or 'none'.")
        if self.calibration_column and calibration in ("none", "self"):
            raise QCompileError("--calibration-column chooses among a file's columns. Give --calibration the file.")
        names = _split_commas(self.rotate or ["auto"])
        rotate = "auto" if names == ["auto"] else () if names == ["none"] else tuple(names)
        method, act_order = self.method or "auto", self.act_order or "auto"
        if scheme == "float" and self.calibration is None:
            calibration = "none"  # nothing would use it

        from qcompile.pipeline.options import Options, target_for

        arguments = {
            "scheme": scheme,
            "size": self.size,
            "calibration": None if calibration == "none" else calibration,
            "calibration_column": self.calibration_column or (),
            "method": method,
            "rotate": rotate,
            "act_order": act_order,
            "learn": _split_commas(self.learn or []),
            "ignore": self.ignore or (),
            "overrides": overrides,
            "target": self.target,
            "tensor_parallel": 1 if self.tensor_parallel is None else self.tensor_parallel,
        }
        target_for(self.target, arguments["tensor_parallel"], Options.of(arguments | {"seed": 0}))
        return arguments

    def _scheme(self) -> Scheme | str:
        """The preset or the default scheme, with the changes that the other flags make."""
        from qcompile.pipeline.options import default_scheme

        names = [field.name for field in dataclasses.fields(Scheme)]
        changes = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        preset = default_scheme(self.target, self.bits) if self.scheme is None else resolve_scheme(self.scheme)
        if preset is None and changes:
            raise QCompileError(f"--scheme float quantizes nothing. Leave it out, or leave out {self.given()[1]}.")
        if preset is None:
            return "float"
        if self.scheme is None and self.encoding not in (None, "auto", "int", preset.encoding):  # with its own defaults
            return Scheme(**changes)
        return replace(preset.with_bits(self.bits) if preset.is_gguf and self.bits else preset, **changes)


def _split_commas(texts: list[str]) -> list[str]:
    return [name for text in texts for name in text.replace(",", " ").split()]


def _override(text: str, scheme: Scheme | str) -> tuple[str, Scheme | str]:
    pattern, _, value = text.rpartition("=")
    if not pattern:
        raise QCompileError(f"--override {text!r} is not PATTERN=SCHEME. An example is '*.down_proj=8'.")
    if not (numbers := re.fullmatch(r"([0-9]{1,9})(?::(-?[0-9]{1,9}))?", value)):
        return pattern, value
    base = scheme if isinstance(scheme, Scheme) else Scheme()
    changed = base.with_bits(int(numbers[1]))
    return pattern, replace(changed, group_size=int(numbers[2])) if numbers[2] else changed


_note_once = functools.cache(note)


@dataclass(frozen=True)
class RunFlags:
    """The flags that say where and how a model runs."""

    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1; auto is a GPU if there is one.", metavar="NAME")] = (
        "auto"
    )
    kernels: Annotated[str, typer.Option(help="auto, cpp, triton or reference.", metavar="NAME")] = "auto"
    exact_activations: Annotated[
        bool, typer.Option("--exact-activations", help="Keep CPU kernels from rounding activations to int8.")
    ] = False
    threads: Annotated[int | None, typer.Option(help="The most CPU threads. Default: torch's.", min=1, max=4096)] = None
    seed: Annotated[
        int | None,
        typer.Option(help="For rotations, self-calibration and sampling. Default: 0, but sampling is random.", min=0),
    ] = None

    def start(self) -> "Machine":
        """Set up this process, and check that the machine can do what is asked."""
        import torch

        from qcompile.runtime.bind import machine_for
        from qcompile.system.threads import thread_count, threads_left_out

        if self.seed is not None and self.seed >= 2**63:
            raise QCompileError(f"--seed {self.seed} is too large. Give one below 2**63.")
        if self.threads:
            torch.set_num_threads(self.threads)
        if left_out := threads_left_out():
            _note_once("Leaving out {}, since {}.".format(*left_out))
            torch.set_num_threads(thread_count())
        device = self.device
        if device == "auto":
            device = "cuda" if self.kernels != "cpp" and torch.cuda.is_available() else "cpu"
        if device == "cuda" and (rank := os.environ.get("LOCAL_RANK", "")).isdecimal() and torch.cuda.is_available():
            torch.cuda.set_device(int(rank) % torch.cuda.device_count())  # as torchrun sets it
        return machine_for(device, self.kernels, self.exact_activations)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of a command into one flag for each field, since Typer cannot share options."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        grouped = {name: groups[name](**{flag: flags.pop(flag) for flag in members[name]}) for name in groups}
        command(**flags, **grouped)

    flat = [p for name in own for p in members.get(name, {name: own[name]}).values()]
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
