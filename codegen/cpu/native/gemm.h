// The products of a few rows with an expanded panel, shared by all weight formats.
#pragma once
#include "kernel.h"

namespace qc {

// Rows of activations whose sums fit in registers. Each has two `Dot`s, which are several vectors without HAS_DOT.
constexpr int STRIP = HAS_DOT && REGISTERS == 32 ? 8 : 4;

// Some rows' products with a span, for two vectors of a panel.
template <int Rows, int Bits> struct Dots {
  Dot<Bits> of[Rows][2];

  QC_INLINE void add(const u8* codes, RoundedSpans x, int index, int shift = 0, u32 mask = ~0u) {
    const u8* quad = codes + index * 2 * LINE;
    const U left = load<U>(quad) >> shift & mask, right = load<U>(quad + sizeof(U)) >> shift & mask;
    QC_UNROLL for (int row = 0; row < Rows; row++) {
      const I four = I{} + load<int>(x[row].codes + 4 * index);
      of[row][0].add(left, four), of[row][1].add(right, four);
    }
  }

  QC_INLINE void start(RoundedSpans x, int quads, int index) {
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int side = 0; side < 2; side++) of[row][side].start(x[row].starts(quads, index));
  }

  QC_INLINE void settle() {
    QC_UNROLL for (int row = 0; row < Rows; row++) of[row][0].settle(), of[row][1].settle();
  }

  template <Term T> QC_INLINE void add_to(float* sums, const Expanded& header, int lane, RoundedSpans x) const {
    // Or GCC holds the sums in registers that the products need. It may also share a multiplication between two terms'
    // code, where it is no longer fused with its addition, so that the bits differ from those of a row that runs alone.
    asm volatile("" ::: "memory");
    QC_UNROLL for (int side = 0; side < 2; side++) {
      const F scale = load<F>(header.scales + lane + side * LANES), zero = load<F>(header.zeros + lane + side * LANES);
      QC_UNROLL for (int row = 0; row < Rows; row++) {
        float* sum = sums + row * PANEL + side * LANES;
        store(sum, add_span<T>(load<F>(sum), of[row][side].total, scale, zero, x[row]));
      }
    }
  }
};

// sums[Rows][PANEL] += rows[span][STRIP] times `spans` expanded spans. `Quads` is the layout's, or 0 for any number.
template <int Rows, int Bits, int Quads, bool Centred>
void multiply_codes(const Layout& layout, const u8* panel, int spans, u8* rows, float* sums, Upcoming& upcoming) {
  // Without HAS_DOT, a pass for each half of the 8-bit codes needs fewer registers than one for both.
  constexpr bool HALVES = Quads && Bits == 8 && !HAS_DOT;
  constexpr int BURST = Dot<Bits>::BURST;
  const int quads = Quads ? Quads : layout.quads;
  const Term term = layout.term(Centred);
  RoundedSpans x = {rows, rounded_bytes(quads, Centred)};
  Upcoming ahead = upcoming;
  for (int span = 0; span < spans; span++, x = x.from(STRIP), panel += sizeof(Expanded) + quads * 2 * LINE) {
    const Expanded& header = *reinterpret_cast<const Expanded*>(panel);
    QC_LOOP for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
      Dots<Rows, HALVES ? 4 : Bits> dots;
      const u8* codes = panel + sizeof(Expanded) + 4 * lane;
      if constexpr (HALVES) {
        QC_UNROLL for (int index = 0; index < Quads; index++) {
          dots.add(codes, x, index, 4, 0x0f0f0f0f);
          if ((index + 1) % BURST == 0) dots.settle();
        }
        QC_UNROLL for (int row = 0; row < Rows; row++) dots.of[row][0].total <<= 4, dots.of[row][1].total <<= 4;
        asm volatile("" ::: "memory");  // or GCC keeps what the first pass loaded, and spills it
        QC_UNROLL for (int index = 0; index < Quads; index++) {
          if (index % (16 / LANES) == 0) ahead.fetch();
          dots.add(codes, x, index, 0, 0x0f0f0f0f);
          if ((index + 1) % BURST == 0) dots.settle();
        }
      } else if constexpr (Quads != 0) {
        QC_UNROLL for (int index = 0; index < Quads; index++) {
          if (index % (16 / LANES) == 0) ahead.fetch();
          if constexpr (Centred)
            if (index % BURST == 0) dots.start(x, Quads, index);
          dots.add(codes, x, index);
          if ((index + 1) % BURST == 0 || index + 1 == Quads) dots.settle();
        }
      } else {
        int index = 0;
        do {
          const int end = BURST >= SPAN / 4 ? quads : min(quads, index + BURST);
          if constexpr (Centred) dots.start(x, quads, index);
          do ahead.fetch(), dots.add(codes, x, index);
          while (++index < end);
          dots.settle();
        } while (index < quads);
      }
      if (Centred && term == Term::NONE) dots.template add_to<Term::NONE>(sums + lane, header, lane, x);
      else if (term == Term::OFFSET) dots.template add_to<Term::OFFSET>(sums + lane, header, lane, x);
      else dots.template add_to<Term::ZERO>(sums + lane, header, lane, x);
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

}  // namespace qc
