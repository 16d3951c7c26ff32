// The products of a few rows with an expanded panel, shared by all weight formats.
#pragma once
#include "kernel.h"

namespace qc {

// Rows of activations whose sums fit in registers, with two vectors each.
constexpr int STRIP = DOTS / 2;

// Some rows' products with a span, for two vectors of a panel.
template <int Rows, int Bits> struct Dots {
  Dot<Bits> of[Rows][2];

  // Adds a span's quads, or the halves of them that `shift` and `mask` leave. A burst is not unrolled: the loop
  // then fits the processor's cache of decoded instructions, which is worth more than the counting costs.
  template <int Quads, bool Centred>
  QC_INLINE void add_all(const u8* codes, RoundedSpans x, int shift, u32 mask) {
    if constexpr (multiplies_blocks(Quads))
      return Dot<Bits>::template add_blocks<Quads>(of, codes, 2 * LINE, x[0].codes, x.stride);
    QC_UNROLL for (int first = 0; first < Quads; first += Dot<Bits>::BURST) {
      if constexpr (Centred) start(x, Quads, first);
      add<Quads>(codes, x, first, shift, mask);  // which needs no additions
      const int end = min(Quads, first + Dot<Bits>::BURST);
      if constexpr (QUADS_AT_ONCE == 1) {
        QC_LOOP for (int index = first + 1; index < end; index++) add<Quads>(codes, x, index, shift, mask);
      } else {
        QC_UNROLL for (int index = first + 4; index < end; index += 4) add<Quads>(codes, x, index, shift, mask);
      }
      QC_UNROLL for (int row = 0; row < Rows; row++) of[row][0].settle(), of[row][1].settle();
    }
  }

  template <int Quads> QC_INLINE void add(const u8* codes, RoundedSpans x, int index, int shift, u32 mask) {
    U sides[2][QUADS_AT_ONCE] = {};
    const u8* first = codes + index * 2 * LINE;
    if (QUADS_AT_ONCE > 1 && index) asm("" : "+r"(first));  // a load of two vectors has only short offsets
    QC_UNROLL for (int i = 0; i < QUADS_AT_ONCE; i++) {
      if (i && index + i >= Quads) continue;
      const u8* quad = first + i * 2 * LINE;
      load_together<U>(quad);
      sides[0][i] = load<U>(quad) >> shift & mask, sides[1][i] = load<U>(quad + sizeof(U)) >> shift & mask;
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) add_quads(of[row][side], sides[side], x[row].codes + 4 * index);
  }

  QC_INLINE void start(RoundedSpans x, int quads, int index) {
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) of[row][side].start(x[row].starts(quads, index));
  }

  template <Term T> QC_INLINE void add_to(float* sums, const Expanded& header, int lane, RoundedSpans x) const {
    asm volatile("" ::: "memory");  // or GCC holds the sums in registers that the products need
    load_together<F>(header.scales + lane), load_together<F>(header.zeros + lane);
    F parts[Rows][2];  // each step is taken for all of them, so that few instructions wait for the one before
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) pin(parts[row][side] = to_float(of[row][side].total));
    QC_UNROLL for (int row = 0; row < Rows; row++) {
      load_together<float>(&x[row].scale);  // and its sum
      QC_UNROLL for (int side = 0; side < 2; side++) {
        const F zero = load<F>(header.zeros + lane + side * LANES);
        pin(parts[row][side] = less_zero<T>(parts[row][side], zero, x[row]));
      }
    }
    QC_UNROLL for (int row = 0; row < Rows; row++) {
      load_together<F>(sums + row * PANEL);
      QC_UNROLL for (int side = 0; side < 2; side++) {
        const F scale = load<F>(header.scales + lane + side * LANES), zero = load<F>(header.zeros + lane + side * LANES);
        const F sum = load<F>(sums + row * PANEL + side * LANES);
        pin(parts[row][side] = add_span<T>(sum, parts[row][side], scale, zero, x[row]));
      }
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) store(sums + row * PANEL + side * LANES, parts[row][side]);
  }
};

// sums[Rows][PANEL] += rows[span][STRIP] times `spans` expanded spans.
template <int Rows, int Bits, int Quads, bool Centred, Term T>
void multiply_codes(const u8* panel, int spans, u8* rows, float* sums, Upcoming& upcoming) {
  // Without HAS_DOT, a pass for each half of the 8-bit codes needs fewer registers than one for both.
  constexpr bool HALVES = Bits == 8 && !HAS_DOT;
  RoundedSpans x = {rows, rounded_bytes(Quads, Centred)};
  Upcoming ahead = upcoming;
  for (int span = 0; span < spans; span++, x = x.from(STRIP), panel += sizeof(Expanded) + Quads * 2 * LINE) {
    const Expanded& header = *reinterpret_cast<const Expanded*>(panel);
    QC_LOOP for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
      ahead.fetch<LANES / 2>();
      Dots<Rows, HALVES ? 4 : Bits> dots;
      const u8* codes = panel + sizeof(Expanded) + 4 * lane;
      if constexpr (HALVES) {
        dots.template add_all<Quads, false>(codes, x, 4, 0x0f0f0f0f);
        QC_UNROLL for (int row = 0; row < Rows; row++) dots.of[row][0].total <<= 4, dots.of[row][1].total <<= 4;
        asm volatile("" ::: "memory");  // or GCC keeps what the first pass loaded, and spills it
      }
      dots.template add_all<Quads, Centred>(codes, x, 0, HALVES ? 0x0f0f0f0f : ~0u);
      dots.template add_to<T>(sums + lane, header, lane, x);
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
    QC_LOOP for (int quad = 0; quad < columns; quad += 4) {
      QC_UNROLL for (int column = quad; column < quad + 4; column++) {
        const F left = load<F>(panel + column * PANEL + lane), right = load<F>(panel + column * PANEL + lane + LANES);
        QC_UNROLL for (int row = 0; row < Rows; row++) {
          const F value = splat(x[row * stride + column]);
          dots[row][0] += left * value, dots[row][1] += right * value;
        }
      }
      ahead.fetch<2>();
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) store(sums + row * PANEL + lane + side * LANES, dots[row][side]);
  }
  upcoming = ahead;
}

}  // namespace qc
