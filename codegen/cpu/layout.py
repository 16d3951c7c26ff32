"""How the CPU kernels lay a weight out. It depends on the format alone, and is the same for every instruction set.

Sixteen rows form a *tile*, and each of them is one lane of a vector, so that no sum crosses lanes. A tile is made of
64-byte *lines*, with four bytes for each row. Four columns form a *quad*, the operand of one int8 dot product: column
`j` of a quad lives in byte `j` of its row's four. Successive quads take successive bits of that byte, and run on into
the next line, so codes of any width lie densely and come out with a shift and a mask.

A group is cut into equal *spans* of up to 64 columns, and activations are rounded once a span. A *bundle* is one span,
or as many small ones as fill whole lines. Each group's *header*, 16 scales and 16 zeros, stands before its codes.

Where scales are codes too, a header has a byte for each, and the units of a *block* of groups stand before its first
header. native/scales.h reads both.

A trellis takes the same room, but the bits of each *run* of eight quads lie as native/trellis.h describes. Floats, FP8
among them, lie a column at a time.

After the last tile come float32s that tell native/guard.h how much of the activations' rounding error reaches the
outputs: each tile's two *gains*, and then the *profile*: each span's mean squared weight over the whole weight's.
"""

import struct
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import torch

from qcompile.codegen.cpu.byte_levels import ByteLevels, byte_levels
from qcompile.codegen.spec import FloatFormat, Format
from qcompile.ir.encodings import (
    BlockEncoding,
    Fp8Encoding,
    GroupedEncoding,
    IntEncoding,
    Iq4Encoding,
    KQuantEncoding,
    LookupEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    TableEncoding,
    TrellisEncoding,
    Zero,
)
from qcompile.ir.encodings.levels import Table

TILE = 16
LINE = 64
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
"""In the order of `Type` in native/isa/shared/vectors.h."""

RUN = 32
"""The columns of a trellis that are decoded together."""


class Coding(Enum):
    """How a code becomes its level."""

    PLAIN = auto()
    TABLE = auto()
    TRELLIS = auto()
    FP8 = auto()


class Scaling(Enum):
    """What a header holds as a group's scale. All but the first are codes, in the units of a block if there are any."""

    FLOAT = auto()
    INTEGER = auto()
    E4M3 = auto()
    E8M0 = auto()


_FRAGMENTS: dict[type[GroupedEncoding], tuple[Coding, Scaling]] = {
    IntEncoding: (Coding.PLAIN, Scaling.FLOAT),
    TableEncoding: (Coding.TABLE, Scaling.FLOAT),
    TrellisEncoding: (Coding.TRELLIS, Scaling.FLOAT),
    Fp8Encoding: (Coding.FP8, Scaling.FLOAT),
    Nvfp4Encoding: (Coding.TABLE, Scaling.E4M3),
    Mxfp4Encoding: (Coding.TABLE, Scaling.E8M0),
    KQuantEncoding: (Coding.PLAIN, Scaling.INTEGER),
    Iq4Encoding: (Coding.TABLE, Scaling.INTEGER),
}
ENCODINGS = tuple(_FRAGMENTS)
"""The encodings that native/repack.h lays out and native/weight.h decodes. Others run on the reference kernel."""


@dataclass(frozen=True)
class Layout:
    """The sizes of one repacked weight. It mirrors `Layout` in native/kernel.h, field for field."""

    rows: int
    columns: int
    bits: int  # 16 or 32 for a float weight, which has no headers
    level_bits: int  # of the integers that meet the activations, or 0 if the levels have no such form
    scale_bits: int  # of a scale that is a code, or 0
    group_size: int
    quads: int  # in a span
    spans_per_group: int
    spans_per_bundle: int  # at most one of these two is above 1
    spans: int  # in a row
    bundles_per_block: int
    block_bytes: int  # of what stands before a block's first header
    header_bytes: int
    bundle_bytes: int
    table_bytes: int  # of the table of levels, which stands before the first tile
    tile_bytes: int
    dtype: torch.dtype  # of the scales or their units, or of a float weight
    zero: Zero
    coding: Coding
    scaling: Scaling
    rounds_levels: bool  # whether a table's bytes only come near its levels. Each row is then one block
    level_unit: float  # those of `ByteLevels`
    level_zero: float

    @property
    def nbytes(self) -> int:
        gains = 16 * _ceil_div(self.rows, 2 * TILE)  # for an even number of tiles
        return self.table_bytes + _ceil_div(self.rows, TILE) * self.tile_bytes + gains + 4 * self.spans

    @property
    def stride(self) -> int:
        """The bytes from one expert's weight to the next."""
        return _ceil_div(self.nbytes, LINE) * LINE

    def native(self) -> bytes:
        """The C++ struct."""
        *numbers, dtype, zero, coding, scaling, rounds_levels, unit, level_zero = vars(self).values()
        kinds = list(FLOAT_TYPES).index(dtype), list(Zero).index(zero), coding.value - 1, scaling.value - 1
        return struct.pack(f"{len(numbers) + len(kinds)}i?2f", *numbers, *kinds, rounds_levels, unit, level_zero)


