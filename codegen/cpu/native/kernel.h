// What a generated kernel hands to the shared library: its spec as constants, and the code that reads its weight.
#pragma once
#include "simd.h"

namespace qc {

constexpr int TILE = 16;         // rows of a weight that lie side by side, one to a lane
constexpr int PANEL = 2 * TILE;  // rows of a weight that make one task
constexpr int LINE = 64;         // bytes: four for each row of a tile
constexpr int SPAN = 64;         // the most columns in a span

enum class Zero : int { IMPLIED, INTEGER, FLOAT };
enum class Norm : int { NONE, RMS, LAYER };
enum class Activation : int { NONE, SILU, GELU, GELU_TANH, RELU };

// A repacked weight. The fields are those of `Layout` in layout.py, which describes them.
struct Layout {
  int rows, columns, bits, group_size;
  int quads, spans_per_group, spans_per_bundle, spans;
  int header_bytes, bundle_bytes, table_bytes, tile_bytes;
  Type type;
  Zero zero;

  constexpr int tiles() const { return (rows + TILE - 1) / TILE; }
  constexpr int width() const { return 4 * quads; }
  constexpr i64 tile_offset(i64 tile) const { return table_bytes + tile * tile_bytes; }

  constexpr int first_column(int span) const {
    return span / spans_per_group * group_size + span % spans_per_group * width();
  }
  constexpr int columns_in(int span) const {
    const int end = min(columns, (span / spans_per_group + 1) * group_size);
    return max(0, min(width(), end - first_column(span)));
  }

  // Offsets in a tile: of the header of a bundle's first group, and of the bundle's codes.
  constexpr u32 header_offset(u32 bundle) const {
    return bundle / spans_per_group * (spans_per_bundle * header_bytes + spans_per_group * bundle_bytes);
  }
  constexpr u32 codes_offset(u32 bundle) const {
    return (bundle / spans_per_group + 1) * spans_per_bundle * header_bytes + bundle * bundle_bytes;
  }
};

// `Rounding` in qcompile/ir/rounding.py. A `top` of 0 rounds nothing.
struct Rounding {
  int top, group_size;
  float reach;
};

struct Transform {
  Norm norm;
  float eps;
  bool gain, shift;
  int hadamard;
  bool permute;
  Rounding rounding;
};

// The activations that meet one span: x = scale * codes, and `sum` is the sum of the codes.
struct Rounded {
  signed char codes[SPAN];
  float scale, sum;
};

// A span of a panel, expanded for the integer product. `quads` runs of 2 * LINE bytes follow it.
struct Expanded {
  float scales[PANEL], zeros[PANEL];
};

// One span's share of an output. Every integer path sums these in the same order, and so gives the same bits.
QC_INLINE F add_span(F sum, I dot, F scale, F zero, const Rounded& x) {
  return sum + (to_float(dot) - zero * x.sum) * (scale * x.scale);
}

// Memory to ask for while the processor is busy with other things, a line of each of two tiles at a time.
struct Upcoming {
  const u8 *next, *end;
  i64 other;  // from the first tile to the second

  QC_INLINE void fetch() {
    if (next >= end) return;
    __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + other, 0, 2);
    next += LINE;
  }
};

struct Kernel {
  Layout layout;
  Transform prologue;
  bool rounds;  // whether activations are rounded to int8
  bool bias;
  Activation activation;
  bool gated, residual;
  // Two tiles times one row, to PANEL sums. The row is one `Rounded` a span, `stride` apart, or else padded floats.
  void (*multiply)(const u8* weight, const int* tiles, const void* row, int stride, float* sums);
  // Some spans of a tile, to its half of a panel of `Expanded` spans, or else of floats [column][PANEL].
  void (*expand)(const u8* weight, int tile, int first_span, int end_span, void* panel, int half);
};

}  // namespace qc
