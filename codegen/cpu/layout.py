"""How the CPU kernels lay a weight out. It depends on the format alone, and is the same for every instruction set.

Sixteen rows form a *tile*, and each of them is one lane of a vector, so that no sum crosses lanes. A tile is made of
64-byte *lines*, with four bytes for each row. Four columns form a *quad*, the operand of one int8 dot product: column
`j` of a quad lives in byte `j` of its row's four. Successive quads take successive bits of that byte, and run on into
the next line, so codes of any width lie densely and come out with a shift and a mask.

A group is cut into equal *spans* of up to 64 columns, and activations are rounded once a span. A *bundle* is one span,
or as many small ones as fill whole lines. Each group's *header*, 16 scales and 16 zeros, stands before its codes.

After the last tile come float32s that tell native/guard.h how much of the activations' rounding error reaches the
outputs: each tile's two *gains*, and then the *profile*: each span's mean squared weight over the whole weight's.
"""

from dataclasses import dataclass
from functools import cache

import torch

from qcompile.codegen.spec import FloatFormat, Format
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, TableEncoding, Zero

ENCODINGS = (IntEncoding, TableEncoding)
"""The encodings that native/repack.h lays out and native/weight.h decodes. Others run on the reference kernel."""

TILE = 16
LINE = 64
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
"""In the order of `Type` in native/simd.h."""


@dataclass(frozen=True)
class Layout:
    """The sizes of one repacked weight. It mirrors `Layout` in native/kernel.h, field for field."""

    rows: int
    columns: int
    bits: int  # 16 or 32 for a float weight, which has no headers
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

    @property
    def nbytes(self) -> int:
        gains = 16 * _ceil_div(self.rows, 2 * TILE)  # for an even number of tiles
        return self.table_bytes + _ceil_div(self.rows, TILE) * self.tile_bytes + gains + 4 * self.spans

    @property
    def stride(self) -> int:
        """The bytes from one expert's weight to the next."""
        return _ceil_div(self.nbytes, LINE) * LINE


@cache
def layout_of(weight: Format) -> Layout:
    """Choose the smallest layout, counting a few bytes extra for each span, since scaling it takes time."""
    # With 7 or 8 bits the activations' rounding is the larger error, so it is done in shorter runs.
    most = 8 if isinstance(weight, GroupedEncoding) and weight.bits >= 7 else 16
    group_size = weight.group_size if isinstance(weight, GroupedEncoding) else weight.columns
    whole = _ceil_div(group_size, 4)
    options = [_layout(weight, quads, 1) for quads in range(most // 2, most + 1) if quads < whole]
    if whole <= (most if most == 16 else 12):
        bundles = (1,) if isinstance(weight, FloatFormat) else (1, 2, 4, 8)
        options += [_layout(weight, whole, bundle) for bundle in bundles if whole * bundle <= 20]
    return min(options, key=lambda layout: layout.tile_bytes + 16 * layout.spans)


def _layout(weight: Format, quads: int, spans_per_bundle: int) -> Layout:
    if isinstance(weight, FloatFormat):
        bits, group_size, dtype, zero = 8 * weight.dtype.itemsize, weight.columns, weight.dtype, Zero.IMPLIED
        header_bytes = table_bytes = 0
    else:
        assert isinstance(weight, GroupedEncoding)
        bits, group_size, dtype, zero = weight.bits, weight.group_size, weight.scale_dtype, weight.zero
        zero_bytes = {Zero.IMPLIED: 0, Zero.INTEGER: 1, Zero.FLOAT: dtype.itemsize}[zero]
        header_bytes = TILE * (dtype.itemsize + zero_bytes)
        table_bytes = max(LINE, 4 * 2**bits) if isinstance(weight, TableEncoding) else 0
    spans_per_group = _ceil_div(group_size, 4 * quads)
    whole_groups, rest = divmod(weight.columns, group_size)
    bundles = _ceil_div(whole_groups * spans_per_group + _ceil_div(rest, 4 * quads), spans_per_bundle)
    spans = bundles * spans_per_bundle
    bundle_bytes = LINE * _ceil_div(spans_per_bundle * quads * bits, 8)
    tile_bytes = _ceil_div(spans, spans_per_group) * header_bytes + bundles * bundle_bytes
    shape = (weight.rows, weight.columns, bits, group_size, quads, spans_per_group, spans_per_bundle, spans)
    return Layout(*shape, header_bytes, bundle_bytes, table_bytes, tile_bytes, dtype, zero)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
