// Between a stored weight and the kernels' layout, a tile at a time and exactly.
#pragma once
#include "trellis_repack.h"

namespace qc {

// The tensors of a `GroupedEncoding`, or a float weight in `codes`. Repacking reads them; restoring fills them in.
struct Stored {
  u8 *codes, *scales, *zeros;
  const u8* levels;  // of a trellis
};

class Repacker {
 public:
  Repacker(const Layout& layout, Stored stored, u8* weight, int tile)
      : layout_(layout), stored_(stored), weight_(weight), tile_(weight + layout.tile_offset(tile)),
        first_row_(i64(tile) * TILE), rows_(min<i64>(TILE, layout.rows - first_row_)),
        row_bytes_(ceil_div(i64(layout.columns) * layout.bits, 8)) {}

  // Fills a tile that is all zeros.
  void repack() const {
    if (layout_.bits > 8) return layout_.bits == 16 ? move_floats<u16, true>() : move_floats<u32, true>();
    move_headers<true>();
    const int bits = layout_.bits;
    const u32 mask = (1u << bits) - 1;
    each_quad([&](u8* line, int shift, i64 bit, int count) {
      u32 words[TILE] = {};
      const u8* from = stored_.codes + first_row_ * row_bytes_ + bit / 8;
      if (const i64 left = row_bytes_ - bit / 8; left >= 8)
        for (int row = 0; row < rows_; row++) words[row] = load<u64>(from + row * row_bytes_) >> bit % 8;
      else
        for (int row = 0; row < rows_; row++) words[row] = read(from + row * row_bytes_, bit % 8, count * bits);
      const u32 used = ~0u >> 8 * (4 - count), here = 0x01010101u * (255u >> shift);
      for (int lane = 0; lane < TILE; lane += LANES) {
        const U word = load<U>(words + lane);
        U quad = {};
        QC_UNROLL for (int byte = 0; byte < 4; byte++) quad |= (word >> byte * bits & mask) << 8 * byte;
        quad &= used;
        u8* to = line + 4 * lane;
        store(to, load<U>(to) | (quad & here) << shift);
        if (shift + bits > 8) store(to + LINE, (quad & ~here) >> (8 - shift));
      }
    });
    if (layout_.coding == Coding::TRELLIS) convert_trellis(layout_, tile_, false);
  }

  // Stores the gains of a repacked tile of codes. `squares` gets the sum of its squared weights in each span.
  void measure(u8* gains, float* squares) const {
    const bool is_trellis = layout_.coding == Coding::TRELLIS;
    F row_sums[TILE / LANES] = {};
    float all_squares = 0;
    for (int span = 0; span < layout_.spans; span++) {
      const int bundle = span / layout_.spans_per_bundle, within = span % layout_.spans_per_bundle;
      const u8 *header = tile_ + layout_.header_offset(bundle) + within * layout_.header_bytes;
      const u8 *codes = tile_ + layout_.codes_offset(bundle), *zeros = header + TILE * size_of(layout_.type);
      const int count = layout_.columns_in(span);
      F total = {};
      for (int lane = 0; count && lane < TILE; lane += LANES) {
        F zero = splat(layout_.implied_zero()), sum = {}, squared = {};
        if (layout_.zero == Zero::INTEGER) zero = to_float(load_bytes(zeros + lane));
        if (layout_.zero == Zero::FLOAT) zero = floats(zeros, lane);
        TrellisRun run = {};
        for (int column = 0, bit = within * layout_.quads * layout_.bits; column < count; bit += layout_.bits) {
          if (is_trellis && column % (4 * RUN) == 0) run = run_of(layout_, weight_, tile_, span, column / 4, lane);
          U quad = is_trellis ? run.levels(column / 4 % RUN)
                              : read_quad(codes + bit / 8 * LINE + 4 * lane, bit % 8, layout_.bits);
          for (const int end = min(count, column + 4); column < end; column++, quad >>= 8) {
            const F weight = to_float(I(quad & 255)) - zero;
            sum += weight, squared += weight * weight;
          }
        }
        const F scale = floats(header, lane);
        row_sums[lane / LANES] += sum * scale, total += squared * scale * scale;
      }
      all_squares += squares[span] = sum_lanes(total)[0];
    }
    const float columns = float(layout_.columns);
    F drift = {};
    for (const F sum : row_sums) drift += (sum / columns) * (sum / columns);
    store(gains, TileGains{all_squares / columns, sum_lanes(drift)[0]});
  }

