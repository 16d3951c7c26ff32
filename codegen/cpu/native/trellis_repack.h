// Between trellis codes that lie like any others and the form that trellis.h decodes, in place and exactly.
#pragma once
#include "trellis.h"

namespace qc {

// z1 in bit 1 and z0 in bit 0, from the path bits of a step and of the three before it.
template <class T> constexpr T parities_of(T now, T first, T second, T third) {
  return (now ^ first ^ second ^ third) << 1 | second;
}

// Fills the lines before a weight's first tile, from the encoding's `levels`.
inline void store_trellis_tables(const Layout& layout, const u8* levels, u8* weight) {
  const int bits = layout.bits, top = (1 << layout.level_bits) - 1;
  for (int at = 0; at < TABLE_LINES * LINE; at++) {
    const int table = at / LINE, index = at % 16, upper = index >> 2, lower = index & 3;
    int entry = 0;
    if (table >= 4) {
      const int path = table == 4 ? index << 4 : index;  // this run's four steps, above those of the run before
      const auto u = [&](int step) { return path >> (4 + step) & 1; };
      for (int s = 0; s < 4; s++) entry |= parities_of(u(s), u(s - 1), u(s - 2), u(s - 3)) << 2 * s;
    } else if (bits <= 3) {
      const int free = table < 2 ? upper : lower;
      entry = levels[4 * (bits == 3 ? free : free >> table % 2 & 1) + (table < 2 ? lower : upper)];
    } else if (table < 1 << (bits - 4)) {
      entry = top - levels[4 * (8 * table + index % 8) + 2 * (index / 8)];
    }
    weight[at] = entry;
  }
}

// Converts the runs of LANES rows, in order.
template <int Bits> class RunRepacker {
 public:
  void repack(u8* lines) {
    U codes[RUN], packed[Bits] = {};
    QC_UNROLL for (int quad = 0; quad < RUN; quad++) {
      codes[quad] = read_quad(lines + quad * Bits / 8 * LINE, quad * Bits % 8, Bits);
      path_[PAST + quad] = codes[quad] & ONES;
    }
    QC_UNROLL for (int quad = 0; quad < RUN; quad++) {
      const U free = (codes[quad] >> 1 & FREE) ^ key(quad);
      low_free_[PAST + quad] = free & 7 * ONES;
      packed[path_place(quad) / 8] |= path_[PAST + quad] << path_place(quad) % 8;
      QC_UNROLL for (int bit = 0; bit < Bits - 1; bit++)
        packed[free_place(quad, bit) / 8] |= (free >> bit & ONES) << free_place(quad, bit) % 8;
    }
    finish(lines, packed);
  }

  void restore(u8* lines) {
    const auto read = [&](int place) { return read_quad(lines + place / 8 * LINE, place % 8, 1); };
    U plain[Bits] = {};
    QC_UNROLL for (int quad = 0; quad < RUN; quad++) path_[PAST + quad] = read(path_place(quad));
    QC_UNROLL for (int quad = 0; quad < RUN; quad++) {
      U free = {};
      QC_UNROLL for (int bit = 0; bit < Bits - 1; bit++) free |= read(free_place(quad, bit)) << bit;
      low_free_[PAST + quad] = free & 7 * ONES;
      const U code = (free ^ key(quad)) << 1 | path_[PAST + quad];
      const u32 line = quad * Bits / 8, shift = quad * Bits % 8, here = ONES * (255u >> shift);
      plain[line] |= (code & here) << shift;
      if (shift + Bits > 8) plain[line + 1] |= (code & ~here) >> (8 - shift);
    }
    finish(lines, plain);
  }

 private:
  static constexpr u32 FREE = ((1u << (Bits - 1)) - 1) * ONES;
  static constexpr int PAST = 6;  // quads: three steps

  // Of the last quads before this run, and then of its own: the path bits, and the lowest three free bits as stored.
  U path_[PAST + RUN] = {}, low_free_[PAST + RUN] = {};

  // Where a quad's bits are stored: eight times the line, plus the bit in its bytes.
  static constexpr int path_place(int quad) {
    return Bits <= 3 ? 8 * (Bits - 1) + quad % 2 * 4 + quad / 2 : 8 * (Bits - 4) + 4 * quad + 3;
  }
  static constexpr int free_place(int quad, int bit) {
    if (Bits <= 3) return quad % 2 * (Bits == 3 ? 8 : 1) + 2 * (quad / 2 ^ 1) + bit;
    return bit < 3 ? 8 * (Bits - 4) + 4 * quad + bit : 8 * (bit - 3) + quad;
  }

  // What a quad's free bits are XORed with.
  QC_INLINE U key(int quad) const {
    const U *u = path_ + PAST + (Bits <= 3 ? quad ^ 2 : quad), *low = low_free_ + PAST + quad;
    if (Bits <= 3) return parities_of(u[0], u[-2], u[-4], u[-6]) >> (Bits == 2 ? quad % 2 : 0) & FREE;
    return ((u[-4] << (Bits - 1)) - u[-4]) ^ low[-2] ^ low[-6];
  }

  QC_INLINE void finish(u8* lines, const U* converted) {
    QC_UNROLL for (int line = 0; line < Bits; line++) store(lines + line * LINE, converted[line]);
    QC_UNROLL for (int i = 0; i < PAST; i++) path_[i] = path_[RUN + i], low_free_[i] = low_free_[RUN + i];
  }
};

template <int Bits = 2> void convert_trellis(const Layout& layout, u8* tile, bool restores) {
  if constexpr (Bits < 6)
    if (layout.bits > Bits) return convert_trellis<Bits + 1>(layout, tile, restores);
  for (int lane = 0; lane < TILE; lane += LANES) {
    RunRepacker<Bits> rows;
    for (int span = 0; span < layout.spans; span++) {
      u8* lines = tile + layout.codes_offset(span) + 4 * lane;
      for (int quad = 0; quad < layout.quads; quad += RUN, lines += Bits * LINE)
        restores ? rows.restore(lines) : rows.repack(lines);
    }
  }
}

}  // namespace qc
