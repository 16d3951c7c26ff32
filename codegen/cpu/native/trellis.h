// Trellis codes (qcompile/ir/encodings/trellis.py), in a form that a few byte operations turn into their levels.
//
// A *run* of eight quads takes as many lines as a code has bits, like any other codes. Its even quads are four steps of
// four chains, and its odd quads four steps of the other four. So the path bits that a weight depends on lie in its own
// byte of the lines just before. Free bits are stored XORed with whatever decoding will XOR them with, to save masks.
//
// With 2 or 3 bits, the last line has the path bits, a nibble for each chain. Looking up that nibble and the one of the
// run before gives z1 and z0 for all four steps. The other lines have the free bits, which complete an index of 4 bits.
//
// With 4 to 6 bits, each of the last four lines is one step. A nibble has the path bit on top of three free bits, and
// any other free bits have a line each, with a bit for each quad. The levels with z0 = 1 mirror those with z0 = 0. So
// only one half is looked up, by the free bits and z1, each XOR z0, and the result is inverted or not.
#pragma once
#include "kernel.h"

namespace qc {

constexpr int RUN = 8;          // quads
constexpr int TABLE_LINES = 6;  // each has a table of 16 bytes four times: four of levels, then two of parities
constexpr u32 ONES = 0x01010101;

// Stands for the lines before a row's first run.
alignas(LINE) inline constexpr u8 NO_PATH[3 * LINE] = {};

// Decodes a run, for the LANES rows from `lane` on. The lines of the run before it end at `before`.
class TrellisRun {
 public:
  TrellisRun() = default;
  QC_INLINE TrellisRun(const Layout& layout, const u8* tables, const u8* lines, const u8* before, int lane)
      : bits_(layout.bits), top_((1u << layout.level_bits) - 1), tables_(tables), lines_(lines + 4 * lane),
        before_(before + 4 * lane) {
    if (bits_ > 3) return;
    QC_UNROLL for (int odd = 0; odd < 2; odd++) {
      const U parities = entries(4, nibbles(line(bits_ - 1), odd)) ^ entries(5, nibbles(load<U>(before_ - LINE), odd));
      const U free = line(bits_ == 3 ? odd : 0);
      indices_[odd] = parities ^ (free & 0xcc * ONES);  // of steps 0 and 2, with the free bits above z1 and z0
      indices_[2 + odd] = indices_[odd] ^ free;         // of steps 1 and 3, with the free bits below them
    }
  }

  // A quad's levels, a byte each.
  QC_INLINE U levels(int quad) const {
    if (bits_ <= 3) return entries(bits_ == 3 ? quad & 2 : quad & 3, nibbles(indices_[quad & 3], quad >> 2));
    const int step = quad >> 1, odd = quad & 1;
    const U index = nibbles(step_line(step) ^ step_line(step - 1) ^ step_line(step - 3), odd);
    U level = entries(0, index);
    if (bits_ > 4) level = choose_bytes(line(0), quad, level, entries(1, index));
    if (bits_ > 5)
      level = choose_bytes(line(1), quad, level, choose_bytes(line(0), quad, entries(2, index), entries(3, index)));
    return level ^ fill_bytes_unless(step_line(step - 2), 4 * odd + 3, top_);
  }

 private:
  int bits_;
  u32 top_;
  const u8 *tables_, *lines_, *before_;
  U indices_[4];

  QC_INLINE U line(int number) const { return load<U>(lines_ + number * LINE); }
  QC_INLINE U step_line(int step) const { return step < 0 ? load<U>(before_ + step * LINE) : line(bits_ - 4 + step); }
  QC_INLINE U entries(int table, U index) const { return look_up_bytes(load<U>(tables_ + table * LINE), index); }
  static QC_INLINE U nibbles(U bytes, int high) { return byte_fields(bytes, 4 * high, 4); }
};

// Where the lines before a bundle's codes end.
QC_INLINE const u8* lines_before(const Layout& layout, const u8* tile, u32 bundle) {
  return bundle ? tile + layout.codes_offset(bundle - 1) + layout.bundle_bytes : NO_PATH + sizeof NO_PATH;
}

// The run that holds a quad of a bundle.
QC_INLINE TrellisRun run_of(const Layout& layout, const u8* weight, const u8* tile, u32 bundle, u32 quad, int lane) {
  const u8* lines = tile + layout.codes_offset(bundle) + quad / RUN * layout.bits * LINE;
  return {layout, weight, lines, quad < RUN ? lines_before(layout, tile, bundle) : lines, lane};
}

}  // namespace qc
