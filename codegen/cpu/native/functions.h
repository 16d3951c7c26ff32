// Elementary functions of a vector, to about float32's precision. Each float is NaN for NaN.
#pragma once
#include "kernel.h"

namespace qc {

constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in a float's low bits
constexpr float LOG2_E = 1.44269504f;

// The first `count` floats, and zeros. Nothing past them is read.
QC_INLINE F load_some(const float* from, i64 count) {
  return __builtin_expect(count >= LANES, 1) ? load<F>(from) : load_few(from, count);
}

QC_INLINE void store_some(float* to, F value, i64 count) {
  __builtin_expect(count >= LANES, 1) ? store(to, value) : store_few(to, value, count);
}

// The first of some sorted values that is above `limit`, or their end.
template <class T> const T* first_above(const T* first, const T* end, i64 limit) {
  while (first < end) {
    const T* middle = first + (end - first) / 2;
    if (*middle > limit) end = middle;
    else first = middle + 1;
  }
  return first;
}

QC_INLINE F magnitude(F x) { return F(U(x) & 0x7fffffff); }
QC_INLINE F with_sign_of(F value, F sign) { return F(U(value) | (U(sign) & 0x80000000)); }

// The nearest integer in [low, high], ties to even. NaN gives `low`.
QC_INLINE I nearest(F x, float low, float high) {
  const F above = x > low ? x : splat(low);
  return I(U((above < high ? above : splat(high)) + ROUNDER) - U(splat(ROUNDER)));
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. It is 0 below -87, and stops growing at 88.
QC_INLINE F exp(F x) {
  const F bounded = x > 88.0f ? splat(88.0f) : x;
  const F shifted = bounded * LOG2_E + ROUNDER, n = shifted - ROUNDER;
  const F r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  F series = r * (1.0f / 720) + 1.0f / 120;
  series = (((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
  return x < -87.0f ? F{} : (series * r + 1.0f) * F((U(shifted) + 127) << 23);
}

// 2^x for x < 127, which is exactly 1 at 0, and 0 below -126.5. A `Coarse` one is within a relative 1e-4.
template <bool Coarse = false> QC_INLINE F power_of_two(F x) {
  F least = splat(-127);
  pin(least);  // GCC would compare and blend with a constant
  const F bounded = larger(least, x), shifted = bounded + (ROUNDER + 127), r = bounded - (shifted - (ROUNDER + 127));
  const F series = Coarse ? (r * 0.0550089318f + 0.242210979f) * r + 0.693282929f
                          : (((r * 1.32647274e-3f + 9.67151297e-3f) * r + 0.0555073375f) * r + 0.240222421f) * r +
                                0.693146978f;
  return (series * r + 1.0f) * F(U(shifted) << 23);
}

QC_INLINE F silu(F x) {
  F most = splat(126);
  pin(most);  // as in `power_of_two`
  const F power = x * -LOG2_E;
  return x / (1.0f + power_of_two(most < power ? most : power));
}

QC_INLINE F tanh(F x) {
  const F square = x * x, decay = exp(-2.0f * magnitude(x));
  const F series = ((square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3;
  return square < 0.0625f ? x + x * square * series : with_sign_of((1.0f - decay) / (1.0f + decay), x);
}

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
QC_INLINE F normal_below(F x) {
  const F t = 1.0f / (1.0f + magnitude(x) * (0.3275911f * 0.70710678f));
  const F series = ((((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  const F tail = 0.5f * series * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

QC_INLINE F activate(Activation kind, F x) {
  switch (kind) {
    case Activation::SILU: return silu(x);
    case Activation::GELU: return x * normal_below(x);
    case Activation::GELU_TANH: return x / (1.0f + exp(x * (-1.59576912f - 0.0713548163f * x * x)));
    case Activation::RELU: return x < 0.0f ? F{} : x;
    default: return x;
  }
}

}  // namespace qc
