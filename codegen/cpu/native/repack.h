// Between a stored weight and the kernels' layout, a tile at a time and exactly.
#pragma once
#include "parts.h"
#include "trellis_repack.h"

namespace qc {

// The tensors of a `GroupedEncoding`, or a float weight in `codes`. Repacking reads them; restoring fills them in.
struct Stored {
  u8 *codes, *scales, *zeros;  // the last two are codes if the layout has `scale_bits`
  u8* units[2];                // of those codes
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
    if (layout_.header_bytes) move_headers<true>();
    if (layout_.is_float()) return move_floats<true>();
    const int bits = layout_.bits;
    const u32 mask = (1u << bits) - 1;
    each_quad([&](u8* line, int shift, i64 bit, int count) {
      const i64 stride = row_bytes_;
      const u8* from = stored_.codes + first_row_ * stride + (bit >> 3);
      const bool is_whole = rows_ == TILE && stride - (bit >> 3) >= 4 && (bit & 7) + 4 * bits <= 32;
      const u32 used = ~0u >> 8 * (4 - count), here = 0x01010101u * (255u >> shift);
      for (int lane = 0; lane < TILE; lane += LANES) {
        U word = {}, quad = {};
#define QC_WORD(row) load<u32>(from + (lane + row) * stride)
        if (is_whole) word = U{QC_EACH_LANE(QC_WORD)} >> int(bit & 7);
        else word = read_rows(from, lane, bit & 7, count * bits);
        QC_UNROLL for (int byte = 0; byte < 4; byte++) quad |= (word >> byte * bits & mask) << 8 * byte;
        quad &= used;
        u8* to = line + 4 * lane;
        store(to, load<U>(to) | (quad & here) << shift);
        if (shift + bits > 8) store(to + LINE, (quad & ~here) >> (8 - shift));
      }
    });
    if (!PLAIN && layout_.coding == Coding::TRELLIS) convert_trellis(layout_, tile_, false);
  }

  // Fills rows of stored tensors that are all zeros. A trellis needs `spare` memory of a tile's size.
  void restore(u8* spare) {
    if (!PLAIN && layout_.coding == Coding::TRELLIS) {
      tile_ = static_cast<u8*>(__builtin_memcpy(spare, tile_, layout_.tile_bytes));
      convert_trellis(layout_, tile_, true);
    }
    if (layout_.header_bytes) move_headers<false>();
    if (layout_.is_float()) return move_floats<false>();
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

  // `count` bits from bit `shift` on, and perhaps some of those that follow. No byte without one of them is touched.
  static u32 read(const u8* from, int shift, int count) {
    u64 word = 0;
    for (int byte = 0; 8 * byte < shift + count; byte++) word |= u64(from[byte]) << 8 * byte;
    return word >> shift;
  }

  // The same for LANES rows of the tile, of which some may not exist.
  __attribute__((noinline)) U read_rows(const u8* from, int first, int shift, int count) const {
    u32 words[LANES] = {};
    for (int row = first; row < min(rows_, first + LANES); row++)
      words[row - first] = read(from + row * row_bytes_, shift, count);
    return load<U>(words);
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

  template <bool Repacking, class T = u8> void move_floats() const {
    if constexpr (sizeof(T) == 1)
      if (layout_.bits > 8) return layout_.bits == 16 ? move_floats<Repacking, u16>() : move_floats<Repacking, u32>();
    each_quad([&](u8* lines, int, i64 bit, int count) {
      for (int row = 0; row < rows_; row++) {
        u8* stored = stored_.codes + (first_row_ + row) * row_bytes_ + bit / 8;
        for (int i = 0; i < count; i++)
          move<Repacking, T>(stored + i * sizeof(T), lines + (i * TILE + row) * sizeof(T));
      }
    });
  }

  // Moves entry `index` of each row's `count` floats.
  template <bool Repacking> void move_scalars(u8* stored, int count, int index, u8* repacked) const {
    for (int row = 0; row < rows_; row++) {
      const i64 at = (first_row_ + row) * count + index;
      if (layout_.type == Type::F32) move<Repacking, u32>(stored + 4 * at, repacked + 4 * row);
      else move<Repacking, u16>(stored + 2 * at, repacked + 2 * row);
    }
  }

  // The same for densely packed codes, each of which has the `bits` from `shift` on of a repacked byte.
  template <bool Repacking> void move_codes(u8* stored, int count, int index, u8* repacked, int bits, int shift) const {
    const i64 stride = ceil_div(count * bits, 8);
    const u32 bit = index * bits, mask = (1 << bits) - 1;
    u8* packed = stored + first_row_ * stride + bit / 8;
    for (int row = 0; row < rows_; row++, packed += stride) {
      if (Repacking) repacked[row] |= (read(packed, bit % 8, bits) & mask) << shift;
      else write(packed, bit % 8, bits, repacked[row] >> shift & mask);
    }
  }

  template <bool Repacking> void move_headers() const {
    const int groups = ceil_div(layout_.columns, layout_.group_size), bundle = layout_.spans_per_bundle;
    const int floats = TILE * size_of(layout_.type), bits = layout_.scale_bits;
    for (int group = 0; group < groups; group++) {
      const int span = group * layout_.spans_per_group;
      u8* header = tile_ + layout_.header_offset(span / bundle) + span % bundle * layout_.header_bytes;
      if (bits) move_codes<Repacking>(stored_.scales, groups, group, header, bits, 0);
      else move_scalars<Repacking>(stored_.scales, groups, group, header);
      if (!stored_.zeros) continue;
      const int shift = layout_.header_bytes == TILE ? 4 : 0;  // where one byte holds both codes
      if (bits) move_codes<Repacking>(stored_.zeros, groups, group, header + (shift ? 0 : TILE), bits, shift);
      else if (layout_.zero != Zero::INTEGER) move_scalars<Repacking>(stored_.zeros, groups, group, header + floats);
      else move_codes<Repacking>(stored_.zeros, groups, group, header + floats, layout_.bits, 0);
    }
    const int blocks = layout_.spans / bundle / layout_.bundles_per_block;
    for (int field = 0; field < 2 && stored_.units[field]; field++) {
      for (int block = 0; block < blocks; block++) {
        u8* units = tile_ + layout_.block_offset(block * layout_.bundles_per_block) + field * floats;
        move_scalars<Repacking>(stored_.units[field], blocks, block, units);
      }
    }
  }
};

}  // namespace qc
