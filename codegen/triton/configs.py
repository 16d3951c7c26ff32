"""The regimes of a matmul, and the tile that each takes. `configs.json` is shipped, so nothing is tuned at run time."""

import json
import math
from dataclasses import asdict, dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch

from qcompile.codegen.spec import FloatFormat, Format, KernelSpec, LinearSpec, RowTransform
from qcompile.codegen.triton import layout, rows
from qcompile.codegen.triton.platform import Platform
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, TableEncoding

SHIPPED = Path(__file__).with_name("configs.json")
SHORTEST_PART = 32
"""The fewest columns, sharing a scale, that get a dot of their own. An int8 dot takes no fewer."""

_BASELINE = "sm_80"  # for any platform that has no entry of its own


class Regime(Enum):
    """A range of input rows that one matmul kernel serves. The value is the most rows that it takes."""

    GEMV1 = 1
    GEMV4 = 4
    SPLITK16 = 16
    SPLITK64 = 64
    GEMM512 = 512
    GEMM = math.inf

    @classmethod
    def of(cls, rows: int) -> Self:
        return next(regime for regime in cls if rows <= regime.value)

    @classmethod
    def of_experts(cls, choices: int, experts: int) -> Self:
        """Choose by the rows for each expert. In `GEMV1` each choice runs alone. The others sort them by expert."""
        return cls.of(-(-choices // experts))

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Config:
    """How a matmul is cut up. One program takes a tile of `rows` by `outputs`, both powers of two."""

    rows: int
    outputs: int
    warps: int
    stages: int  # of the pipeline that prefetches through shared memory
    lanes: int = 1  # how many blocks of K one dot takes side by side
    programs: int = 0  # K is split until a tile of rows has about this many programs for each multiprocessor
    joins: bool = False  # whether the programs transform their own input, where they can, to save a launch


def scale_run(weight: Format) -> int:
    """The widest run of a block's columns that never straddles two groups."""
    if not isinstance(weight, GroupedEncoding) or weight.groups == 1:
        return layout.BLOCK
    return math.gcd(weight.group_size, layout.BLOCK)


def integer_run(spec: KernelSpec, platform: Platform) -> int:
    """The columns that one int8 dot takes, which share one grid on each side. It is 0 for a kernel with float dots."""
    if not isinstance(spec, LinearSpec) or not isinstance(weight := spec.weight, IntEncoding):
        return 0
    if (rounding := spec.prologue.rounding) is None or not platform.has_tensor_cores:
        return 0
    run = math.gcd(scale_run(weight), rounding.group_size if rounding.group_size < weight.columns else layout.BLOCK)
    return run if run >= SHORTEST_PART else 0


def choose(spec: LinearSpec, regime: Regime, platform: Platform) -> Config:
    """Return the config tuned for this layer, or else the platform's default for the regime, cut down to fit."""
    tuned = _read(SHIPPED).get(platform.name, {}).get(_key(spec, platform), {}).get(regime.label)
    config = Config(**tuned) if tuned else _default(spec, regime, platform)
    while not fits(spec, config, platform) and (smaller := _smaller(config)) != config:
        config = smaller
    return config


def spares(spec: LinearSpec, regime: Regime, platform: Platform) -> list[Config]:
    """What to try where the chosen config fails: a smaller tile, then one that asks the least of the compiler."""
    chosen = choose(spec, regime, platform)
    plainest = Config(min(chosen.rows, 16), 32 if platform.has_tensor_cores else chosen.outputs, 2, 1)
    return [config for config in dict.fromkeys((_smaller(chosen), plainest)) if config != chosen]


def fits(spec: LinearSpec, config: Config, platform: Platform) -> bool:
    """Estimate whether the pipeline's buffers, and then the sums on their way out, fit in shared memory."""
    if isinstance(spec.weight, FloatFormat):
        row = layout.BLOCK * spec.weight.dtype.itemsize
    else:
        weight = layout.grouped(spec.weight)
        words = len(layout.grid_types(weight)) * layout.BLOCK // scale_run(weight)
        row = layout.BLOCK * weight.bits // 8 + 4 * words
    stage = config.lanes * (config.outputs * row + config.rows * layout.BLOCK * _input_bytes(spec, platform))
    buffers = config.stages if platform.has_asynchronous_dots else max(1, config.stages - 1)
    return buffers * stage + 1024 <= platform.shared_bytes


def record(spec: LinearSpec, regime: Regime, platform: Platform, config: Config, path: Path = SHIPPED) -> None:
    """Make `config` the entry for this layer."""
    shipped = json.loads(path.read_text(encoding="utf-8"))
    shipped.setdefault(platform.name, {}).setdefault(_key(spec, platform), {})[regime.label] = asdict(config)
    text = json.dumps(shipped, indent=2)
    one_line_each = text.replace("\n" + " " * 8, " ").replace("\n" + " " * 6 + "}", " }")
    path.write_text(one_line_each + "\n", encoding="utf-8")
    _read.cache_clear()


def _default(spec: LinearSpec, regime: Regime, platform: Platform) -> Config:
    weight, shipped = spec.weight, _read(SHIPPED)
    # These hold a 32-bit value or more for each weight of the tile, or a whole float, so their tiles must be small.
    is_heavy = spec.dtype == torch.float32 or not isinstance(weight, IntEncoding) or scale_run(weight) < 16
    kind = "integer" if integer_run(spec, platform) else "heavy" if is_heavy else "default"
    own = shipped.get(platform.name if platform.has_tensor_cores else "sm_75", {})
    table = shipped[_BASELINE][kind] | own.get("any", {}) | own.get(kind, {})
    config = Config(**table[regime.label])
    passes = rows.in_passes(spec.prologue, weight.columns)
    joins = config.joins and bool(passes) and rows.can_join(passes[-1], weight.columns, config.rows)
    # Every program reads all of x, so lanes give way to outputs while there are programs enough: about four for each
    # multiprocessor, or two if each must also transform x.
    enough = platform.processors * (1.9 if joins else 3.8)
    while config.lanes > 1 and (
        config.lanes >= 2 * layout.blocks(weight) or weight.rows >= 2 * config.outputs * enough
    ):
        config = replace(config, lanes=config.lanes // 2, outputs=config.outputs * 2)
    if joins and kind == "default" and regime is Regime.SPLITK16:
        config = Config(**table.get("splitk16 joined", asdict(config)))
    if kind == "heavy" and spec.dtype == torch.float32:  # each operand is held twice, as its TF32 part and the rest
        config = replace(config, rows=min(config.rows, 16))
    if kind == "default" and config.rows > 16 and (layout.grouped(weight).bits > 4 or scale_run(weight) < 64):
        config = replace(config, outputs=min(config.outputs, 16 * config.warps))  # a second tile a warp would spill
    return config


def _smaller(config: Config) -> Config:
    """A config that needs less shared memory, or the same one if there is none."""
    if config.rows > 16:
        return replace(config, rows=config.rows // 2)
    return replace(config, stages=max(1, config.stages - 1))


def _key(spec: LinearSpec, platform: Platform) -> str:
    weight, inputs = (
        spec.weight,
        f"a{8 * _input_bytes(spec, platform)}{' prologue' * (spec.prologue != RowTransform())}",
    )
    if not isinstance(weight, GroupedEncoding):
        return f"{weight.rows}x{weight.columns} {weight.name} {inputs}"
    kind = f"{weight.bits}-bit{' table' * isinstance(weight, TableEncoding)}"
    return f"{weight.rows}x{weight.columns} {kind} g{weight.group_size} {inputs}"


def _input_bytes(spec: LinearSpec, platform: Platform) -> int:
    return 1 if integer_run(spec, platform) else spec.dtype.itemsize


@cache
def _read(path: Path) -> dict[str, dict[str, dict[str, dict[str, Any]]]]:
    return json.loads(path.read_text(encoding="utf-8"))
