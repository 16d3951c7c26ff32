"""The report: what was done to each layer, what it cost, and what was left alone and why."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from qcompile.scheme import FLOAT_BITS

OUTPUT_ERROR = "output_error"  # under `skipped`, where it was not measured

_WORST_LAYERS = 5
_LARGE_ERROR = 0.3  # of either kind


@dataclass(frozen=True)
class OutputError:
    """How far the model's output is from the original's."""

    kind: Literal["kl", "relative"]  # mean KL divergence in nats, or the error's norm over the output's
    value: float
    on: str  # what it was measured on

    @property
    def is_large(self) -> bool:
        return self.value >= _LARGE_ERROR

    def __str__(self) -> str:
        measure = f"{'KL divergence' if self.kind == 'kl' else 'relative error'} {self.value:.3g}, on {self.on}"
        if not self.is_large:
            return f"output error: {measure}"
        remedy = "Use more bits or more calibration data, and check the result with `qcompile eval`."
        return f"output error: LARGE, {measure}. {remedy}"


@dataclass(frozen=True)
class Layer:
    """One quantized linear layer or embedding table."""

    name: str
    shape: tuple[int, int]  # [outputs, inputs]; the outputs of experts are those of all of them
    scheme: str
    method: str
    error: float | None  # relative: of the output on the calibration data, or of the weight where there was none
    kernel: str = ""
    outliers_before: float | None = None  # the largest input channel's RMS over all channels', as captured
    outliers_after: float | None = None  # the same, as the kernel sees it after rotation and scaling
    bits: float | None = None  # stored for each weight, with scales and zero points


@dataclass(frozen=True)
class Skip:
    """Something that was left alone, or that took a slower or less accurate path."""

    what: str
    why: str


@dataclass(frozen=True)
class Choice:
    """One decision of "auto" or of learning, with the error measured without and with the step, if it was measured."""

    step: str
    taken: bool
    why: str
    error_without: float | None = None
    error_with: float | None = None


@dataclass(repr=False)
class Report:
    """What compiling did to a model. It prints as a table, and `to_dict` gives the same as plain data."""

    output_error: OutputError | None = None
    bytes: int = 0
    bits_per_weight: float = 0.0
    quantized_fraction: float = 0.0
    calibration_tokens: int = 0
    made_up_tokens: int = 0  # that stood in for calibration data, where there was none
    rotations: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("R1", "R2", "R3", "R4", "online"), 0))
    permutations: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("folded", "fused", "standalone"), 0))
    scaled_spaces: int = 0
    kv_bits: int = FLOAT_BITS
    layers: list[Layer] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    learned: list[Choice] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)

    def skip(self, what: str, why: str) -> None:
        if Skip(what, why) not in self.skipped:
            self.skipped.append(Skip(what, why))

    def add(self, piece: "Report") -> None:
        """Merge in the report of another piece of the model. The caller must then count the size totals again."""
        self.output_error = self.output_error or piece.output_error
        self.layers += piece.layers
        self.choices += [choice for choice in piece.choices if choice not in self.choices]
        self.learned += [choice for choice in piece.learned if choice not in self.learned]
        self.skipped += [skip for skip in piece.skipped if skip not in self.skipped]
        self.calibration_tokens = max(self.calibration_tokens, piece.calibration_tokens)
        self.made_up_tokens = max(self.made_up_tokens, piece.made_up_tokens)
        self.kv_bits = min(self.kv_bits, piece.kv_bits)
        self.scaled_spaces += piece.scaled_spaces
        for total, counts in ((self.rotations, piece.rotations), (self.permutations, piece.permutations)):
            total.update({name: total[name] + count for name, count in counts.items()})

    def name_kernels(self, kernels: Mapping[str, str]) -> None:
        self.layers = [replace(x, kernel=kernels.get(x.name, x.kernel)) for x in self.layers]

    def worst_layers(self) -> list[Layer]:
        """The layers with the largest error: the first candidates for `overrides` or `ignore`."""
        measured = [layer for layer in self.layers if layer.error is not None]
        return sorted(measured, key=lambda layer: -(layer.error or 0.0))[:_WORST_LAYERS]

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for layer in data["layers"]:
            layer["shape"] = list(layer["shape"])
        return data | {"worst_layers": [layer.name for layer in self.worst_layers()]}

    def to_json(self) -> str:
        """The content of `report.json`. JSON has no NaN or infinity, so those become null."""
        data = json.loads(json.dumps(self.to_dict()), parse_constant=lambda _: None)
        return json.dumps(data, indent=1) + "\n"

    def summary(self) -> str:
        """Everything but the table of layers."""
        lines = [
            self._headline(),
            f"{self.bytes / 1e6:,.2f} MB stored, {self.bits_per_weight:.2f} bits per weight, "
            f"{self.quantized_fraction:.1%} of parameters quantized",
            f"kernels: {', '.join(sorted({layer.kernel for layer in self.layers})) or 'none'}",
            f"rotations: {_counts(self.rotations)}; scaled spaces: {self.scaled_spaces}; "
            f"permutations: {_counts(self.permutations)}",
            f"calibration: no data, so {self.made_up_tokens:,} made-up tokens"
            if self.made_up_tokens
            else f"calibration: {self.calibration_tokens:,} tokens",
        ]
        if self.kv_bits < FLOAT_BITS:
            lines.append(f"KV cache: {self.kv_bits} bits")
        if worst := self.worst_layers():
            lines.append("worst layers: " + ", ".join(f"{layer.name} ({layer.error:.3f})" for layer in worst))
        lines += [f"auto {'took' if x.taken else 'dropped'} {_explained(x)}" for x in self.choices]
        lines += [f"{'kept' if x.taken else 'dropped'} the learned {_explained(x)}" for x in self.learned]
        lines += [f"skipped {skip.what}: {skip.why}" for skip in self.skipped]
        return "\n".join(lines)

    def _headline(self) -> str:
        return str(self.output_error or "output error: not measured")

    def __repr__(self) -> str:
        from rich.console import Console
        from rich.table import Table

        table = Table("layer", "shape", "scheme", "method", "error", "kernel", box=None, pad_edge=False)
        for layer in self.layers:
            error = "" if layer.error is None else f"{layer.error:.4f}"
            table.add_row(
                layer.name, " x ".join(map(str, layer.shape)), layer.scheme, layer.method, error, layer.kernel
            )
        text = io.StringIO()
        Console(file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        return f"{self._headline()}\n\n{text.getvalue()}\n{self.summary()}" if self.layers else self.summary()


@dataclass(repr=False)
class Plan(Report):
    """A dry run's report, with what the real run is estimated to need."""

    peak_memory_bytes: int = 0
    peak_gpu_bytes: int = 0
    disk_bytes: int = 0
    size_range: tuple[int, int] | None = None  # the smallest and the largest model that `size` can give, in bytes
    seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)

    def summary(self) -> str:
        gpu = f", {self.peak_gpu_bytes / 1e9:,.2f} GB on the GPU" if self.peak_gpu_bytes else ""
        needs = f"about {self.peak_memory_bytes / 1e9:,.2f} GB{gpu}; disk: {self.disk_bytes / 1e9:,.2f} GB"
        longest = sorted(self.phase_seconds.items(), key=lambda phase: -phase[1])[:3]
        phases = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in longest)
        time = f"about {_duration(self.seconds)} on this machine, within a factor of 2 ({phases})"
        reach = (
            "\nsizes within reach: {:,.2f} to {:,.2f} MB".format(*map(megabytes, self.size_range))
            if self.size_range
            else ""
        )
        return f"{super().summary()}{reach}\npeak memory: {needs}\ntime: {time}"


def megabytes(size: int) -> float:
    """Rounded up to hundredths, so that a size which is shown is enough."""
    return -(-size // 10_000) / 100


def some(noun: str, names: Sequence[str], most: int = 3) -> str:
    """List names briefly for a message, as in "the tensors a, b, c and 2 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"the {noun}{'s' * (len(names) > 1)} {', '.join(names[:most])}{more}"


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 90 else ("s", 1)
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"


def _explained(choice: Choice) -> str:
    measured = choice.error_without is not None and choice.error_with is not None
    gain = f" (error {choice.error_without:.4g} without, {choice.error_with:.4g} with)" if measured else ""
    return f"{choice.step}: {choice.why}{gain}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "none"
