// What the step's row instructions do to one piece of a token's row. Indices are floats, like all else in a row.
#pragma once
#include "pointwise.h"

namespace qc {

inline bool is_index(float index, i64 size) { return index >= 0 && index < size; }

// Torch raises an error for an index that is out of range. A step cannot stop halfway, so it gives NaN.
inline void spoil(int width, float* y) {
  for (int i = 0; i < width; i++) y[i] = __builtin_nanf("");
}

QC_INLINE void copy(const float* x, int width, float* y) {
  if (width == 1) *y = *x;
  else __builtin_memcpy(y, x, width * sizeof(float));
}

inline void rope(const float* x, const float* cos, const float* sin, int half, float* y) {
  each_vector(half, [&](int i, int count) QC_LAMBDA {
    const auto at = [&](const float* row) QC_LAMBDA { return load_some(row + i, count); };
    const F low = at(x), high = at(x + half);
    const F first = low * at(cos) - high * at(sin), second = high * at(cos + half) + low * at(sin + half);
    store_some(y + i, first, count), store_some(y + half + i, second, count);
  });
}

inline void softmax(const float* x, int width, float* y) {
  const auto at = [&](int i, int count) {
    return lane_numbers() < count ? load_some(x + i, count) : splat(-__builtin_inff());
  };
  F top = at(0, width), total = {};
  each_vector(width, [&](int i, int count) { top = larger(top, at(i, count)); });
  top = max_lanes(top);
  each_vector(width, [&](int i, int count) { total += exp(at(i, count) - top); });
  total = sum_lanes(total);
  each_vector(width, [&](int i, int count) { store_some(y + i, exp(at(i, count) - top) / total, count); });
}

// The `count` largest of `width` values, largest first, and then their places. NaN is the largest value, as in torch,
// and equal values keep their order.
inline void top_k(const float* x, int width, int count, float* y) {
  float* places = y + count;
  for (int i = 0; i < width; i++) {
    int at = min(i, count);
    for (; at && y[at - 1] == y[at - 1] && !(x[i] <= y[at - 1]); at--)
      if (at < count) y[at] = y[at - 1], places[at] = places[at - 1];
    if (at < count) y[at] = x[i], places[at] = i;
  }
}

// `function` is ADD, MULTIPLY, MAXIMUM or MINIMUM.
inline void reduce(Function function, const float* x, int width, float* y) {
  const float neutral = function == Function::ADD ? 0.0f : function == Function::MULTIPLY ? 1.0f : *x;
  F total = splat(neutral);
  each_vector(width, [&](int i, int count) {
    total = apply(function, total, lane_numbers() < count ? load_some(x + i, count) : splat(neutral));
  });
  F result = splat(total[0]);
  QC_LOOP for (int lane = 1; lane < min(width, LANES); lane++) result = apply(function, result, splat(total[lane]));
  *y = result[0];
}

inline void dot(const float* x, const float* rows, int size, int stride, int count, float* y) {
  for (int row = 0; row < count; row++, rows += stride) {
    F total = {};
    each_vector(size, [&](int i, int some) { total += load_some(x + i, some) * load_some(rows + i, some); });
    y[row] = sum_lanes(total)[0];
  }
}

inline void pick(const float* runs, int size, int depth, const float* indices, int count, float* y) {
  for (int i = 0; i < count; i++, y += depth)
    is_index(indices[i], size) ? copy(runs + i64(indices[i]) * depth, depth, y) : spoil(depth, y);
}

// Writes the columns [first, end) of the result.
inline void scatter(Function function, const float* x, int width, const float* indices, const float* values, int count,
                    int first, int end, float* y) {
  copy(x + first, end - first, y + first);
  for (int i = 0; i < count; i++) {
    if (!is_index(indices[i], width)) return spoil(end - first, y + first);
    if (u32(int(indices[i]) - first) >= u32(end - first)) continue;
    float& place = y[int(indices[i])];
    place = apply(function, splat(place), splat(values[i]))[0];
  }
}

}  // namespace qc
