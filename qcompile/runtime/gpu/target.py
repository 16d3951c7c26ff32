"""The Triton target: its kernels are compiled, and compared with the oracle, when they are first needed."""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, Format, KernelSpec, LinearSpec, RowSpec, Weight
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.configs import Regime, integer_run
from qcompile.codegen.triton.plan import FloatStage, Plan, Stage, has_regimes, plan
from qcompile.errors import warn
from qcompile.runtime.gpu.check import noise, require_agreement
from qcompile.runtime.gpu.counters import reserve_counters
from qcompile.runtime.gpu.launch import aligned, building, is_capturing, is_interpreted, launch, load, platform_of
from qcompile.runtime.gpu.routing import sort_by_expert
from qcompile.runtime.target import Kernel, KernelBuildError, OracleKernel, Target, kernel_name

_FEWEST_CHECKED_ROWS = 16


class TritonTarget(Target):
    """The Triton generator for one device. Raises `KernelBuildError` if Triton cannot run there."""

    encodings = layout.ENCODINGS

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.platform = platform_of(self.device)
        self.checks_first_use = not is_interpreted()
        reserve_counters(torch.empty(0, device=self.device).device)

    def pack(self, weight: Weight) -> tuple[Tensor, ...]:
        moved = weight.to(self.device)
        return (moved.contiguous(),) if isinstance(moved, Tensor) else layout.pack(moved)

    def unpack(self, weight_format: Format, stored: Sequence[Tensor]) -> Weight:
        if isinstance(weight_format, FloatFormat):
            return stored[0]
        return layout.unpack(layout.grouped(weight_format), stored)

    def build(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, Kernel]:
        if is_interpreted() and any(spec.dtype == torch.bfloat16 for spec in specs):
            raise KernelBuildError("Triton's interpreter gives wrong results in bfloat16; use float32 or float16")
        return {spec: TritonKernel(spec, self) for spec in specs}


class TritonKernel:
    """Runs a spec with the kernels for the input's number of rows. If any of them fails, the oracle replaces all."""

    def __init__(self, spec: KernelSpec, target: TritonTarget) -> None:
        self._spec, self._target = spec, target
        self._plan = functools.cache(lambda regime: plan(spec, regime, target.platform))
        self._trusted: set[Regime] = set()
        self._fallback: OracleKernel | None = None
        if spec.experts and not has_regimes(spec):
            self._fallback = OracleKernel(spec, target, "reference (float experts)")
        for stage in self._plan(Regime.GEMV1):  # a cache that cannot be written is found now, and reported once
            if isinstance(stage, Stage):
                load(stage.source)

    @property
    def name(self) -> str:
        if self._fallback:
            return self._fallback.name
        return kernel_name("triton", self._spec, bool(integer_run(self._spec)))

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        rows = x.numel() if isinstance(self._spec, EmbeddingSpec) else math.prod(x.shape[:-1])
        regime = Regime.of(rows) if has_regimes(self._spec) else Regime.GEMV1
        if operands.chosen is not None:
            regime = Regime.of_experts(operands.chosen.numel(), self._spec.experts)
        # A check reads results back, which a capture forbids. Whoever captures runs the same shapes once before.
        if rows and regime not in self._trusted and not self._fallback and not is_capturing(x):
            self._first_use(regime, operands)
        if self._fallback:
            return self._fallback(x, operands)
        return run(self._spec, self._plan(regime), x, operands, is_sorted=regime is not Regime.GEMV1)

    def _first_use(self, regime: Regime, operands: Operands) -> None:
        try:
            if self._target.checks_first_use:
                self._check(regime, operands)
            self._trusted.add(regime)
        except KernelBuildError as error:
            self._fallback = OracleKernel(self._spec, self._target, "reference (the triton kernel failed)")
            warn(f"A layer runs on plain torch, which is slow: {error}. Please report this, with: {self._spec}")

    @torch.no_grad()
    def _check(self, regime: Regime, operands: Operands) -> None:
        """Compare with the oracle on this layer's weights. The inputs are random, since the caller's might be zeros."""
        spec, stages, device = self._spec, self._plan(regime), self._target.device
        tallest = max((stage.rows for stage in stages if isinstance(stage, Stage)), default=1)
        rows = max(_FEWEST_CHECKED_ROWS, tallest) + 3  # whole tiles and a part of one
        normal = noise(device)
        if isinstance(spec, EmbeddingSpec):
            x = torch.arange(rows, device=device) * (spec.weight.rows - 1) // (rows - 1)
        else:
            x = normal(spec.dtype, rows, spec.width if isinstance(spec, RowSpec) else spec.weight.columns)
        if isinstance(spec, LinearSpec) and spec.experts:
            chosen = torch.arange(rows * spec.fan, device=device).square().view(rows, -1) % spec.experts
            x, operands = x[:, None], operands._replace(chosen=chosen)
        if operands.residual is not None:  # small, so that it hides no error
            operands = operands._replace(residual=normal(spec.dtype, *output_type(spec, x)[0]) / 16)

        name = " + ".join(stage.source.name for stage in stages if isinstance(stage, Stage))
        with building(f"{name} could not be built"):
            actual = run(spec, stages, x, operands, is_sorted=regime is not Regime.GEMV1).flatten(0, -2)
        with torch.autocast(device.type, enabled=False):
            require_agreement(name, actual, OracleKernel(spec, self._target)(x, operands).flatten(0, -2), _ties(spec))


