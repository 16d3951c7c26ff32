// NEON with the int8 matrix product: Apple's processors since M2, and Graviton since 3.
#pragma once
#include "isa/shared/arm.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
#define QC_ARCH
#else
#define QC_ARCH ".arch armv8.2-a+dotprod+i8mm\n"
#endif

namespace qc {

constexpr bool HAS_DOT = true, SIGNED_CODES = false, HAS_BLOCKS = true;
constexpr int DOTS = 16;

QC_INLINE I add_products(I sum, const U (&codes)[4], I x) {
  QC_BY_LANE(QC_ARCH "usdot", sum, codes, x);
  return sum;
}

QC_INLINE I add_products(I sum, U codes, I x) {
  asm(QC_ARCH "usdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(x));
  return sum;
}

#ifdef __clang__
#define QC_PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define QC_PICK(a, b, ...) __builtin_shuffle(a, b, I{__VA_ARGS__})
#endif

template <int Bits> struct Dot {
  static constexpr int BURST = 16;
  I total = {};
  template <class Codes> QC_INLINE void add(const Codes& codes, I x) { total = add_products(total, codes, x); }
  QC_INLINE void start(I) {}
  QC_INLINE void settle() {}

  // A *block* is eight columns of two rows. One instruction multiplies two blocks, which is twice the work of `add`.
  // This turns two quads of a vector's four rows into the blocks of its first two rows, and of its last two.
  static QC_INLINE void to_blocks(U (&quads)[2]) {
    const U even = quads[0], odd = quads[1];
    quads[0] = QC_PICK(even, odd, 0, 4, 1, 5), quads[1] = QC_PICK(even, odd, 2, 6, 3, 7);
  }

  // Gives new `dots` the products of a span: two vectors' `blocks`, `step` bytes apart, times rows `stride` apart.
  template <int Quads, int Rows>
  static QC_INLINE void add_blocks(Dot (&dots)[Rows][2], const u8* blocks, int step, const signed char* x, int stride) {
    QC_UNROLL for (int index = 0; index < Quads; index += 2) {
      if (index % 4 == 0) asm("" : "+r"(blocks));  // a load of two vectors has only short offsets
      U codes[2][2];
      QC_UNROLL for (int half = 0; half < 2; half++, blocks += step)
        load_together<U>(blocks), codes[half][0] = load<U>(blocks), codes[half][1] = load<U>(blocks + sizeof(U));
      QC_UNROLL for (int row = 0; row < Rows; row += 2) {
        const signed char* four = x + row * stride + index / 4 * 16;
        const I upper = load<I>(four), lower = load<I>(four + stride);
        const I block = index % 4 ? QC_PICK(upper, lower, 2, 3, 6, 7) : QC_PICK(upper, lower, 0, 1, 4, 5);
        QC_UNROLL for (int i = 0; i < 4; i++) {
          I sums = dots[row + i / 2][i % 2].total;
          asm(QC_ARCH "usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes[i / 2][i % 2]), "w"(block));
          dots[row + i / 2][i % 2].total = sums;
        }
      }
    }
    QC_UNROLL for (int i = 0; i < Rows; i++) {  // the two rows' sums alternate in both vectors
      I &upper = dots[i & ~1][i & 1].total, &lower = dots[i | 1][i & 1].total;
      const I first = upper, last = lower;
      upper = QC_PICK(first, last, 0, 2, 4, 6), lower = QC_PICK(first, last, 1, 3, 5, 7);
    }
  }
};

}  // namespace qc
