"""The matmul kernel for one spec and one tile."""

from dataclasses import replace

import torch

from qcompile.codegen.spec import FloatFormat, Format, LinearSpec, RowTransform
from qcompile.codegen.triton import layout, rows
from qcompile.codegen.triton.configs import SHORTEST_PART, Config, Regime, integer_run, scale_run
from qcompile.codegen.triton.levels import Levels, level_context, trellis_constants
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.ptx import BYTE, FOURTH, TURN, WEAVE, Conversion
from qcompile.codegen.triton.source import TYPE_NAMES, render
from qcompile.codegen.triton.stage import Stage
from qcompile.ir.encodings import (
    BlockEncoding,
    Fp8Encoding,
    GroupedEncoding,
    IntEncoding,
    TrellisEncoding,
    Zero,
)

_MOST_SPLITS = 16
_FEWEST_STEPS = 2  # of one split: with fewer, its partial sums cost more than its weights
_MOST_SUMMED = 2**16  # products of int8 that an int32 holds the sum of
_SUMS_IN_FLIGHT = 64  # that a thread loads at once, as it adds the splits


def matmul_kernel(
    spec: LinearSpec,
    regime: Regime,
    config: Config,
    platform: Platform,
    given: torch.dtype,
    prologue: RowTransform | None,
) -> Stage:
    """The product and the epilogue of `spec`, on an input of the type `given`. It may do the `prologue`'s last pass."""
    weight, blocks = spec.weight, layout.blocks(spec.weight)
    tiles, all_steps = -(-weight.rows // config.outputs), -(-blocks // config.lanes)
    alike = spec.fan if regime is Regime.GEMV1 else spec.experts or 1  # experts that run side by side
    programs = config.programs * platform.processors
    splits = max(1, min(programs // (tiles * alike), all_steps // _FEWEST_STEPS, _MOST_SPLITS))
    steps = -(-all_steps // splits)
    splits = -(-all_steps // steps)

    integer, threads = bool(integer_run(spec, platform)), config.warps * platform.warp_size
    x_width, x_dtype = (rows.padded(weight.columns), torch.int8) if integer else (weight.columns, spec.dtype)
    row, scratch, pointers = None, {}, {"x": given}
    if prologue:
        share = steps * config.lanes * layout.BLOCK
        row = rows.joined(prologue, weight.columns, integer, regime.rows_of(config), share, threads)
        pointers |= {**row.pointers, "prepared": x_dtype}
        scratch = {**row.scratch, "prepared": x_width}
    elif integer:
        pointers["x_steps"] = torch.float32
    pointers |= layout.tensor_types(weight) | ({"chosen": torch.int64} if spec.experts else {})
    if splits > 1:
        pointers |= {"partials": torch.float32, "counters": torch.int32}
        scratch["partials"] = splits * tiles * config.outputs

    streams = regime.value <= config.rows  # each weight is read once, and should not push x out of the cache
    # A GPU that cannot start a kernel early has only the prologue to overlap, and often a small L2 cache.
    ahead = 4 if platform.overlaps_launches else 2 if prologue and platform.ptx else 0
    source = render(
        "matmul",
        f"{'experts_' * bool(spec.experts)}{regime.label}_{describe(weight)}_{TYPE_NAMES[x_dtype]}",
        platform,
        [
            replace(spec, prologue=prologue or RowTransform(rounding=spec.prologue.rounding if integer else None)),
            config,
        ],
        pointers | epilogue_pointers(spec),
        ["rows"],
        config.warps,
        **weight_context(weight),
        **_products(spec, config, platform),
        spec=spec,
        config=config,
        row=row,
        activation=spec.activation and spec.activation.value,
        blocks=blocks,
        tiles=tiles,
        splits=splits,
        steps=steps,
        integer=integer,
        x_width=x_width,
        pair=min(8, config.outputs // 2) if spec.gated else 0,
        streams=streams,
        ahead=min(ahead, steps) if streams and not spec.experts else 0,
        unrolled=max(1, min(splits, _SUMS_IN_FLIGHT * threads // (config.rows * config.outputs))),
        wide=max(layout.tensor_sizes(weight).values()) >= 2**31,
        is_sorted=regime is not Regime.GEMV1,
        strides=layout.tensor_sizes(weight),
    )
    return Stage(source, spec.outputs, tiles, config.rows, splits, tuple(scratch.items()))


def _products(spec: LinearSpec, config: Config, platform: Platform) -> dict[str, object]:
    """How the loop turns codes into numbers and multiplies them."""
    weight, block = spec.weight, layout.BLOCK
    if isinstance(weight, FloatFormat):
        return {"run": block, "part": block, "summed_whole": False, "scale_after": False, "last_factor": None}
    weight, integer = layout.grouped(weight), integer_run(spec, platform)
    run, levels = integer or scale_run(weight), Levels.of(weight, spec.dtype)
    bits = weight.level_bits if isinstance(weight, TrellisEncoding) else weight.bits  # of the integers to convert
    x_groups = -(-weight.columns // spec.prologue.rounding.group_size) if spec.prologue.rounding else 0
    is_implied = weight.zero is Zero.IMPLIED
    fractional = weight.implied_zero % 1 != 0 if is_implied else weight.zero is not Zero.INTEGER
    is_narrow = spec.dtype != torch.float32 and levels is not Levels.MEMORY and not integer
    # A factor of a whole row multiplies the sums once, after the loop.
    single = [name for name, grid in layout.grids(weight).items() if grid.count == 1 and name in ("scales", "units")]
    last_factor = single[0] if single and is_implied and levels is not Levels.INTEGERS else None
    # Scaling the sums is cheaper than scaling the weights while there are few of them.
    has_few_sums = is_narrow and not fractional and config.rows * config.lanes <= 16
    scales_sums = (has_few_sums or not platform.has_tensor_cores) and weight.zero is not Zero.OFFSET
    part = integer or _part(weight, config, platform, scales_sums=scales_sums)
    run, scale_after = min(run, part), scales_sums and part <= run
    scale_fits = spec.dtype == torch.bfloat16 or weight.scale_dtype == torch.float16 or last_factor
    converts = platform.has_tensor_cores and is_narrow and (scale_after or scale_fits)
    is_uniform = weight.groups == x_groups == 1 and is_implied and not fractional
    return {
        **level_context(weight, levels, spec.dtype if converts else torch.float16),
        "run": run,
        "part": part,
        "x_groups": x_groups,
        "middle": 2 ** (bits - 1),
        "centres_exactly": not fractional and (weight.bits < 8 or is_implied),  # within int8
        "summed_whole": bool(integer) and is_uniform and weight.columns <= _MOST_SUMMED,
        "fractional": fractional,
        "last_factor": last_factor,
        "scale_after": scale_after and last_factor != "scales",
        "scale_before": not scale_after and last_factor != "scales",
        "conversion": Conversion(layout.planes(weight), spec.dtype) if converts else None,
        "TURN": TURN,
        "FOURTH": FOURTH,
        "BYTE": BYTE,
        "WEAVE": WEAVE,
    }


def _part(weight: GroupedEncoding, config: Config, platform: Platform, *, scales_sums: bool) -> int:
    """The columns that one float dot takes."""
    run, block = scale_run(weight), layout.BLOCK
    # Without a dot to lay them out, the runs of 8-bit codes lie in different threads, and cannot be taken apart.
    is_cut = run >= SHORTEST_PART and (platform.has_tensor_cores or weight.bits < 8)
    # Triton prefetches a part of x only if each thread has 32 bits of it.
    if platform.ptx and run * config.rows * config.lanes < 2 * config.warps * platform.warp_size:
        return block
    is_decoded = isinstance(weight, BlockEncoding | Fp8Encoding) or weight.group_size == 16
    if (is_cut and scales_sums) or not is_decoded:
        return run if is_cut else block
    # Scales are decoded a part at a time. With one dot for a block, pairs of warps would repeat a tall tile's work.
    return block // 2 if config.rows > 16 and (run >= block // 2 or layout.together(weight) > 1) else block


def epilogue_pointers(spec: LinearSpec) -> dict[str, torch.dtype]:
    pointers = {"bias": torch.float32} if spec.bias else {}
    return pointers | ({"residual": spec.dtype} if spec.residual else {}) | {"out": spec.dtype}


def weight_context(weight: Format) -> dict[str, object]:
    """What a template needs to read `weight`. A float weight has no planes."""
    if isinstance(weight, FloatFormat):
        return {
            "weight": weight,
            "planes": [],
            "stored_planes": [],
            "trellis": None,
            "is_folded": False,
            "is_paired": False,
        }
    weight = layout.grouped(weight)
    return {
        "weight": weight,
        "is_paired": layout.is_paired(weight),
        "trellis": trellis_constants(weight) if isinstance(weight, TrellisEncoding) else None,
        "is_folded": layout.is_folded(weight),
        "planes": layout.planes(weight),
        "stored_planes": layout.stored_planes(weight),
        "padded_rows": layout.padded_rows(weight),
        "together": layout.together(weight),
        "grids": layout.grids(weight),
    }


def describe(weight: Format) -> str:
    """The weight's part of a kernel's name."""
    if isinstance(weight, FloatFormat):
        return f"{weight.rows}x{weight.columns}_{TYPE_NAMES[weight.dtype]}"
    weight = layout.grouped(weight)
    suffix = "" if isinstance(weight, IntEncoding) else f"_{weight.name}"
    return f"{weight.rows}x{weight.columns}_w{weight.bits}g{weight.group_size}{suffix}"
