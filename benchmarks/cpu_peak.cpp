// The most products that the processor can sum in a second, with every operand in a register.
#include "launch.h"

using namespace qc;

// An int8 product adds to sums of 32 bits. With no dot instruction, that takes three instructions. `Narrow` sums stay in
// 16 bits and take two, which only narrow codes allow, and only for a while.
template <bool Narrow> static void multiply(i64 rounds) {
  Dot<7> dots[DOTS];
  U codes = {};
  I x = {}, total = {};
  for (i64 round = 0; round < rounds; round++) {
    QC_UNROLL for (int sum = 0; sum < DOTS; sum++) {
      pin(x), dots[sum].add(codes, x);  // the compiler must not find the products alike
      if (!Narrow) dots[sum].settle();
    }
  }
  QC_UNROLL for (int sum = 0; sum < DOTS; sum++) {
    if (Narrow) dots[sum].settle();
    total += dots[sum].total;
  }
  volatile int kept = total[0];
  (void)kept;
}

// Gives the number of products.
QC_EXPORT double qc_multiply(bool narrow, i64 rounds, int threads) {
  Team::launch(threads, [&](Team&) { narrow ? multiply<true>(rounds) : multiply<false>(rounds); });
  return double(threads) * rounds * DOTS * 4 * LANES;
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
