// What happens to one row of activations on its way to a weight: norm, Hadamard, permutation and rounding.
#pragma once
#include "functions.h"

namespace qc {

struct RowOperands {
  const float *gain, *shift;
  const int* order;
};

// Calls `body(index, count)` for each vector of a row. In all but the last, `count` is the constant LANES.
template <class Body> QC_INLINE void each_vector(int width, Body body) {
  int index = 0;
  for (; index + LANES <= width; index += LANES) body(index, LANES);
  if (index < width) body(index, width - index);
}

inline void normalize(const Transform& transform, const RowOperands& operands, const float* x, int width, float* y) {
  F mean = {}, squares = {};
  if (transform.norm == Norm::LAYER) {
    each_vector(width, [&](int i, int count) { mean += load_some(x + i, count); });
    mean = sum_lanes(mean) / float(width);
  }
  each_vector(width, [&](int i, int count) {
    F centred = load_some(x + i, count) - mean;
    if (count < LANES) centred = lane_numbers() < count ? centred : F{};
    squares += centred * centred;
  });
  const float factor = 1.0f / __builtin_sqrtf(sum_lanes(squares)[0] / float(width) + transform.eps);
  const float *gain = transform.gain ? operands.gain : nullptr, *shift = transform.shift ? operands.shift : nullptr;
  each_vector(width, [&](int i, int count) {
    F value = (load_some(x + i, count) - mean) * factor;
    if (gain) value *= load_some(gain + i, count);
    if (shift) value += load_some(shift + i, count);
    store_some(y + i, value, count);
  });
}

inline void multiply(const float* x, const float* gain, int width, float* y) {
  each_vector(width, [&](int i, int count) {
    store_some(y + i, load_some(x + i, count) * load_some(gain + i, count), count);
  });
}

// The butterflies whose two ends lie in one vector.
template <int Distance = 1> QC_INLINE F hadamard_lanes(F value) {
  if constexpr (Distance == LANES) {
    return value;
  } else {
    const F signs = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
    return hadamard_lanes<2 * Distance>(value * signs + swap_lanes<Distance>(value));
  }
}

// Orthonormal Sylvester transforms of `size` channels each, over `width` channels. `y` may be `x`.
inline void hadamard_run(const float* x, int width, int size, float* y) {
  const float factor = 1.0f / __builtin_sqrtf(float(size));
  int distance = 1;
  if (size >= 4 * LANES) {
    for (int i = 0; i < width; i += 4 * LANES) {
      F v[4];
      QC_UNROLL for (int j = 0; j < 4; j++) v[j] = hadamard_lanes(load<F>(x + i + j * LANES) * factor);
      const F a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
      store(y + i, a + c), store(y + i + LANES, b + d);
      store(y + i + 2 * LANES, a - c), store(y + i + 3 * LANES, b - d);
    }
    distance = 4 * LANES;
  } else if (size >= LANES) {
    for (int i = 0; i < width; i += LANES) store(y + i, hadamard_lanes(load<F>(x + i) * factor));
    distance = LANES;
  } else {
    for (int i = 0; i < width; i++) y[i] = x[i] * factor;
  }
  for (; distance < size; distance *= 2) {
    for (float* block = y; block < y + width; block += 2 * distance) {
      for (float* low = block; low < block + distance; low += LANES) {
        const int count = min(distance, LANES);
        const F a = load_some(low, count), b = load_some(low + distance, count);
        store_some(low, a + b, count), store_some(low + distance, a - b, count);
      }
    }
  }
}

inline void hadamard(const float* x, int width, int block, float* y) {
  for (int done = 0, size = block; done < width; size /= 2) {
    const int run = (width - done) / size * size;
    if (run) hadamard_run(x + done, run, size, y + done);
    done += run;
  }
}

// This is the one part of a prologue that is slow enough for the memory to fall idle.
inline void gather(const float* __restrict x, const int* __restrict order, int width, float* __restrict y,
                   Upcoming upcoming) {
  int i = 0;
  for (; i + 16 <= width; i += 16) {
    upcoming.fetch();
    QC_UNROLL for (int j = i; j < i + 16; j += 2) {
      const u64 pair = load<u64>(order + j);
      y[j] = x[u32(pair)], y[j + 1] = x[pair >> 32];
    }
  }
  for (; i < width; i++) y[i] = x[order[i]];
}

// The row up to its rounding: `x` itself if there is nothing to do, or else `y`. `spare` holds `width` floats.
inline const float* transform_row(const Transform& transform, const RowOperands& operands, const float* x, int width,
                                  float* spare, float* y, Upcoming upcoming = {}) {
  float* next = transform.permute ? spare : y;
  if (transform.norm != Norm::NONE) normalize(transform, operands, x, width, next), x = next;
  else if (transform.gain) multiply(x, operands.gain, width, next), x = next;
  if (transform.hadamard) hadamard(x, width, transform.hadamard, next), x = next;
  if (transform.permute) gather(x, operands.order, width, y, upcoming), x = y;
  return x;
}

// Calls `body(span, first column, columns)` for each span, without a division.
template <class Body> QC_INLINE void each_span(const Layout& layout, Body body) {
  for (int span = 0, group = 0; span < layout.spans; group += layout.group_size) {
    const int end = min(layout.columns, group + layout.group_size);
    for (int i = 0, first = group; i < layout.spans_per_group && span < layout.spans; i++, first += layout.width())
      body(span++, first, max(0, min(layout.width(), end - first)));
  }
}

// One group's grid under a scheme's own rounding. A NaN or an infinity in the group makes its step NaN.
struct Grid {
  float inverse, step, top;

