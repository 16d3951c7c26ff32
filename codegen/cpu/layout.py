"""How the CPU kernels lay a weight out. It depends on the format alone, and is the same for every instruction set.

Sixteen rows form a *tile*, and each of them is one lane of a vector, so that no sum crosses lanes. A tile is made of
64-byte *lines*, with four bytes for each row. Four columns form a *quad*, the operand of one int8 dot product: column
`j` of a quad lives in byte `j` of its row's four. Successive quads take successive bits of that byte, and run on into
the next line, so codes of any width lie densely and come out with a shift and a mask.

A group is cut into equal *spans* of up to 64 columns, and activations are rounded once a span. A *bundle* is one span,
or as many small ones as fill whole lines. Each group's *header*, 16 scales and 16 zeros, stands before its codes.

A trellis takes the same room, but the bits of each *run* of eight quads lie as native/trellis.h describes.

After the last tile come float32s that tell native/guard.h how much of the activations' rounding error reaches the
outputs: each tile's two *gains*, and then the *profile*: each span's mean squared weight over the whole weight's.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import torch

from qcompile.codegen.spec import FloatFormat, Format
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, TableEncoding, TrellisEncoding, Zero

ENCODINGS = (IntEncoding, TableEncoding, TrellisEncoding)
"""The encodings that native/repack.h lays out and native/weight.h decodes. Others run on the reference kernel."""

TILE = 16
LINE = 64
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
"""In the order of `Type` in native/simd.h."""

RUN = 32
"""The columns of a trellis that are decoded together."""


class Coding(Enum):
    """How a code becomes its level."""

    PLAIN = auto()
    TABLE = auto()
    TRELLIS = auto()


@dataclass(frozen=True)
class Layout:
    """The sizes of one repacked weight. It mirrors `Layout` in native/kernel.h, field for field."""

    rows: int
    columns: int
    bits: int  # 16 or 32 for a float weight, which has no headers
    level_bits: int  # of the integers that meet the activations
    group_size: int
    quads: int  # in a span
    spans_per_group: int
    spans_per_bundle: int  # at most one of these two is above 1
    spans: int  # in a row
    header_bytes: int
    bundle_bytes: int
    table_bytes: int  # of the table of levels, which stands before the first tile
    tile_bytes: int
    dtype: torch.dtype  # of the scales, or of a float weight
    zero: Zero
    coding: Coding

    @property
    def nbytes(self) -> int:
        gains = 16 * _ceil_div(self.rows, 2 * TILE)  # for an even number of tiles
        return self.table_bytes + _ceil_div(self.rows, TILE) * self.tile_bytes + gains + 4 * self.spans

    @property
    def stride(self) -> int:
        """The bytes from one expert's weight to the next."""
        return _ceil_div(self.nbytes, LINE) * LINE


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
    # With 7 or 8 bits the activations' rounding is the larger error, so it is done in shorter runs.
    most = 8 if isinstance(weight, GroupedEncoding) and weight.bits >= 7 else 16
    group_size = weight.group_size if isinstance(weight, GroupedEncoding) else weight.columns
    whole = _ceil_div(group_size, 4)
    options = [_layout(weight, quads, 1) for quads in range(most // 2, most + 1) if quads < whole]
    if whole <= (most if most == 16 else 12):
        bundles = (1,) if isinstance(weight, FloatFormat) else (1, 2, 4, 8)
        options += [_layout(weight, whole, bundle) for bundle in bundles if whole * bundle <= 20]
    return min(options, key=_cost)


def _cost(layout: Layout) -> int:
    return layout.tile_bytes + 16 * layout.spans


def _layout(weight: Format, quads: int, spans_per_bundle: int) -> Layout:
    if isinstance(weight, FloatFormat):
        bits, group_size, dtype, zero = 8 * weight.dtype.itemsize, weight.columns, weight.dtype, Zero.IMPLIED
        header_bytes = 0
    else:
        assert isinstance(weight, GroupedEncoding)
        bits, group_size, dtype, zero = weight.bits, weight.group_size, weight.scale_dtype, weight.zero
        zero_bytes = {Zero.IMPLIED: 0, Zero.INTEGER: 1, Zero.FLOAT: dtype.itemsize}[zero]
        header_bytes = TILE * (dtype.itemsize + zero_bytes)
    coding, level_bits, table_bytes = Coding.PLAIN, bits, 0
    if isinstance(weight, TableEncoding):
        coding, table_bytes = Coding.TABLE, max(LINE, 4 * 2**bits)
    elif isinstance(weight, TrellisEncoding):
        coding, level_bits, table_bytes = Coding.TRELLIS, weight.level_bits, 6 * LINE
    spans_per_group = _ceil_div(group_size, 4 * quads)
    whole_groups, rest = divmod(weight.columns, group_size)
    bundles = _ceil_div(whole_groups * spans_per_group + _ceil_div(rest, 4 * quads), spans_per_bundle)
    spans = bundles * spans_per_bundle
    bundle_bytes = LINE * _ceil_div(spans_per_bundle * quads * bits, 8)
    tile_bytes = _ceil_div(spans, spans_per_group) * header_bytes + bundles * bundle_bytes
    shape = (weight.rows, weight.columns, bits, level_bits, group_size, quads, spans_per_group, spans_per_bundle, spans)
    return Layout(*shape, header_bytes, bundle_bytes, table_bytes, tile_bytes, dtype, zero, coding)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
