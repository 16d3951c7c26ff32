"""How a linear's work is cut up, from a model of what it costs. No choice here changes the bits of a result."""

from dataclasses import dataclass

from qcompile.codegen.cpu.layout import TILE, Coding, Layout, layout_of
from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.spec import LinearSpec

_PANEL = 2 * TILE


@dataclass(frozen=True)
class Tiling:
    """The block sizes of one linear. It mirrors `Tiling` in native/linear.h."""

    direct_rows: int  # up to this many rows read the packed codes; more share an expanded copy of a chunk
    block_rows: int  # rows that share one expansion: a multiple of 24, and so of STRIP in native/gemm.h
    chunk_spans: int  # spans that are expanded at a time


def modelled_tiling(spec: LinearSpec, l1_bytes: int, l2_bytes: int) -> Tiling:
    """Size an expanded chunk to a third of L1 or 16 KB, and a block of rows to L2. A cache size of 0 is unknown."""
    layout, rounds = layout_of(spec.weight), rounds_activations(spec)
    row_bytes = layout.spans * (4 * layout.quads + 8 if rounds else 16 * layout.quads)
    # A smaller block needs more expansions, which pay only if they keep the rows from coming from L3.
    fitting = 0.75 * (l2_bytes or 512 << 10) / row_bytes
    block_rows = 72 if 64 <= fitting < 128 else 144
    # Four rounded rows share one unpacking. A second costs less than an expansion only with a shift and a mask.
    direct_rows = 2 if not rounds else 8 if layout.coding is Coding.PLAIN and layout.bits in (1, 2, 4, 8) else 4
    return Tiling(direct_rows, block_rows, _chunk_spans(layout, rounds, max(l1_bytes // 3, 16 << 10)))


def alternatives(spec: LinearSpec) -> dict[str, list[int]]:
    """The values that the tuner tries for each field."""
    layout, rounds = layout_of(spec.weight), rounds_activations(spec)
    return {
        "direct_rows": [1, 2, 4, 8, 12],
        "block_rows": [48, 72, 144, 264],
        "chunk_spans": sorted({_chunk_spans(layout, rounds, size << 10) for size in (4, 8, 16, 32, 128)}),
    }


def _chunk_spans(layout: Layout, rounds: bool, size: int) -> int:
    span_bytes = _PANEL * (4 * layout.quads + 8 if rounds else 16 * layout.quads)
    bundles = layout.spans // layout.spans_per_bundle
    chunks = max(1, round(layout.spans * span_bytes / size))
    return -(-bundles // chunks) * layout.spans_per_bundle