def _ties(spec: KernelSpec) -> float:
    """The extra error to allow because an input midway between two codes may be rounded to either."""
    if isinstance(spec, EmbeddingSpec):
        return 0.0
    if (rounding := (spec.transform if isinstance(spec, RowSpec) else spec.prologue).rounding) is None:
        return 0.0
    return 2 / rounding.reach if isinstance(spec, RowSpec) else 0.1 / rounding.reach**0.5


def run(spec: KernelSpec, stages: Plan, x: Tensor, operands: Operands, *, is_sorted: bool = False) -> Tensor:
    """Launch each stage on the result of the one before. `is_sorted` says how the stages take experts' rows."""
    shape, dtype = output_type(spec, x)
    rows = math.prod(shape[:-1])
    if not rows:
        return x.new_empty(shape, dtype=dtype)
    arguments: dict[str, object] = {"rows": rows}
    arguments |= {name: aligned(value) for name, value in operands._asdict().items() if isinstance(value, Tensor)}
    if not isinstance(spec, RowSpec) and not isinstance(spec.weight, FloatFormat):
        arguments |= zip(layout.tensor_types(layout.grouped(spec.weight)), operands.weight, strict=True)

    y = aligned(x.long() if isinstance(spec, EmbeddingSpec) else x.to(dtype))
    slots, order, height = rows, None, rows
    if isinstance(spec, LinearSpec) and operands.chosen is not None:
        height = rows // spec.fan  # until the product
        if is_sorted:
            tile = next(stage.rows for stage in stages if isinstance(stage, Stage) and stage.is_routed)
            order, tiles = sort_by_expert(operands.chosen, spec.experts, tile)
            arguments["chosen"], slots, height = tiles, len(tiles), rows
            y = y.flatten(0, -2)[order // spec.fan]
    for stage in stages:
        if isinstance(stage, FloatStage):
            y = _in_torch(spec, y, operands.weight[0])
            continue
        height = rows if stage.is_routed else height
        out = y.new_empty(height, stage.width, dtype=dict(stage.source.pointers)["out"])
        if stage.steps:
            arguments["x_steps"] = y.new_empty(height, stage.steps, dtype=torch.float32)
        grid = stage.grid(slots * stage.rows if stage.is_routed else height)
        launch(stage.source, grid, arguments | {"x": y, "out": out})
        y = out
    return (y if order is None else torch.empty_like(y).index_copy_(0, order, y)).view(shape)


def _in_torch(spec: KernelSpec, x: Tensor, weight: Tensor) -> Tensor:
    if isinstance(spec, EmbeddingSpec):
        return F.embedding(x, weight).to(spec.dtype)
    with torch.autocast(x.device.type, enabled=False):  # the next stage was compiled for `spec.dtype`
        return F.linear(x, weight.to(spec.dtype))
