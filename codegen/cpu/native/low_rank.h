// An adapter beside a linear: sums += up (down x + offsets). ../low_rank.py lays it out.
//
// Both factors are made of *patches* of TILE outputs by a few inputs, in float32 or in 8 bits. No sum's order depends
// on the number of rows or of threads.
#pragma once
#include "rows.h"

namespace qc {

// `Width` inputs as they are. Their patch is [input][output].
template <int Width> struct Exact {
  static constexpr int PATCH_BYTES = Width * TILE * sizeof(float);
  float values[Width];

  QC_INLINE void take(const float* x, int count) {
    QC_UNROLL for (int i = 0; i < Width; i += LANES) store(values + i, load_some(x + i, count - i));
  }

  QC_INLINE void add_product(const u8* patch, float* sums) const {
    QC_UNROLL for (int lane = 0; lane < TILE; lane += LANES) {
      F turns[4] = {};
      QC_LOOP for (int first = 0; first < Width; first += 4)
        QC_UNROLL for (int i = first; i < first + 4; i++)
          turns[i - first] += load<F>(patch + (i * TILE + lane) * sizeof(float)) * values[i];
      store(sums + lane, load<F>(sums + lane) + ((turns[0] + turns[1]) + (turns[2] + turns[3])));
    }
  }
};

// `Width` inputs as scale * (128 * high + low), which has bits enough for outliers and so needs no guard. Their patch
// has a bfloat16 scale for each output, and then codes [quad][output][4], which are 128 more than the weights.
template <int Width> struct Digits {
  static constexpr int PATCH_BYTES = TILE * 2 + Width * TILE;
  signed char high[Width], low[Width];
  float scale;
  int excess;  // what that 128 adds to a product, unless flipping the top bit has taken it out

  QC_INLINE void take(const float* x, int count) {
    F values[Width / LANES];
    I top = I(splat(1e-30f)), sum = {};  // magnitudes are compared as integers, among which NaN is the largest
    QC_UNROLL for (int v = 0; v < Width / LANES; v++)
      top = larger(top, I(magnitude(values[v] = load_some(x + v * LANES, count - v * LANES))));
    const float largest = F(max_lanes(top))[0], inverse = 8191 / largest;
    QC_UNROLL for (int v = 0; v < Width / LANES; v++) {
      const I codes = nearest(values[v] * inverse, -8191, 8191), upper = (codes + 64) >> 7;
      store_low_bytes(high + v * LANES, upper), store_low_bytes(low + v * LANES, codes - upper * 128);
      sum += codes;
    }
    scale = largest * (1.0f / 8191) + (largest - largest), excess = SIGNED_CODES ? 0 : 128 * sum_lanes(sum)[0];
  }

  QC_INLINE void add_product(const u8* patch, float* sums) const {
    QC_UNROLL for (int lane = 0; lane < TILE; lane += LANES) {
      Dot<7> uppers, lowers;  // a digit is at most 64, so its products with 8 bits are no larger than those of 7 bits
      QC_UNROLL for (int i = 0; i < Width; i += 4) {
        const U codes = load<U>(patch + TILE * 2 + i * TILE + 4 * lane) ^ SIGNED_CODES * 0x80808080u;
        uppers.add(codes, I{} + load<int>(high + i)), lowers.add(codes, I{} + load<int>(low + i));
        uppers.settle(), lowers.settle();
      }
      const F product = to_float(uppers.total * 128 + lowers.total - excess) * scale;
      store(sums + lane, load<F>(sums + lane) + product * load_floats<Type::BF16>(patch + 2 * lane));
    }
  }
};

// TILE values of `down x + offsets`.
union Shrunk {
  Exact<TILE> floats;
  Digits<TILE> digits;
};

struct LowRank {
  const u8* down;        // patches [span of SPAN columns][block of TILE ranks]
  const u8* up;          // patches [tile of outputs][block], for `reach` blocks from the tile's first
  const int* firsts;     // each tile's first block, or -1 if the adapter leaves it alone
  const float* offsets;  // [rank]
  int spans, blocks, reach, in_int8;

  explicit operator bool() const { return down; }
  int ranks() const { return blocks * TILE; }
  int slices() const { return ceil_div(spans, slice_spans()); }  // of a row, each of which is a task

  // Multiplies slices [first, end) of a row of `width` values. Each gives `ranks()` of the `partials`.
  void shrink(const float* x, int width, int first, int end, float* partials) const {
    if (in_int8) shrink_as<Digits<SPAN>>(x, width, first, end, partials);
    else shrink_as<Exact<SPAN>>(x, width, first, end, partials);
  }

