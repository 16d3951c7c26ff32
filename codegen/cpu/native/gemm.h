// The products of a few rows with an expanded panel, shared by all weight formats.
#pragma once
#include "kernel.h"

namespace qc {

// Rows of activations whose sums fit in registers. Each has two `Dot`s, which are several vectors without VNNI.
constexpr int STRIP = sizeof(Dot<8>) == sizeof(I) ? 8 : 4;

// sums[Rows][PANEL] += x[span][STRIP] times `spans` expanded spans.
template <int Rows, int Bits>
void multiply_codes(const u8* panel, int spans, int quads, const Rounded* x, float* sums, Upcoming& upcoming) {
  Upcoming ahead = upcoming;
  for (int span = 0; span < spans; span++, x += STRIP, panel += sizeof(Expanded) + quads * 2 * LINE) {
    const Expanded& header = *reinterpret_cast<const Expanded*>(panel);
    QC_LOOP for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
      Dot<Bits> dots[Rows][2];
      const u8* codes = panel + sizeof(Expanded) + 4 * lane;
      int index = 0;
      do {
        const int end = Dot<Bits>::BURST >= SPAN / 4 ? quads : min(quads, index + Dot<Bits>::BURST);
        do {
          ahead.fetch();
          const U left = load<U>(codes + index * 2 * LINE), right = load<U>(codes + index * 2 * LINE + sizeof(U));
          QC_UNROLL for (int row = 0; row < Rows; row++) {
            const I four = I{} + load<int>(x[row].codes + 4 * index);
            dots[row][0].add(left, four), dots[row][1].add(right, four);
          }
        } while (++index < end);
        QC_UNROLL for (int row = 0; row < Rows; row++) dots[row][0].settle(), dots[row][1].settle();
      } while (index < quads);
      asm volatile("" ::: "memory");  // or GCC holds the sums in registers that the loop above needs
      QC_UNROLL for (int side = 0; side < 2; side++) {
        const int at = lane + side * LANES;
        const F scale = load<F>(header.scales + at), zero = load<F>(header.zeros + at);
        QC_UNROLL for (int row = 0; row < Rows; row++) {
          float* sum = sums + row * PANEL + at;
          store(sum, add_span(load<F>(sum), dots[row][side].total, scale, zero, x[row]));
        }
      }
    }
  }
  upcoming = ahead;
}

// sums[Rows][PANEL] += x[Rows][columns] times panel[columns][PANEL], with the rows of x `stride` apart.
template <int Rows>
void multiply_floats(const float* panel, int columns, const float* x, i64 stride, float* sums, Upcoming& upcoming) {
  Upcoming ahead = upcoming;
  QC_LOOP for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
    F dots[Rows][2];
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++)
        dots[row][side] = load<F>(sums + row * PANEL + lane + side * LANES);
    QC_LOOP for (int column = 0; column < columns; column++) {
      const F left = load<F>(panel + column * PANEL + lane), right = load<F>(panel + column * PANEL + lane + LANES);
      QC_UNROLL for (int row = 0; row < Rows; row++) {
        const F value = splat(x[row * stride + column]);
        dots[row][0] += left * value, dots[row][1] += right * value;
      }
      ahead.fetch();
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) store(sums + row * PANEL + lane + side * LANES, dots[row][side]);
  }
  upcoming = ahead;
}

// The integer product for codes of a width, for half a strip or a whole one.
inline auto codes_product(int bits, bool half) {
  if constexpr (Dot<8>::BURST < Dot<1>::BURST) {
    if (bits <= 4) return half ? multiply_codes<STRIP / 2, 4> : multiply_codes<STRIP, 4>;
    if (bits <= 7) return half ? multiply_codes<STRIP / 2, 7> : multiply_codes<STRIP, 7>;
  }
  return half ? multiply_codes<STRIP / 2, 8> : multiply_codes<STRIP, 8>;
}

}  // namespace qc
