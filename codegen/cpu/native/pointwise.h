// The pointwise functions of a step, with torch's results for NaN and the infinities.
#pragma once
#include "rows.h"

namespace qc {

// This mirrors qcompile/runtime/cpu/instructions.py. It starts as `Activation` does.
enum class Function : int {
  SILU = 1, GELU, GELU_TANH, RELU, TANH, SIGMOID, EXP, EXPM1, LOG, LOG1P, SQRT, ERF, SIN, COS, ABS, FLOOR, ROUND,
  ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MAXIMUM, MINIMUM, LESS, LESS_OR_EQUAL, EQUAL, UNEQUAL, SECOND, WHERE,
};

constexpr float INFINITE = __builtin_inff();

// e^x over the whole range, where `exp` stops at both ends.
QC_INLINE F full_exp(F x) {
  const F root = exp(0.5f * x);
  return root * root;
}

// ln(2^n m) = n ln(2) + 2 atanh((m - 1) / (m + 1)), with m between sqrt(1/2) and sqrt(2).
QC_INLINE F log(F x) {
  const I is_subnormal = x < 0x1p-126f;
  const F normal = is_subnormal ? x * 0x1p24f : x;
  const I exponent = (I(normal) - 0x3f3504f3) >> 23;
  const F m = F(U(normal) - (U(exponent) << 23)), n = to_float(exponent - (is_subnormal & 24));
  const F s = (m - 1.0f) / (m + 1.0f), square = s * s;
  const F series = (((square * (2.0f / 9) + 2.0f / 7) * square + 2.0f / 5) * square + 2.0f / 3) * square + 2.0f;
  const F y = n * 0.693359375f + (s * series - n * 2.12194440e-4f);
  return x > 0.0f ? (x < INFINITE ? y : x) : x == 0.0f ? splat(-INFINITE) : splat(__builtin_nanf(""));
}

// The quotient makes up for the rounding of 1 + x.
QC_INLINE F log1p(F x) {
  const F sum = 1.0f + x;
  return (sum == 1.0f) | (x == INFINITE) ? x : log(sum) * (x / (sum - 1.0f));
}

QC_INLINE F rounded(F x) {
  return magnitude(x) < 0x1p23f ? with_sign_of(magnitude(x) + 0x1p23f - 0x1p23f, x) : x;
}

QC_INLINE F truth(I holds) { return holds ? splat(1) : F{}; }

// The functions that are rare enough for the C library, a lane at a time.
inline F by_lane(Function function, F x, F y) {
  QC_LOOP for (int lane = 0; lane < LANES; lane++) {
    const float value = x[lane];
    x[lane] = function == Function::SQRT    ? __builtin_sqrtf(value)
              : function == Function::EXPM1 ? __builtin_expm1f(value)
              : function == Function::ERF   ? __builtin_erff(value)
              : function == Function::SIN   ? __builtin_sinf(value)
              : function == Function::COS   ? __builtin_cosf(value)
                                            : __builtin_powf(value, y[lane]);
  }
  return x;
}

inline F elementary(Function function, F x, F y) {
  switch (function) {
    case Function::TANH: return tanh(x);
    case Function::SIGMOID: return 1.0f / (1.0f + full_exp(-x));
    case Function::EXP: return full_exp(x);
    case Function::LOG: return log(x);
    case Function::LOG1P: return log1p(x);
    case Function::ABS: return magnitude(x);
    case Function::FLOOR: return rounded(x) - truth(rounded(x) > x);
    case Function::ROUND: return rounded(x);
    case Function::LESS: return truth(x < y);
    case Function::LESS_OR_EQUAL: return truth(x <= y);
    case Function::EQUAL: return truth(x == y);
    case Function::UNEQUAL: return truth(x != y);
    default: return function <= Function::RELU ? activate(Activation(function), x) : by_lane(function, x, y);
  }
}

// A function of one value ignores `y`.
QC_INLINE F apply(Function function, F x, F y) {
  switch (function) {
    case Function::ADD: return x + y;
    case Function::SUBTRACT: return x - y;
    case Function::MULTIPLY: return x * y;
    case Function::DIVIDE: return x / y;
    case Function::MAXIMUM: return (x < y) | (y != y) ? y : x;
    case Function::MINIMUM: return (x > y) | (y != y) ? y : x;
    case Function::SECOND: return y;
    default: return elementary(function, x, y);
  }
}

// Values that lie `stride` apart. A stride of 0 repeats one value, and no `data` gives zeros.
struct Strided {
  const float* data;
  i64 stride;

  QC_INLINE F at(int first, int count) const {
    if (!stride) return data ? splat(*data) : F{};
    if (stride == 1) return load_some(data + first, count);
    float lanes[LANES] = {};
    QC_LOOP for (int lane = 0; lane < min(count, LANES); lane++) lanes[lane] = data[(first + lane) * stride];
    return load<F>(lanes);
  }
};

inline void pointwise(Function function, Strided a, Strided b, Strided c, int width, float* y) {
  int i = 0;
  if ((function == Function::ADD || function == Function::MULTIPLY) && a.stride == 1 && u64(b.stride) <= 1) {
    for (; i + LANES <= width; i += LANES) {  // the usual case, with few branches
      const F first = load<F>(a.data + i), second = b.stride ? load<F>(b.data + i) : splat(*b.data);
      store(y + i, function == Function::ADD ? first + second : first * second);
    }
  }
  for (; i < width; i += LANES) {
    const F first = a.at(i, width - i), second = b.at(i, width - i);
    const F result = function == Function::WHERE ? (first != 0.0f ? second : c.at(i, width - i))
                                                 : apply(function, first, second);
    store_some(y + i, result, width - i);
  }
}

}  // namespace qc
