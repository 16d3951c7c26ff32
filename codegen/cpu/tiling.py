"""How a linear's work is cut up, from a model of what it costs. No choice here changes the bits of a result."""

from dataclasses import dataclass

from qcompile.codegen.cpu.layout import TILE, Layout, layout_of
from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.spec import LinearSpec

_PANEL = 2 * TILE
_STRIP = 8  # a multiple of STRIP in native/gemm.h, for every instruction set
_L1_BYTES = 32 << 10  # the least that current cores have
_L2_BYTES = 512 << 10


@dataclass(frozen=True)
class Tiling:
    """Field for field, `Tiling` in native/linear.h."""

    direct_rows: int  # up to this many rows each read the packed codes; more share an expanded copy of a chunk
    block_rows: int  # rows that share one expansion
    chunk_spans: int  # spans that are expanded at a time


def modelled_tiling(spec: LinearSpec) -> Tiling:
    """An expanded chunk takes half of L1, and a block of rows is as tall as L2 holds, within bounds."""
    layout, rounds = layout_of(spec.weight), rounds_activations(spec)
    row_bytes = layout.spans * (72 if rounds else 16 * layout.quads)
    # Below 64 rows, expanding again for each block costs more than reading the rows from L3.
    block_rows = min(max(_L2_BYTES // row_bytes // _STRIP * _STRIP, 64), 256)
    return Tiling(2, block_rows, _chunk_spans(layout, rounds, _L1_BYTES // 2))


def candidate_tilings(spec: LinearSpec) -> list[Tiling]:
    """What the tuner tries."""
    layout, rounds = layout_of(spec.weight), rounds_activations(spec)
    # The two float paths sum in different orders, so the point at which one gives way to the other stays put.
    direct = (1, 2, 3, 4) if rounds else (modelled_tiling(spec).direct_rows,)
    chunks = sorted({_chunk_spans(layout, rounds, size << 10) for size in (4, 8, 16, 32, 128)})
    return [Tiling(rows, block, chunk) for rows in direct for block in (32, 64, 128, 256, 512) for chunk in chunks]


def _chunk_spans(layout: Layout, rounds: bool, size: int) -> int:
    span_bytes = _PANEL * (4 * layout.quads + 8 if rounds else 16 * layout.quads)
    bundles = layout.spans // layout.spans_per_bundle
    chunks = max(1, round(layout.spans * span_bytes / size))
    return -(-bundles // chunks) * layout.spans_per_bundle
