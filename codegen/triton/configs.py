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
from qcompile.codegen.triton.levels import Levels
from qcompile.codegen.triton.platform import Platform
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, TrellisEncoding

SHIPPED = Path(__file__).with_name("configs.json")
SHORTEST_PART = 32
"""The fewest columns, sharing a scale, that get a dot of their own. An int8 dot takes no fewer."""

_BASELINE = "sm_80"  # for any platform that has no entry of its own
_ENOUGH_PROGRAMS = 3.8  # for each multiprocessor
_LARGE = 2**23  # weights: a smaller layer's time is its latency, and not its work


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

    def rows_of(self, config: "Config") -> int:
        """The most rows of a tile that are in use."""
        return int(min(self.value, config.rows))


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
    if not isinstance(spec, LinearSpec) or _levels(spec) is not Levels.INTEGERS:
        return 0
    if (rounding := spec.prologue.integer_rounding) is None or not platform.has_tensor_cores:
        return 0
    weight = spec.weight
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
    plainest = Config(min(chosen.rows, 16 if platform.has_tensor_cores else 1), 32, 2, 1)
    return [config for config in dict.fromkeys((_smaller(chosen), plainest)) if config != chosen]


def fits(spec: LinearSpec, config: Config, platform: Platform) -> bool:
    """Estimate whether the pipeline's buffers fit in shared memory."""
    if config.stages == 1:  # weights then go straight to registers
        row = 0
    elif isinstance(spec.weight, FloatFormat):
        row = layout.BLOCK * spec.weight.dtype.itemsize
    else:
        weight = layout.grouped(spec.weight)
        loads = layout.BLOCK // scale_run(weight) // layout.together(weight) or 1
        words = sum(loads * -(-grid.row_bits // 32) for grid in layout.grids(weight).values())
        bits = weight.bits + isinstance(weight, TrellisEncoding)  # with the path bits of the block before
        row = layout.BLOCK * bits // 8 + 4 * words
    stage = config.lanes * (config.outputs * row + config.rows * layout.BLOCK * _input_bytes(spec, platform))
    buffers = config.stages if platform.has_asynchronous_dots else max(1, config.stages - 1)
    is_gathered = row and _levels(spec) is Levels.MEMORY  # its levels pass through shared memory too
    levels = 3 * 4 * layout.BLOCK * config.lanes * config.outputs if is_gathered else 0
    return buffers * stage + levels + 1024 <= platform.shared_bytes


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
    if not platform.has_tensor_cores:
        config = Config(**shipped["sm_75"]["default"][regime.label])
        return replace(config, rows=min(config.rows, 4)) if _levels(spec) is Levels.REGISTERS else config  # 8 spill
    kind = _kind(spec, platform)
    table = shipped[_BASELINE][kind] | shipped.get(platform.name, {}).get(kind, {})
    config = Config(**table[regime.label])
    # Every program repeats a prologue that it joins, so a large layer then takes fewer and taller tiles.
    passes, is_large = rows.in_passes(spec.prologue, weight.columns), weight.rows * weight.columns >= _LARGE
    if is_large and passes and rows.can_join(passes[-1], weight.columns, regime.rows_of(config)):
        config = Config(**table.get(f"{regime.label} with a prologue", table[regime.label]))
    # Every program reads all of x, so lanes give way to outputs while there are programs enough. Triton does not
    # prefetch a single column of x, and AMD's matrix cores take no fewer than four.
    narrowest, enough = 2 if platform.warp_size == 32 else 4, platform.processors * _ENOUGH_PROGRAMS
    while config.lanes > 1 and config.lanes * config.rows > narrowest:
        if config.lanes < 2 * layout.blocks(weight) and weight.rows < 2 * config.outputs * enough:
            break
        config = replace(config, lanes=config.lanes // 2, outputs=config.outputs * 2)
    is_lean = isinstance(weight, IntEncoding) and weight.bits <= 4 and scale_run(weight) >= 64
    if kind == "default" and config.rows > 16 and not is_lean:
        config = replace(config, outputs=min(config.outputs, 16 * config.warps))  # a second tile a warp would spill
    return config


def _kind(spec: LinearSpec, platform: Platform) -> str:
    """Name the table of default tiles. The more registers that a weight takes, the smaller they are."""
    if integer_run(spec, platform):
        return "integer"
    if spec.dtype == torch.float32:  # each operand is held twice, as its TF32 part and the rest
        return "float32"
    is_light = platform.ptx if isinstance(spec.weight, TrellisEncoding) else _levels(spec) not in (None, Levels.MEMORY)
    return "default" if is_light and scale_run(spec.weight) >= 16 else "heavy"


def _levels(spec: LinearSpec) -> Levels | None:
    return Levels.of(spec.weight, spec.dtype) if isinstance(spec.weight, GroupedEncoding) else None


def _smaller(config: Config) -> Config:
    """A config that needs less shared memory, or the same one if there is none."""
    if config.rows > 16:
        return replace(config, rows=config.rows // 2)
    return replace(config, stages=max(1, config.stages - 1))


def _key(spec: LinearSpec, platform: Platform) -> str:
    weight = spec.weight
    inputs = f"a{8 * _input_bytes(spec, platform)}{' prologue' * (spec.prologue != RowTransform())}"
    if not isinstance(weight, GroupedEncoding):
        return f"{weight.rows}x{weight.columns} {weight.name} {inputs}"
    kind = f"{weight.bits}-bit" + ("" if isinstance(weight, IntEncoding) else f" {weight.name}")
    return f"{weight.rows}x{weight.columns} {kind} g{weight.group_size} {inputs}"


def _input_bytes(spec: LinearSpec, platform: Platform) -> int:
    return 1 if integer_run(spec, platform) else spec.dtype.itemsize


@cache
def _read(path: Path) -> dict[str, dict[str, dict[str, dict[str, Any]]]]:
    return json.loads(path.read_text(encoding="utf-8"))
