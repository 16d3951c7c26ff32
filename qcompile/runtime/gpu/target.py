"""The Triton target: its kernels are compiled, and compared with the oracle, when they are first needed."""

import functools
import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, Format, KernelSpec, LinearSpec, RowSpec, Weight, on_rows
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.configs import Regime, integer_run
from qcompile.codegen.triton.plan import has_regimes, plan, plans
from qcompile.codegen.triton.stage import Plan, Stage, sources_of
from qcompile.errors import KernelBuildError, warn
from qcompile.runtime.gpu.check import noise, require_agreement
from qcompile.runtime.gpu.convolution import ConvolutionKernel
from qcompile.runtime.gpu.counters import own_counters, reserve_counters
from qcompile.runtime.gpu.launch import building, is_capturing, is_interpreted, load, platform_of, precompile
from qcompile.runtime.gpu.stages import run
from qcompile.runtime.target import Kernel, OracleKernel, Target, kernel_name

_FEWEST_CHECKED_ROWS = 16
_FIRST_USE = threading.RLock()


class TritonTarget(Target):
    """The Triton generator for one device. Raises `KernelBuildError` if Triton cannot run there."""

    encodings = layout.ENCODINGS

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.platform = platform_of(self.device)
        self.checks_first_use = not is_interpreted()
        self._specs: list[KernelSpec] = []
        self._compiled: set[tuple[KernelSpec, Regime]] = set()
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
        self._specs += map(on_rows, specs)
        return {spec: self._kernel(spec) for spec in specs}

    def _kernel(self, spec: KernelSpec) -> Kernel:
        kernel = TritonKernel(on_rows(spec), self)
        return ConvolutionKernel(spec.patches, kernel) if isinstance(spec, LinearSpec) and spec.patches else kernel

    def compile_for(self, rows: int) -> None:
        """Compile, in parallel, what all of this target's layers need for an input of `rows` rows."""
        wanted = {(spec, _regime(spec, rows * getattr(spec, "fan", 1))) for spec in self._specs} - self._compiled
        self._compiled |= wanted
        stages = (plan(spec, regime, self.platform) for spec, regime in wanted)
        precompile((source for each in stages for source in sources_of(each)), self.device)


def _regime(spec: KernelSpec, rows: int) -> Regime:
    """The regime for `rows` rows of output."""
    return Regime.of_experts(rows, spec.experts or 1) if has_regimes(spec) else Regime.GEMV1


class TritonKernel:
    """Runs a spec with the kernels for the input's number of rows.

    A tile that fails is replaced by a spare one, and if those fail too, by the oracle, for that range of rows alone.
    """

    def __init__(self, spec: KernelSpec, target: TritonTarget) -> None:
        self._spec, self._target = spec, target
        self._shipped = functools.cache(lambda regime: plan(spec, regime, target.platform))
        self._checked: dict[Regime, Plan | None] = {}  # None where the oracle runs
        for source in sources_of(self._shipped(Regime.GEMV1)):  # a cache that cannot be written is found now
            load(source)

    @property
    def name(self) -> str:
        if self._checked and not any(self._checked.values()):
            return "reference (the triton kernel failed)"
        name = kernel_name("triton", self._spec, bool(integer_run(self._spec, self._target.platform)))
        for regime, stages in self._checked.items():
            if stages != self._shipped(regime):
                name += f" ({'a spare tile' if stages else 'reference'} for {regime.label})"
        return name

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        spec = self._spec
        rows = math.prod(output_type(spec, x)[0][:-1])
        regime = _regime(spec, rows)
        # A check reads results back, which a capture forbids. Whoever captures runs the same shapes once before.
        if regime not in self._checked and rows and not is_capturing(x):
            with _FIRST_USE:
                if regime not in self._checked:
                    self._first_use(regime, rows, operands)
        if (stages := self._checked.get(regime, self._shipped(regime))) is None:
            return OracleKernel(spec, self._target)(x, operands)
        return run(spec, stages, x, operands)

    def _first_use(self, regime: Regime, rows: int, operands: Operands) -> None:
        if not self._target.checks_first_use:
            self._checked[regime] = self._shipped(regime)
            return
        if not self._spec.experts:
            self._target.compile_for(rows)
        errors, passed = [], None
        for stages in plans(self._spec, regime, self._target.platform):
            try:
                self._check(stages, operands)
            except KernelBuildError as error:
                errors.append(error)
            else:
                passed = stages
                break
        self._checked[regime] = passed
        if errors:
            instead = "a spare tile, which is slower" if passed else "plain torch, which is slow"
            warn(f"A layer runs {regime.label} on {instead}: {errors[0]}\nPlease report this, with: {self._spec}")

    @torch.no_grad()
    def _check(self, stages: Plan, operands: Operands) -> None:
        """Compare with the oracle on this layer's weights. The inputs are random, since the caller's might be zeros."""
        spec, device = self._spec, self._target.device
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

        name = " + ".join(source.name for source in sources_of(stages))
        with building(f"{name} could not be built"), own_counters(device):  # a wrong kernel may not reset them
            actual = run(spec, stages, x, operands).flatten(0, -2)
        with torch.autocast(device.type, enabled=False):
            require_agreement(name, actual, OracleKernel(spec, self._target)(x, operands).flatten(0, -2), _ties(spec))


def _ties(spec: KernelSpec) -> float:
    """The extra error to allow because an input midway between two codes may be rounded to either."""
    if isinstance(spec, EmbeddingSpec):
        return 0.0
    if (rounding := (spec.transform if isinstance(spec, RowSpec) else spec.prologue).rounding) is None:
        return 0.0
    steps = rounding.reach / 32 if rounding.is_fp8 else rounding.reach  # of the largest size, in the largest value
    return 2 / steps if isinstance(spec, RowSpec) else 0.1 / steps**0.5