  // From all of a row's partials to one `Shrunk` for each block.
  void total(const float* partials, Shrunk* shrunk) const {
    const float* const end = partials + slices() * ranks();
    for (int block = 0; block < blocks; block++) {
      float values[TILE];
      QC_UNROLL for (int lane = 0; lane < TILE; lane += LANES) {
        F sum = load<F>(offsets + block * TILE + lane);
        for (const float* part = partials + block * TILE + lane; part < end; part += ranks()) sum += load<F>(part);
        store(values + lane, sum);
      }
      in_int8 ? shrunk[block].digits.take(values, TILE) : shrunk[block].floats.take(values, TILE);
    }
  }

  // Adds to the `sums` of a weight with this `layout`. `shrunk` starts at their first row.
  // Meanwhile it asks for the `upcoming` weights, so that the memory does not fall idle.
  void expand(const Layout& layout, const Shrunk* shrunk, const Sums& sums, Upcoming upcoming) const {
    if (in_int8) expand_as<Digits<TILE>>(layout, shrunk, sums, upcoming);
    else expand_as<Exact<TILE>>(layout, shrunk, sums, upcoming);
  }

  // These ask for what the first slice, and a tile, will read.
  void fetch_slice(int slice) const {
    const i64 patch_bytes = in_int8 ? Digits<SPAN>::PATCH_BYTES : Exact<SPAN>::PATCH_BYTES;
    fetch(down + slice * slice_spans() * blocks * patch_bytes, AHEAD), fetch(offsets, ranks() * sizeof(float));
  }
  QC_INLINE void fetch_tile(int tile) const {
    const i64 bytes = reach * (in_int8 ? Digits<TILE>::PATCH_BYTES : Exact<TILE>::PATCH_BYTES);
    fetch(up + tile * bytes, bytes), __builtin_prefetch(firsts + tile);
  }

 private:
  static constexpr int MOST_SLICES = 16, AHEAD = 2048;

  int slice_spans() const { return ceil_div(spans, MOST_SLICES); }

  static QC_INLINE void fetch(const void* from, i64 bytes) {
    for (i64 offset = 0; offset < bytes; offset += LINE) __builtin_prefetch(static_cast<const u8*>(from) + offset);
  }

  template <class Inputs> void shrink_as(const float* x, int width, int first, int end, float* partials) const {
    const int each = slice_spans();
    const u8* patch = down + i64(first) * each * blocks * Inputs::PATCH_BYTES;
    for (int slice = first; slice < end; slice++) {
      float* sums = partials + slice * ranks();
      for (int rank = 0; rank < ranks(); rank += LANES) store(sums + rank, F{});
      for (int span = slice * each; span < min(spans, (slice + 1) * each); span++) {
        Inputs inputs;
        inputs.take(x + span * SPAN, width - span * SPAN);
        QC_LOOP for (int block = 0; block < blocks; block++, patch += Inputs::PATCH_BYTES) {
          fetch(patch + AHEAD, Inputs::PATCH_BYTES);
          asm volatile("" : "+m"(inputs));  // so that each input is broadcast by a load, and not from a register
          inputs.add_product(patch, sums + block * TILE);
        }
      }
    }
  }

  template <class Inputs>
  void expand_as(const Layout& layout, const Shrunk* shrunk, const Sums& sums, Upcoming upcoming) const {
    const LowRank own = *this;  // copies, which no store can change
    const Sums all = sums;
    const int second = layout.panels(), last = layout.tiles() - 1;
    QC_LOOP for (int index = 0; index < 2 * all.panels; index++) {
      const int tile = min(all.panel + index / 2 + index % 2 * second, last), first = own.firsts[tile];
      if (first < 0) continue;
      upcoming.fetch(), upcoming.fetch(), upcoming.fetch();
      QC_LOOP for (int block = 0; block < own.reach; block++) {
        const u8* patch = own.up + (i64(tile) * own.reach + block) * Inputs::PATCH_BYTES;
        QC_LOOP for (int row = 0; row < all.rows; row++) {
          const Inputs& inputs = reinterpret_cast<const Inputs&>(shrunk[row * own.blocks + first + block]);
          inputs.add_product(patch, all.data + index * TILE + row * PANEL);
        }
      }
    }
  }
};

}  // namespace qc
