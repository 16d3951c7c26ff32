"""Plan the kernels that compute a spec, each of which feeds the next."""

from dataclasses import dataclass, replace

import torch

from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, KernelSpec, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.configs import Config, Regime, choose, integer_run, scale_run
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.ptx import TURN, Conversion
from qcompile.codegen.triton.source import TYPE_NAMES, Source, power_of_two, render
from qcompile.ir.encodings import Encoding, GroupedEncoding, IntEncoding, TableEncoding, Zero
from qcompile.ir.rounding import LEAST

_MOST_SPLITS = 16
_FEWEST_STEPS = 2  # of one split: with fewer, its partial sums cost more than its weights
_MOST_SUMMED = 2**16  # products of int8 that an int32 holds the sum of


@dataclass(frozen=True)
class Stage:
    """A kernel that reads contiguous rows from `x`, and writes `width` elements for each to `out`."""

    source: Source
    width: int
    tiles: int  # programs for each `rows` rows
    rows: int = 1
    splits: int = 1
    steps: int = 0  # that it writes to `x_steps` for each row, beside int8 codes

    @property
    def is_routed(self) -> bool:
        """Whether it is the product of experts, which has `tiles` programs for each entry of `chosen`."""
        return "chosen" in dict(self.source.pointers)

    def grid(self, rows: int) -> tuple[int, int]:
        return self.tiles * -(-rows // self.rows), self.splits


@dataclass(frozen=True)
class FloatStage:
    """Torch's own matmul or lookup, for a weight that was left in float."""


Plan = tuple[Stage | FloatStage, ...]


def has_regimes(spec: KernelSpec) -> bool:
    """Whether the plan depends on the number of rows."""
    return isinstance(spec, LinearSpec) and isinstance(spec.weight, Encoding)


def plan(spec: KernelSpec, regime: Regime, platform: Platform, config: Config | None = None) -> Plan:
    """Return the stages of `spec` in one regime. A `config` replaces the shipped one."""
    if isinstance(spec, RowSpec):
        return _transform(spec, platform)
    if isinstance(spec, EmbeddingSpec):
        return (FloatStage(),) if isinstance(spec.weight, FloatFormat) else (_embedding(spec, platform),)

    prologue, bare = spec.prologue, replace(spec, prologue=RowTransform())
    integer = bool(integer_run(spec))
    before = () if spec == bare else _transform(RowSpec(spec.weight.columns, spec.dtype, prologue), platform, integer)
    if isinstance(spec.weight, FloatFormat):
        has_epilogue = spec.bias or spec.activation or spec.residual
        return (*before, FloatStage(), *([_finish(bare, 1, spec.dtype, platform)] if has_epilogue else []))

    config = config or choose(spec, regime, platform)
    # Every program repeats a fused prologue, so only the cheapest is fused, and only where a launch is dear.
    if regime is Regime.GEMV1 and prologue == RowTransform(Norm.RMS, prologue.eps):
        before, bare = (), spec
    if integer:
        bare = replace(spec, prologue=RowTransform(rounding=prologue.rounding))
    matmul = _matmul(bare, regime, config, platform)
    after = [_finish(bare, matmul.splits, torch.float32, platform)] if matmul.splits > 1 else []
    return (*before, matmul, *after)


def _matmul(spec: LinearSpec, regime: Regime, config: Config, platform: Platform) -> Stage:
    weight = layout.grouped(spec.weight)
    tiles = -(-weight.rows // config.outputs)
    all_steps = -(-layout.blocks(weight) // config.lanes)
    alike = spec.fan if regime is Regime.GEMV1 else spec.experts or 1  # experts that run side by side
    splits = max(1, min(config.programs // (tiles * alike), all_steps // _FEWEST_STEPS, _MOST_SPLITS))
    steps = -(-all_steps // splits)
    splits = -(-all_steps // steps)

    integer = bool(integer_run(spec))
    run, x_groups = integer_run(spec) or scale_run(weight), _groups(weight.columns, spec.prologue)
    fractional = weight.zero is Zero.FLOAT or (weight.zero is Zero.IMPLIED and weight.implied_zero % 1 != 0)
    is_narrow = spec.dtype != torch.float32 and isinstance(weight, IntEncoding) and not integer
    # Scaling the sums is cheaper than scaling the weights while there are few of them.
    scale_after = is_narrow and run == layout.BLOCK and not fractional and config.rows * config.lanes <= 16
    scale_fits = spec.dtype == torch.bfloat16 or weight.scale_dtype == torch.float16
    converts = scale_after or (is_narrow and scale_fits)
    is_uniform = weight.groups == x_groups == 1 and weight.zero is Zero.IMPLIED and not fractional

    pointers = {"x": torch.int8, "x_steps": torch.float32} if integer else {"x": spec.dtype}
    pointers |= layout.tensor_types(weight) | ({"chosen": torch.int64} if spec.experts else {})
    pointers |= _epilogue_pointers(spec) if splits == 1 else {"out": torch.float32}
    largest = max(layout.blocks(weight) * layout.BLOCK * weight.bits // 16, weight.groups) * layout.padded_rows(weight)
    source = render(
        "matmul",
        f"{'experts_' * bool(spec.experts)}{regime.label}_{_describe(weight)}_{TYPE_NAMES[pointers['x']]}",
        platform,
        [spec, config],
        pointers,
        ["rows"],
        config.warps,
        **_weight_context(weight),
        spec=spec,
        config=config,
        activation=spec.activation and spec.activation.value,
        blocks=layout.blocks(weight),
        tiles=tiles,
        splits=splits,
        steps=steps,
        run=run,
        integer=integer,
        x_width=_padded(weight.columns) if integer else weight.columns,
        x_groups=x_groups,
        middle=2 ** (weight.bits - 1),
        centres_exactly=not fractional and (weight.bits < 8 or weight.zero is Zero.IMPLIED),  # within int8
        summed_whole=integer and is_uniform and weight.columns <= _MOST_SUMMED,
        fractional=fractional,
        scale_after=scale_after,
        conversion=Conversion(weight.bits, spec.dtype) if converts else None,
        TURN=TURN,
        pair=min(8, config.outputs // 2) if spec.gated and splits == 1 else 0,
        norm_width=min(power_of_two(weight.columns), 256 * config.warps) if spec.prologue.norm else 0,
        streams=regime.value <= config.rows,  # each weight is read once, and should not push x out of the cache
        wide=largest >= 2**31,
        is_sorted=regime is not Regime.GEMV1,
        strides=layout.tensor_sizes(weight),
    )
    return Stage(source, spec.outputs if splits == 1 else splits * weight.rows, tiles, config.rows, splits)


def _finish(spec: LinearSpec, splits: int, partials: torch.dtype, platform: Platform) -> Stage:
    chunk = min(512, power_of_two(spec.outputs))
    tiles = -(-spec.outputs // chunk)
    source = render(
        "finish",
        f"finish_{spec.weight.rows}x{splits}_{TYPE_NAMES[spec.dtype]}",
        platform,
        [spec],
        {"x": partials, **_epilogue_pointers(spec)},
        [],
        _warps(chunk, 4),
        spec=spec,
        activation=spec.activation and spec.activation.value,
        splits=splits,
        chunk=chunk,
        tiles=tiles,
    )
    return Stage(source, spec.outputs, tiles)


def _transform(spec: RowSpec, platform: Platform, integer: bool = False) -> tuple[Stage, ...]:
    """Return the stages of a row transform. With `integer`, the last gives int8 codes and their steps."""
    transform, width, rounding = spec.transform, spec.width, spec.transform.rounding
    group = rounding.group_size if rounding else 1
    is_ragged = group < width and group != power_of_two(group)  # such groups tile no tensor, so each has a program
    # A gather needs the results of all of a row's programs, and so do ragged groups.
    if (transform.hadamard and transform.permute) or (is_ragged and (transform.norm or transform.hadamard)):
        first = replace(spec, transform=replace(transform, permute=False, rounding=None))
        then = replace(spec, transform=RowTransform(permute=transform.permute, rounding=rounding))
        return *_transform(first, platform), *_transform(then, platform, integer)

    strides = [1 << bit for bit in range(min(transform.hadamard, width).bit_length() - 1)]
    chunk = power_of_two(width if transform.norm else min(width, max(1024, transform.hadamard, group)))
    chunk = power_of_two(group) if is_ragged else max(chunk, 16) if integer else chunk
    share = group if is_ragged else chunk
    tiles, out_width = -(-width // share), _padded(width) if integer else width
    pointers = {"x": spec.dtype}
    pointers |= {name: torch.float32 for name in ("gain", "shift") if getattr(transform, name)}
    pointers |= {"order": torch.int32} if transform.permute else {}
    steps = [
        transform.norm and transform.norm.value,
        transform.hadamard and "hadamard",
        transform.permute and "permute",
        rounding and f"round{rounding.bits}",
    ]
    source = render(
        "row",
        "_".join(["row", *(step for step in steps if step), str(width), TYPE_NAMES[spec.dtype]]),
        platform,
        [spec],
        pointers | ({"x_steps": torch.float32, "out": torch.int8} if integer else {"out": spec.dtype}),
        [],
        _warps(chunk, 8),
        spec=spec,
        strides=strides,
        chunk=chunk,
        share=share,
        tiles=tiles,
        groups=1 if is_ragged or group == width else chunk // group,
        least=LEAST,
        integer=integer,
        out_width=out_width,
        x_groups=_groups(width, transform),
    )
    return (Stage(source, out_width, tiles, steps=_groups(width, transform) if integer else 0),)


def _groups(width: int, transform: RowTransform) -> int:
    return -(-width // transform.rounding.group_size) if transform.rounding else 0


def _padded(width: int) -> int:
    """Round a row of int8 codes up to whole loads of 16 bytes."""
    return width + -width % 16


def _embedding(spec: EmbeddingSpec, platform: Platform) -> Stage:
    weight = layout.grouped(spec.weight)
    chunk = min(512, power_of_two(weight.columns))
    tiles = -(-weight.columns // chunk)
    source = render(
        "embedding",
        f"embedding_{_describe(weight)}_{TYPE_NAMES[spec.dtype]}",
        platform,
        [spec],
        {"x": torch.int64, **layout.tensor_types(weight), "out": spec.dtype},
        [],
        _warps(chunk, 4),
        **_weight_context(weight),
        spec=spec,
        chunk=chunk,
        tiles=tiles,
    )
    return Stage(source, weight.columns, tiles)


def _epilogue_pointers(spec: LinearSpec) -> dict[str, torch.dtype]:
    pointers = {"bias": torch.float32} if spec.bias else {}
    return pointers | ({"residual": spec.dtype} if spec.residual else {}) | {"out": spec.dtype}


def _weight_context(weight: GroupedEncoding) -> dict[str, object]:
    planes, has_table = layout.planes(weight.bits), isinstance(weight, TableEncoding)
    return {"weight": weight, "has_table": has_table, "planes": planes, "padded_rows": layout.padded_rows(weight)}


def _describe(weight: GroupedEncoding) -> str:
    return f"{weight.rows}x{weight.columns}_w{weight.bits}g{weight.group_size}"


def _warps(elements: int, each_thread: int) -> int:
    return max(1, min(16, elements // (32 * each_thread)))