  // Fills rows of stored tensors that are all zeros. A trellis needs `spare` memory of a tile's size.
  void restore(u8* spare) {
    if (layout_.coding == Coding::TRELLIS) {
      tile_ = static_cast<u8*>(__builtin_memcpy(spare, tile_, layout_.tile_bytes));
      convert_trellis(layout_, tile_, true);
    }
    if (layout_.bits > 8) return layout_.bits == 16 ? move_floats<u16, false>() : move_floats<u32, false>();
    move_headers<false>();
    const int bits = layout_.bits;
    const u32 mask = (1u << bits) - 1;
    each_quad([&](u8* line, int shift, i64 bit, int count) {
      u32 words[TILE];
      for (int lane = 0; lane < TILE; lane += LANES) {
        const U quad = read_quad(line + 4 * lane, shift, bits);
        U word = {};
        QC_UNROLL for (int byte = 0; byte < 4; byte++) word |= (quad >> 8 * byte & mask) << byte * bits;
        store(words + lane, word);
      }
      u8* to = stored_.codes + first_row_ * row_bytes_ + bit / 8;
      for (int row = 0; row < rows_; row++) write(to + row * row_bytes_, bit % 8, count * bits, words[row]);
    });
  }

 private:
  const Layout& layout_;
  Stored stored_;
  u8 *weight_, *tile_;
  i64 first_row_;
  int rows_;
  i64 row_bytes_;

  F floats(const u8* header, int lane) const {
    if (layout_.type == Type::F32) return load_floats<Type::F32>(header + 4 * lane);
    if (layout_.type == Type::F16) return load_floats<Type::F16>(header + 2 * lane);
    return load_floats<Type::BF16>(header + 2 * lane);
  }

  // `count` bits from bit `shift` on, and perhaps some of those that follow. No byte without one of them is touched.
  static u32 read(const u8* from, int shift, int count) {
    u64 word = 0;
    for (int byte = 0; 8 * byte < shift + count; byte++) word |= u64(from[byte]) << 8 * byte;
    return word >> shift;
  }

  static void write(u8* to, int shift, int count, u32 value) {
    for (int byte = 0; 8 * byte < shift + count; byte++) to[byte] |= u64(value) << shift >> 8 * byte;
  }

  template <bool Repacking, class T> static QC_INLINE void move(u8* stored, u8* repacked) {
    if (Repacking) store(repacked, load<T>(stored));
    else store(stored, load<T>(repacked));
  }

  // Calls `body(line, first bit in the line's bytes, first bit in a stored row, columns)` for each quad.
  template <class Body> QC_INLINE void each_quad(Body body) const {
    for (int span = 0; span < layout_.spans; span++) {
      u8* codes = tile_ + layout_.codes_offset(span / layout_.spans_per_bundle);
      const int first = layout_.first_column(span), count = layout_.columns_in(span);
      int bit = span % layout_.spans_per_bundle * layout_.quads * layout_.bits;
      for (int column = 0; column < count; column += 4, bit += layout_.bits)
        body(codes + bit / 8 * LINE, bit % 8, i64(first + column) * layout_.bits, min(4, count - column));
    }
  }

  template <class T, bool Repacking> void move_floats() const {
    each_quad([&](u8* lines, int, i64 bit, int count) {
      for (int row = 0; row < rows_; row++) {
        u8* stored = stored_.codes + (first_row_ + row) * row_bytes_ + bit / 8;
        for (int i = 0; i < count; i++)
          move<Repacking, T>(stored + i * sizeof(T), lines + (i * TILE + row) * sizeof(T));
      }
    });
  }

  template <bool Repacking> void move_headers() const {
    const int groups = ceil_div(layout_.columns, layout_.group_size), size = size_of(layout_.type), bits = layout_.bits;
    const auto move_float = size == 2 ? move<Repacking, u16> : move<Repacking, u32>;
    for (int group = 0; group < groups; group++) {
      const int span = group * layout_.spans_per_group, bundle = layout_.spans_per_bundle;
      u8* scales = tile_ + layout_.header_offset(span / bundle) + span % bundle * layout_.header_bytes;
      u8* zeros = scales + TILE * size;
      for (int row = 0; row < rows_; row++) {
        const i64 at = ((first_row_ + row) * groups + group) * size;
        move_float(stored_.scales + at, scales + row * size);
        if (layout_.zero == Zero::FLOAT) move_float(stored_.zeros + at, zeros + row * size);
        if (layout_.zero != Zero::INTEGER) continue;
        u8* packed = stored_.zeros + (first_row_ + row) * ceil_div(groups * bits, 8) + group * bits / 8;
        if (Repacking) zeros[row] = read(packed, group * bits % 8, bits) & ((1 << bits) - 1);
        else write(packed, group * bits % 8, bits, zeros[row]);
      }
    }
  }
};

// Stores a weight's profile, from the `squares` [tile][span] that `Repacker::measure` gave. It overwrites them.
inline void store_profile(const Layout& layout, float* squares, u8* weight) {
  for (i64 tile = 1; tile < layout.tiles(); tile++)
    for (int span = 0; span < layout.spans; span++) squares[span] += squares[tile * layout.spans + span];
  float mean = 0;
  for (int span = 0; span < layout.spans; span++) mean += squares[span] / float(layout.columns);
  for (int span = 0; span < layout.spans; span++) {
    const float share = squares[span] > 0 ? squares[span] / float(layout.columns_in(span)) / mean : 0;
    store(weight + layout.profile_offset() + span * sizeof(float), share);
  }
}

}  // namespace qc
