"""The regimes of a matmul, and the tile that each takes. `configs.json` is shipped, so nothing is tuned at run time."""

import json
import math
from dataclasses import asdict, dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Self

import torch

from qcompile.codegen.spec import KernelSpec, LinearSpec
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.platform import Platform
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, TableEncoding, Zero

SHIPPED = Path(__file__).with_name("configs.json")
_BASELINE = "sm_80"  # for any platform that has no entry of its own
_SHORTEST_INTEGER_DOT = 32
_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of a large GPU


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
    programs: int = 0  # K is split until a tile of rows has about this many programs


def scale_run(weight: GroupedEncoding) -> int:
    """The widest run of a block's columns that never straddles two groups."""
    return layout.BLOCK if weight.groups == 1 else math.gcd(weight.group_size, layout.BLOCK)


def integer_run(spec: KernelSpec) -> int:
    """The columns that one int8 dot takes, which share one grid on each side. It is 0 for a kernel with float dots."""
    if not isinstance(spec, LinearSpec) or not isinstance(weight := spec.weight, IntEncoding):
        return 0
    if (rounding := spec.prologue.rounding) is None:
        return 0
    run = math.gcd(scale_run(weight), rounding.group_size if rounding.group_size < weight.columns else layout.BLOCK)
    return run if run >= _SHORTEST_INTEGER_DOT else 0


def choose(spec: LinearSpec, regime: Regime, platform: Platform) -> Config:
    """Return the config tuned for this weight, or else the platform's default for the regime, cut down to fit."""
    weight = layout.grouped(spec.weight)
    shipped = _read(SHIPPED)
    tables = shipped.get(platform.name, {})
    if tuned := tables.get(_key(spec), {}).get(regime.label):
        return Config(**tuned)
    # These hold a 32-bit value or more for each weight of the tile, so their tiles must be small.
    is_heavy = spec.dtype == torch.float32 or isinstance(weight, TableEncoding) or scale_run(weight) < 16
    kind = "integer" if integer_run(spec) else "heavy" if is_heavy else "default"
    config = Config(**tables.get(kind, shipped[_BASELINE][kind])[regime.label])
    if kind == "integer":
        return config
    # Every program reads all of x, so lanes give way to outputs while there are programs enough.
    while config.lanes > 1 and (
        config.lanes >= 2 * layout.blocks(weight) or weight.rows >= 2 * config.outputs * _ENOUGH_PROGRAMS
    ):
        config = replace(config, lanes=config.lanes // 2, outputs=config.outputs * 2)
    if spec.dtype == torch.float32:  # each operand is held twice, as its TF32 part and the rest
        config = replace(config, rows=min(config.rows, 16))
    elif config.outputs > 16 * config.warps and config.rows > 16 and (weight.bits > 4 or scale_run(weight) < 64):
        config = replace(config, outputs=16 * config.warps)  # a second tile in each warp would spill
    while config.rows > 16 and not fits(spec, config, platform):
        config = replace(config, rows=config.rows // 2)
    return config


def fits(spec: LinearSpec, config: Config, platform: Platform) -> bool:
    """Whether the pipeline's buffers leave a little of the shared memory over."""
    weight = layout.grouped(spec.weight)
    grids = 4 * layout.BLOCK // scale_run(weight) * (1 if weight.zero is Zero.IMPLIED else 2)
    weights = config.outputs * (layout.BLOCK * weight.bits // 8 + grids)
    stage = config.lanes * (weights + config.rows * layout.BLOCK * _input_bytes(spec))
    buffers = config.stages if platform.has_asynchronous_dots else config.stages - 1
    return buffers * stage + 1024 <= platform.shared_bytes


def record(spec: LinearSpec, regime: Regime, platform: Platform, config: Config, path: Path = SHIPPED) -> None:
    """Make `config` the entry for this weight."""
    shipped = json.loads(path.read_text(encoding="utf-8"))
    shipped.setdefault(platform.name, {}).setdefault(_key(spec), {})[regime.label] = asdict(config)
    text = json.dumps(shipped, indent=2)
    one_line_each = text.replace("\n" + " " * 8, " ").replace("\n" + " " * 6 + "}", " }")
    path.write_text(one_line_each + "\n", encoding="utf-8")
    _read.cache_clear()


def _key(spec: LinearSpec) -> str:
    weight = layout.grouped(spec.weight)
    kind = f"{weight.bits}-bit{' table' * isinstance(weight, TableEncoding)}"
    return f"{weight.rows}x{weight.columns} {kind} g{weight.group_size} a{8 * _input_bytes(spec)}"


def _input_bytes(spec: LinearSpec) -> int:
    return 1 if integer_run(spec) else spec.dtype.itemsize


@cache
def _read(path: Path) -> dict[str, dict[str, dict[str, dict[str, int]]]]:
    return json.loads(path.read_text(encoding="utf-8"))