def is_widened(weight: Format) -> bool:
    """Whether it is a trellis whose groups end inside a run. Such a weight is held as its levels, in more bits."""
    return isinstance(weight, TrellisEncoding) and weight.groups > 1 and weight.group_size % RUN != 0


@cache
def layout_of(weight: Format) -> Layout:
    """Choose the smallest layout, counting a few bytes extra for each span, since scaling it takes time."""
    if isinstance(weight, TrellisEncoding):
        if is_widened(weight):
            return layout_of(weight.widened)
        has_long_spans = weight.groups == 1 or weight.group_size % (2 * RUN) == 0
        options = [_layout(weight, quads, 1) for quads in ((8, 16) if has_long_spans else (8,))]
        return min(options, key=_cost)
    if isinstance(weight, BlockEncoding):  # its groups have at most 32 columns
        return _layout(weight, _ceil_div(weight.group_size, 4), 2 if weight.group_size == 16 else 1)
    # With 7 or 8 bits the activations' rounding is the larger error, so it is done in shorter runs. A table's wide
    # bytes are centred (see native/kernel.h), which has room for spans of only 8 quads.
    is_wide_table = (levels := _byte_levels(weight)) is not None and max(levels.values) >= 128
    most = 8 if is_wide_table or (isinstance(weight, GroupedEncoding) and weight.bits >= 7) else 16
    group_size = weight.group_size if isinstance(weight, GroupedEncoding) else weight.columns
    whole = _ceil_div(group_size, 4)
    options = [_layout(weight, quads, 1) for quads in range(most // 2, most + 1) if quads < whole]
    if whole <= (most if most == 16 or is_wide_table else 12):
        bundles = (1,) if isinstance(weight, FloatFormat) else (1, 2, 4, 8)
        options += [_layout(weight, whole, bundle) for bundle in bundles if whole * bundle <= 20]
    return min(options, key=_cost)


def _cost(layout: Layout) -> int:
    return layout.tile_bytes + 16 * layout.spans


def _layout(weight: Format, quads: int, spans_per_bundle: int) -> Layout:
    if isinstance(weight, FloatFormat):
        bits, group_size, dtype, zero = 8 * weight.dtype.itemsize, weight.columns, weight.dtype, Zero.IMPLIED
        coding, scaling, header_bytes = Coding.PLAIN, Scaling.FLOAT, 0
    else:
        assert isinstance(weight, GroupedEncoding)
        bits, group_size, dtype, zero = weight.bits, weight.group_size, weight.scale_dtype, weight.zero
        coding, scaling = _FRAGMENTS[type(weight)]
        header_bytes = TILE * (dtype.itemsize + {Zero.IMPLIED: 0, Zero.INTEGER: 1}.get(zero, dtype.itemsize))
    spans_per_group = _ceil_div(group_size, 4 * quads)
    whole_groups, rest = divmod(weight.columns, group_size)
    bundles = _ceil_div(whole_groups * spans_per_group + _ceil_div(rest, 4 * quads), spans_per_bundle)
    spans = bundles * spans_per_bundle

    levels = _byte_levels(weight)
    rounds_levels = levels is not None and not levels.is_exact
    scale_bits, bundles_per_block, block_bytes = 0, bundles, LINE * rounds_levels
    if isinstance(weight, BlockEncoding):
        fields, scale_bits = 2 if zero is Zero.OFFSET else 1, weight.scale_bits
        header_bytes = TILE * _ceil_div(fields * scale_bits, 8)
        if weight.block:
            bundles_per_block = bundles * weight.block // weight.columns
            block_bytes = TILE * fields * dtype.itemsize

    level_bits = bits if coding is Coding.PLAIN and bits <= 8 else max(levels.values).bit_length() if levels else 0
    table_bytes = len(table_of(weight))
    if isinstance(weight, TrellisEncoding):
        level_bits, table_bytes = weight.level_bits, 6 * LINE
    bundle_bytes = LINE * _ceil_div(spans_per_bundle * quads * bits, 8)
    tile_bytes = _ceil_div(spans, spans_per_group) * header_bytes + bundles * bundle_bytes
    tile_bytes += bundles // bundles_per_block * block_bytes
    return Layout(
        *(weight.rows, weight.columns, bits, level_bits, scale_bits, group_size),
        *(quads, spans_per_group, spans_per_bundle, spans, bundles_per_block),
        *(block_bytes, header_bytes, bundle_bytes, table_bytes, tile_bytes),
        *(dtype, zero, coding, scaling, rounds_levels),
        *((levels.unit, float(levels.zero)) if levels else (1.0, 0.0)),
    )


def _levels(weight: Format) -> Table:
    return weight.levels if isinstance(weight, LookupEncoding) and _FRAGMENTS[type(weight)][0] is Coding.TABLE else ()


def _byte_levels(weight: Format) -> ByteLevels | None:
    return byte_levels(levels) if (levels := _levels(weight)) else None


def table_of(weight: Format) -> bytes:
    """A table's levels in float32, and then any `ByteLevels`, four times over. Each part fills whole lines."""
    levels, in_bytes = _levels(weight), _byte_levels(weight)
    floats = struct.pack(f"{len(levels)}f", *levels).ljust(LINE, b"\0") if levels else b""
    return floats + (4 * bytes(in_bytes.values).ljust(16, b"\0") if in_bytes else b"")


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
