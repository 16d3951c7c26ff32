// What a generated kernel hands to the shared library: its spec as constants, and the code that reads its weight.
#pragma once
#include "simd.h"

namespace qc {

constexpr int TILE = 16;         // rows of a weight that lie side by side, one to a lane
constexpr int PANEL = 2 * TILE;  // rows of a weight that make one task
constexpr int LINE = 64;         // bytes: four for each row of a tile
constexpr int BATCH = 8;         // the most panels whose sums are finished together
constexpr int FEW = 4;           // rows that share a reading of the packed codes. Their number is rounded up to this
constexpr int SPAN = 64;         // the most columns in a span

enum class Zero : int { IMPLIED, INTEGER, FLOAT, OFFSET };
enum class Coding : int { PLAIN, TABLE, TRELLIS, FP8 };
enum class Scaling : int { FLOAT, INTEGER, E4M3, E8M0 };
enum class Norm : int { NONE, RMS, LAYER };
enum class Activation : int { NONE, SILU, GELU, GELU_TANH, RELU };

// How an error in a row of activations reaches a tile's outputs. Both are sums over the tile's rows.
struct TileGains {
  float noise;  // of each row's mean squared weight
  float drift;  // of the square of each row's mean weight
};

// What a span's product owes to its zero point: nothing, `scale * zero` for each activation, or an offset for each.
enum class Term { NONE, ZERO, OFFSET };

constexpr int CENTRED_BITS = 5, CENTRED_QUADS = 4;  // a `Dot` of these bits sums so many quads in 16 bits

// The room for a span's codes in its `Rounded`, and what that takes in all.
constexpr int code_bytes(int quads) { return quads <= 4 ? 16 : quads <= 8 ? 32 : SPAN; }
constexpr int rounded_bytes(int quads, bool centred) { return 8 + code_bytes(quads) + 8 * centred; }

// The two tiles of a panel.
struct Tiles {
  int first, second;
};

// A repacked weight. The fields are those of `Layout` in layout.py, which describes them.
struct Layout {
  int rows, columns, bits, level_bits, scale_bits, group_size;
  int quads, spans_per_group, spans_per_bundle, spans, bundles_per_block;
  int block_bytes, header_bytes, bundle_bytes, table_bytes, tile_bytes;
  Type type;
  Zero zero;
  Coding coding;
  Scaling scaling;
  bool rounds_levels;
  float level_unit, level_zero;

  constexpr int tiles() const { return (rows + TILE - 1) / TILE; }
  constexpr int panels() const { return (tiles() + 1) / 2; }
  constexpr int width() const { return 4 * quads; }
  constexpr int rounded_bytes(bool guarded) const { return qc::rounded_bytes(quads, centre(guarded)); }
  constexpr bool is_float() const { return bits > 8 || coding == Coding::FP8; }
  constexpr float implied_zero() const {
    if (coding == Coding::TABLE || is_float()) return 0;
    return (1 << level_bits) / 2 - (bits == 1 || coding == Coding::TRELLIS ? 0.5f : 0.0f);
  }
  constexpr bool has_whole_zeros() const {
    return coding == Coding::PLAIN && (zero == Zero::INTEGER || (zero == Zero::IMPLIED && bits > 1));
  }
  // Without HAS_DOT, products are summed in 16 bits for a while. Two things lengthen those sums where guard.h rounds.
  // A sum may start at minus the middle level times its activations, so that only the levels' distances from that
  // *centre* must fit. And the rounding may keep neighbours from all being large.
  constexpr int centre(bool guarded) const {
    const bool is_wide = coding == Coding::TABLE ? level_bits == 8 : bits == 6 && quads == 4 && zero == Zero::IMPLIED;
    return !HAS_DOT && guarded && is_wide ? 1 << (level_bits - 1) : 0;
  }
  constexpr bool limits_neighbours() const {
    if (HAS_DOT || centre(true)) return centre(true) == 128;
    return level_bits >= 4 && quads > 128 >> level_bits && (level_bits < 7 || coding == Coding::TRELLIS);
  }
  // The `Bits` of the `Dot` that sums its products.
  constexpr int dot_bits(bool guarded) const {
    return centre(guarded) ? CENTRED_BITS : level_bits - (guarded && limits_neighbours());
  }
  // Under SIGNED_CODES, levels of 8 bits have their top bit flipped, which takes this from each.
  constexpr int flip() const { return SIGNED_CODES && level_bits == 8 ? 128 : 0; }
  // The level that a `Dot` counts as zero.
  constexpr int origin(bool guarded) const { return centre(guarded) + flip(); }
  constexpr Term term(bool guarded) const {
    if (zero != Zero::IMPLIED) return zero == Zero::OFFSET ? Term::OFFSET : Term::ZERO;
    const float own = coding == Coding::TABLE ? level_zero : implied_zero();
    return origin(guarded) && own == origin(guarded) && !rounds_levels ? Term::NONE : Term::ZERO;
  }
  // A panel takes a tile from each half of the weight. So a gate meets its partner, and a thread reads two streams.
  constexpr int tile_of(int panel, int half) const { return min(panel + half * panels(), tiles() - 1); }
  constexpr Tiles tiles_of(int panel) const { return {panel, tile_of(panel, 1)}; }
  constexpr i64 tile_offset(i64 tile) const { return table_bytes + tile * tile_bytes; }
  constexpr i64 gains_offset(i64 tile) const { return tile_offset(tiles()) + tile * sizeof(TileGains); }
  constexpr i64 profile_offset() const { return gains_offset(2 * panels()); }
  constexpr i64 bytes() const { return profile_offset() + spans * sizeof(float); }

