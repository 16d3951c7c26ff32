"""Plan the kernels that compute a spec, each of which feeds the next."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, KernelSpec, LinearSpec, RowSpec, RowTransform
from qcompile.codegen.triton import layout, rows
from qcompile.codegen.triton.configs import Config, Regime, choose, integer_run, spares
from qcompile.codegen.triton.levels import Levels, level_context
from qcompile.codegen.triton.matmul import describe, epilogue_pointers, matmul_kernel, weight_context
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.source import TYPE_NAMES, Source, power_of_two, render
from qcompile.codegen.triton.stage import FloatStage, Plan, Stage, warps_for

_SORTED_AT_A_TIME = 1024


def has_regimes(spec: KernelSpec) -> bool:
    """Whether it has a generated matmul, whose tile depends on the number of rows."""
    return isinstance(spec, LinearSpec) and bool(spec.experts or not isinstance(spec.weight, FloatFormat))


def plans(spec: KernelSpec, regime: Regime, platform: Platform) -> Iterator[Plan]:
    """The plan for one regime, then those with spare tiles, for a GPU on which it fails."""
    yield plan(spec, regime, platform)
    if isinstance(spec, LinearSpec) and has_regimes(spec):
        yield from (plan(spec, regime, platform, config) for config in spares(spec, regime, platform))


def plan(spec: KernelSpec, regime: Regime, platform: Platform, config: Config | None = None) -> Plan:
    """Return the stages of `spec` in one regime. A `config` replaces the shipped one."""
    if isinstance(spec, RowSpec):
        passes = rows.in_passes(spec.transform, spec.width) or [spec.transform]
        return _row_kernels(passes, spec.width, spec.dtype, spec.dtype, platform)
    if isinstance(spec, EmbeddingSpec):
        return (FloatStage(),) if isinstance(spec.weight, FloatFormat) else (_embedding(spec, platform),)

    width = spec.weight.columns
    passes = rows.in_passes(spec.prologue, width)
    # cuBLAS has tensor cores where Triton has none, which is worth writing the weight out in float for many rows.
    expands = not (platform.has_tensor_cores or spec.experts or config) and regime.value > Regime.SPLITK16.value
    if expands or not has_regimes(spec):
        lookup = _embedding(EmbeddingSpec(spec.weight, spec.dtype), platform) if has_regimes(spec) else None
        after = [_finish(spec, platform)] if spec.bias or spec.activation or spec.residual else []
        return (*_row_kernels(passes, width, spec.dtype, spec.dtype, platform), FloatStage(lookup), *after)

    config = config or choose(spec, regime, platform)
    joins = config.joins and passes and rows.can_join(passes[-1], width, regime.rows_of(config))
    joined = passes.pop() if joins else None
    if joined:
        x_dtype = torch.float32 if passes else spec.dtype
    else:
        x_dtype = torch.int8 if integer_run(spec, platform) else spec.dtype
    before = _row_kernels(passes, width, spec.dtype, x_dtype, platform)
    product = matmul_kernel(spec, regime, config, platform, x_dtype, joined)
    if spec.experts and regime is not Regime.GEMV1:
        product = replace(product, sort=_sort(spec, product.rows, platform))
    return (*before, product)


def _row_kernels(
    passes: list[RowTransform], width: int, given: torch.dtype, result: torch.dtype, platform: Platform
) -> Plan:
    """A kernel for each pass. Float32 lies between two, or a rounding in the second would take other codes."""
    types = [given, *[torch.float32] * (len(passes) - 1), result]
    return tuple(rows.row_kernel(RowSpec(width, types[i], x), platform, types[i + 1]) for i, x in enumerate(passes))


def _sort(spec: LinearSpec, height: int, platform: Platform) -> Source:
    """Sorts the choices by expert, and cuts each expert's into tiles of `height` rows."""
    return render(
        "sort",
        f"sort_{spec.experts}_experts",
        platform,
        [{"experts": spec.experts, "fan": spec.fan, "height": height}],
        dict.fromkeys(("chosen", "choices", "inputs", "slots"), torch.int64),
        ["rows"],
        warps_for(_SORTED_AT_A_TIME, 8),
        experts=spec.experts,
        fan=spec.fan,
        height=height,
        chunk=_SORTED_AT_A_TIME,
    )


def _finish(spec: LinearSpec, platform: Platform) -> Stage:
    """The epilogue of a product that torch computed."""
    chunk = min(512, power_of_two(spec.outputs))
    tiles = -(-spec.outputs // chunk)
    source = render(
        "finish",
        f"finish_{spec.weight.rows}_{TYPE_NAMES[spec.dtype]}",
        platform,
        [spec],
        {"x": spec.dtype, **epilogue_pointers(spec)},
        [],
        warps_for(chunk, 4),
        spec=spec,
        activation=spec.activation and spec.activation.value,
        chunk=chunk,
        tiles=tiles,
    )
    return Stage(source, spec.outputs, tiles)


def _embedding(spec: EmbeddingSpec, platform: Platform) -> Stage:
    weight = layout.grouped(spec.weight)
    chunk = min(512, power_of_two(weight.columns))
    tiles = -(-spec.weight.columns // chunk)
    source = render(
        "embedding",
        f"embedding_{describe(spec.weight)}_{TYPE_NAMES[spec.dtype]}",
        platform,
        [spec],
        {"x": torch.int64, **layout.tensor_types(spec.weight), "out": spec.dtype},
        [],
        warps_for(chunk, 4),
        **weight_context(weight),
        **level_context(weight, Levels.of(weight, torch.float32), torch.float16),
        spec=spec,
        chunk=chunk,
        tiles=tiles,
    )
    return Stage(source, spec.weight.columns, tiles)
