"""How a linear's work is cut up, from a model of what it costs. No choice here changes the bits of a result."""

from dataclasses import dataclass

from qcompile.codegen.cpu.layout import TILE, Layout, layout_of
from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.spec import LinearSpec

_PANEL = 2 * TILE
_DIRECT_ROWS = 2


@dataclass(frozen=True)
class Tiling:
    """The block sizes of one linear. It mirrors `Tiling` in native/linear.h."""

    direct_rows: int  # up to this many rows each read the packed codes; more share an expanded copy of a chunk
    block_rows: int  # rows that share one expansion: a multiple of STRIP in native/gemm.h
    chunk_spans: int  # spans that are expanded at a time


def modelled_tiling(spec: LinearSpec, l1_bytes: int, l2_bytes: int) -> Tiling:
    """Size an expanded chunk to a third of L1 or 16 KB, and a block of rows to L2. A cache size of 0 is unknown."""
    layout, rounds = layout_of(spec.weight), rounds_activations(spec)
    row_bytes = layout.spans * (4 * layout.quads + 8 if rounds else 16 * layout.quads)
    # The step runs 128 rows at a time. Expanding twice for them pays only if that keeps the rows from coming from L3.
    fitting = 0.75 * (l2_bytes or 512 << 10) / row_bytes
    block_rows = 64 if 64 <= fitting < 128 else 128
    return Tiling(_DIRECT_ROWS, block_rows, _chunk_spans(layout, rounds, max(l1_bytes // 3, 16 << 10)))


def alternatives(spec: LinearSpec) -> dict[str, list[int]]:
    """The values that the tuner tries for each field."""
    layout, rounds = layout_of(spec.weight), rounds_activations(spec)
    return {
        "direct_rows": [1, 2, 3, 4],
        "block_rows": [32, 64, 128, 256],
        "chunk_spans": sorted({_chunk_spans(layout, rounds, size << 10) for size in (4, 8, 16, 32, 128)}),
    }


def _chunk_spans(layout: Layout, rounds: bool, size: int) -> int:
    span_bytes = _PANEL * (4 * layout.quads + 8 if rounds else 16 * layout.quads)
    bundles = layout.spans // layout.spans_per_bundle
    chunks = max(1, round(layout.spans * span_bytes / size))
    return -(-bundles // chunks) * layout.spans_per_bundle