  constexpr int first_column(int span) const {
    return span / spans_per_group * group_size + span % spans_per_group * width();
  }
  constexpr int columns_in(int span) const {
    const int end = min(columns, (span / spans_per_group + 1) * group_size);
    return max(0, min(width(), end - first_column(span)));
  }

  // Offsets in a tile: of the units of a bundle's block, of the header of its first group, and of its codes.
  constexpr u32 block_offset(u32 bundle) const {
    return header_offset(bundle / bundles_per_block * bundles_per_block) - block_bytes;
  }
  constexpr u32 header_offset(u32 bundle) const {
    const u32 group_bytes = spans_per_bundle * header_bytes + spans_per_group * bundle_bytes;
    return units_before(bundle) + bundle / spans_per_group * group_bytes;
  }
  constexpr u32 codes_offset(u32 bundle) const {
    const u32 headers = (bundle / spans_per_group + 1) * spans_per_bundle;
    return units_before(bundle) + headers * header_bytes + bundle * bundle_bytes;
  }
  constexpr u32 units_before(u32 bundle) const {
    return block_bytes ? (bundle / bundles_per_block + 1) * block_bytes : 0;
  }
};

constexpr Layout with_rows(Layout layout, int rows) { return layout.rows = rows, layout; }

// Four columns' codes, a byte each, which start at bit `shift` of a line's bytes and may run on into the next line.
QC_INLINE U read_quad(const u8* line, int shift, int bits) {
  return byte_fields(load<U>(line), shift, bits, shift + bits > 8 ? load<U>(line + LINE) : U{});
}

// `Rounding` in qcompile/ir/rounding.py. A `top` of 0 rounds nothing.
struct Rounding {
  int top, group_size;
  float reach;

  constexpr bool is_fp8() const { return reach == 448; }
};

struct Transform {
  Norm norm;
  float eps;
  bool gain, shift;
  int hadamard;
  bool permute;
  Rounding rounding;
};

// The activations that meet one span: x = scale * codes, and `sum` is the sum of the codes, or of x under
// `Zero::OFFSET`. Those of a narrow span are cut short, to `Layout::rounded_bytes`. A centred layout's spans are
// narrow, and their codes are followed by the two starts of each CENTRED_QUADS quads' sums.
struct Rounded {
  float scale, sum;
  signed char codes[SPAN];

  QC_INLINE I starts(int quads, int index) const {
    return I{} + load<int>(codes + code_bytes(quads) + index / CENTRED_QUADS * 4);
  }

  QC_INLINE void finish(const Layout& layout, float step, U sums) {
    scale = step, sum = float(int(sum_lanes(sums)[0])) * (layout.zero == Zero::OFFSET ? step : 1);
  }
};

struct RoundedSpans {
  u8* first;
  int stride;  // in bytes

