// The most products that the processor can sum in a second, with every operand in a register.
#include "launch.h"

using namespace qc;

// Codes of 7 bits go to 32 bits at once, as in any int8 product. Without a dot instruction, those of 3 bits can stay in
// 16 bits for a whole span, which takes a third fewer instructions.
template <int Bits> static void multiply(i64 spans) {
  Dot<Bits> dots[DOTS / 2];
  U codes = {};
  I x = {};
  while (spans--) {
    QC_UNROLL for (int quad = 0; quad < 16; quad++) {
      QC_UNROLL for (auto& dot : dots) {
        pin(x), dot.add(codes, x);  // the compiler must not find the products alike
        if ((quad + 1) % dot.BURST == 0) dot.settle();
      }
    }
  }
  for (auto& dot : dots) asm volatile("" ::"m"(dot.total));
}

// Gives the number of products.
QC_EXPORT double qc_multiply(bool narrow, i64 spans, int threads) {
  Team::launch(threads, [&](Team&) { narrow ? multiply<3>(spans) : multiply<7>(spans); });
  return double(threads) * spans * 16 * (DOTS / 2) * 4 * LANES;
}

// The same for float32. Gives the number of products.
QC_EXPORT double qc_multiply_floats(i64 rounds, int threads) {
  constexpr int SUMS = REGISTERS == 32 ? 16 : 12;
  Team::launch(threads, [&](Team&) {
    volatile float zero = 0;
    F sums[SUMS] = {}, x = splat(zero);
    for (i64 round = 0; round < rounds; round++) {
      QC_UNROLL for (F& sum : sums) pin(x), sum += x * x, pin(sum);
    }
    QC_UNROLL for (F sum : sums) asm volatile("" ::"m"(sum));
  });
  return double(threads) * rounds * SUMS * LANES;
}