  Grid() = default;
  Grid(const Rounding& rounding, const float* x, int count) : top(float(rounding.top)) {
    I sizes = I(splat(1e-35f));
    each_vector(count, [&](int i, int some) { sizes = larger(sizes, I(magnitude(load_some(x + i, some)))); });
    const float largest = F(max_lanes(sizes))[0];
    inverse = rounding.reach / largest, step = largest / rounding.reach + (largest - largest);
  }

  QC_INLINE I codes(F x) const { return nearest(x * inverse, -top - 1, top); }

  // The last bit of a sum with `rounder` is worth one step of E4M3. The clamp keeps the product out of an fma.
  QC_INLINE F fp8_codes(F x) const {
    const F scaled = larger(x * inverse, splat(-448.0f));
    const F rounder = larger(F(U(scaled) & 0x7f800000), splat(0x1p-6f)) * 0x1.8p20f;
    return scaled + rounder - rounder;
  }
};

// Rounds a row on the scheme's grids, each of which covers whole spans.
inline void round_row(const Layout& layout, const Rounding& rounding, const float* x, RoundedSpans out) {
  Grid grid = {};
  int end = 0;  // of the group that `grid` is for
  each_span(layout, [&](int span, int first, int count) {
    if (count && first >= end) {
      end = min(layout.columns, first + rounding.group_size);
      grid = Grid(rounding, x + first, end - first);
    }
    Rounded& rounded = out[span];
    U sum = {};
    for (int i = 0; i < layout.width(); i += LANES) {
      const I codes = grid.codes(load_some(x + first + i, count - i));
      store_low_bytes(rounded.codes + i, codes);
      sum += U(codes);
    }
    rounded.finish(layout, grid.step, sum);
  });
}

// The floats that the scheme's codes stand for: `x` itself if it rounds nothing, or else `y`, which may be `x`.
inline const float* as_rounded(const Rounding& rounding, const float* x, int width, float* y) {
  if (!rounding.top) return x;
  for (int first = 0; first < width; first += rounding.group_size) {
    const int count = min(rounding.group_size, width - first);
    const Grid grid(rounding, x + first, count);
    each_vector(count, [&](int i, int some) {
      const F values = load_some(x + first + i, some);
      const F codes = rounding.is_fp8() ? grid.fp8_codes(values) : to_float(grid.codes(values));
      store_some(y + first + i, codes * grid.step, some);
    });
  }
  return y;
}

// The row with each span filled up with zeros, as the weight's are. It writes up to LANES floats past the end.
inline void pad_row(const Layout& layout, const float* x, float* out) {
  each_span(layout, [&](int span, int first, int count) {
    for (int i = 0; i < layout.width(); i += LANES)
      store(out + span * layout.width() + i, load_some(x + first + i, count - i));
  });
}

}  // namespace qc