  QC_INLINE Rounded& operator[](i64 index) const { return *reinterpret_cast<Rounded*>(first + index * stride); }
  QC_INLINE RoundedSpans from(i64 index) const { return {first + index * stride, stride}; }
};

// An activation that was left out of its span's rounding, and is multiplied in float.
struct Outlier {
  float value;
  u32 row;
  u32 line;   // where its column's codes lie in a tile
  u32 shift;  // of its code in a row's four bytes of that line
  u32 place;  // SPAN times its span, plus its column in that span
};

// What rounding did to a row of activations.
struct RowError {
  float noise;  // the expected sum of its squared errors, each weighted by the weight's profile
  float drift;  // the square of the sum of its errors, which is large where many equal values round the same way
};

// Whether the product of many rows takes two rows and two quads at a time, as isa/neon_i8mm.h describes.
constexpr bool multiplies_blocks(int quads) { return HAS_BLOCKS && quads % 2 == 0; }

// A span of a panel, expanded for the integer product. `quads` runs of 2 * LINE bytes follow it.
struct Expanded {
  float scales[PANEL], zeros[PANEL];
};

// One span's share of an output, in two steps. Every integer path sums these in the same order, and so gives the same
// bits.
template <Term T> QC_INLINE F less_zero(F dot, F zero, const Rounded& x) {
  return T == Term::ZERO ? dot - zero * x.sum : dot;
}

template <Term T> QC_INLINE F add_span(F sum, F part, F scale, F zero, const Rounded& x) {
  return (T == Term::OFFSET ? sum - zero * x.sum : sum) + part * (scale * x.scale);
}

// Memory to ask for while the processor is busy with other things, a line of each of two tiles at a time.
struct Upcoming {
  const u8 *next, *end;
  i64 other;  // from the first tile to the second

  template <int Lines = 1> QC_INLINE void fetch() {
    if (next >= end) return;
    QC_UNROLL for (int line = 0; line < Lines; line++, next += LINE)
      __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + other, 0, 2);
  }
};

// How much further ahead than usual a thread asks for its weights. It gains the lead in a prologue. If it used that up
// at once, the memory would fall idle while it caught up. So the lead shrinks by a little for each span.
struct Lead {
  i64 bytes, step;

  QC_INLINE void shrink(int spans) { bytes = max<i64>(0, bytes - spans * step); }
};

struct Matrix {
  float* data;
  i64 stride;

  float* operator[](i64 row) const { return data + row * stride; }
};

// The rows of a matrix, or those that start at `offsets` in it.
struct Picked {
  Matrix matrix;
  const i64* offsets;

  Picked(Matrix matrix = {}, const i64* offsets = nullptr) : matrix(matrix), offsets(offsets) {}
  float* operator[](i64 row) const { return offsets ? matrix.data + offsets[row] : matrix[row]; }
};

// The sums of some rows for one panel, or of one row for some panels, with PANEL floats for each.
struct Sums {
  float* data;
  int row, rows, panel, panels;
};

struct Epilogue {
  bool bias;
  Activation activation;
  bool gated, residual, residual_first;
};

// `Patches` in qcompile/ir/patches.py, always with three axes. A kernel that is no convolution has no `channels`.
struct Patches {
  int channels, axes;  // the picture has only the last `axes`
  int kernel[3], stride[3], dilation[3], before[3], after[3];

  // How many patches fit along an axis of this size.
  constexpr i64 positions(int axis, i64 size) const {
    const i64 room = size + before[axis] + after[axis] - i64(kernel[axis] - 1) * dilation[axis];
    return room > 0 ? (room - 1) / stride[axis] + 1 : 0;
  }
};

struct Kernel {
  Layout layout;
  Transform prologue;
  bool rounds;  // whether activations are rounded to int8
  Epilogue epilogue;
  Patches patches;
  int product;  // the number of a linear's `ProductKind`
  // A panel times a few rows [row][span] of `Rounded`, to PANEL sums for each, which lie BATCH runs apart.
  void (*multiply_rounded)(const u8* weight, Tiles panel, u8* rows, int count, float* sums, Lead lead);
  // A panel times one row of padded floats.
  void (*multiply_floats)(const u8* weight, Tiles panel, const float* row, float* sums);
  // Some spans of a tile, to its half of a panel of `Expanded` spans, or else of floats [column][PANEL].
  void (*expand)(const u8* weight, int tile, int first_span, int end_span, void* panel, int half);
  // Only a kernel whose rounding is guarded has these two. The first adds to a panel's sums [row][PANEL], which start
  // at `first_row`. The second lists the runs of PANEL sums whose error is too large, and gives their number.
  void (*add_outliers)(const u8* weight, Tiles panel, const Outlier* x, const Outlier* end, int first_row, float* sums);
  int (*check)(const u8* weight, const float* bias, const RowError* errors, const Sums& sums, int* failed);
  void (*finish)(const float* bias, const Matrix& residual, const Picked& y, const Sums& sums);
};

}  // namespace qc
