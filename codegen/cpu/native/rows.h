// What happens to one row of activations on its way to a weight: norm, Hadamard, permutation and rounding.
#pragma once
#include "functions.h"

namespace qc {

struct RowOperands {
  const float *gain, *shift;
  const int* order;
  const u16* short_order;  // the same, or null. Each thread reads all of it for each token, so its size is felt
};

// Calls `body(index, count)` for each vector of a row. In all but the last, `count` is the constant LANES.
template <class Body> QC_INLINE void each_vector(int width, Body body) {
  int index = 0;
  for (; index + LANES <= width; index += LANES) body(index, LANES);
  if (index < width) body(index, width - index);
}

// Calls `body(index, count, chain)` like `each_vector`. Successive vectors have different chains, so that sums need not
// wait for each other. In decoding the memory would be idle here, so each round of them asks for `upcoming` weights.
constexpr int CHAINS = 4;

template <class Body> QC_INLINE void each_chained(int width, Upcoming& upcoming, Body body) {
  Upcoming ahead = upcoming;
  int index = 0;
  for (; index + CHAINS * LANES <= width; index += CHAINS * LANES, ahead.fetch())
    QC_UNROLL for (int chain = 0; chain < CHAINS; chain++) body(index + chain * LANES, LANES, chain);
  QC_LOOP for (; index < width; index += LANES) body(index, min(LANES, width - index), 0);
  upcoming.next = ahead.next;
}

QC_INLINE F sum_chains(const F (&sums)[CHAINS]) { return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])); }

inline void normalize(const Transform& transform, const RowOperands& operands, const float* x, int width, float* y,
                      Upcoming& upcoming) {
  F sums[CHAINS] = {}, squares[CHAINS] = {};
  if (transform.norm == Norm::LAYER)
    each_chained(width, upcoming, [&](int i, int count, int chain) QC_LAMBDA {
      sums[chain] += load_some(x + i, count);
    });
  const F mean = transform.norm == Norm::LAYER ? sum_chains(sums) / float(width) : F{};
  each_chained(width, upcoming, [&](int i, int count, int chain) QC_LAMBDA {
    F centred = load_some(x + i, count) - mean;
    if (count < LANES) centred = lane_numbers() < count ? centred : F{};
    squares[chain] += centred * centred;
  });
  const float factor = 1.0f / __builtin_sqrtf(sum_chains(squares)[0] / float(width) + transform.eps);
  const float *gain = transform.gain ? operands.gain : nullptr, *shift = transform.shift ? operands.shift : nullptr;
  each_chained(width, upcoming, [&](int i, int count, int) QC_LAMBDA {
    F value = (load_some(x + i, count) - mean) * factor;
    if (gain) value *= load_some(gain + i, count);
    if (shift) value += load_some(shift + i, count);
    store_some(y + i, value, count);
  });
}

inline void multiply(const float* x, const float* gain, int width, float* y, Upcoming& upcoming) {
  each_chained(width, upcoming, [&](int i, int count, int) QC_LAMBDA {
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

// The butterflies among each `Count` vectors that lie `distance` apart. The `First` pass also scales the vectors, and
// does the butterflies within them.
template <int Count, bool First>
QC_INLINE void hadamard_pass(const float* x, int width, int distance, float factor, float* y, Upcoming& upcoming) {
  Upcoming ahead = upcoming;
  for (int block = 0; block < width; block += Count * distance) {
    for (int i = block; i < block + distance; i += LANES, ahead.fetch<ceil_div(Count, 4)>()) {
      F v[Count];
      QC_UNROLL for (int j = 0; j < Count; j++) v[j] = load<F>(x + i + j * distance);
      QC_UNROLL for (int j = 0; First && j < Count; j++) v[j] = hadamard_lanes(v[j] * factor);
      QC_UNROLL for (int apart = 1; apart < Count; apart *= 2) {
        QC_UNROLL for (int j = 0; j < Count; j++) {
          const F low = v[j & ~apart], high = v[j | apart];
          if (j & apart) v[j - apart] = low + high, v[j] = low - high;
        }
      }
      QC_UNROLL for (int j = 0; j < Count; j++) store(y + i + j * distance, v[j]);
    }
  }
  upcoming.next = ahead.next;
}

// Orthonormal Sylvester transforms of `size` channels each, over `width` channels. `y` may be `x`.
inline void hadamard_run(const float* x, int width, int size, float* y, Upcoming& upcoming) {
  constexpr int WIDE = min(8, 64 / LANES);  // so that the usual block takes one pass
  const float factor = 1.0f / __builtin_sqrtf(float(size));
  if (size < LANES) {
    for (int i = 0; i < width; i++) y[i] = x[i] * factor;
    for (int distance = 1; distance < size; distance *= 2) {
      for (int i = 0; i < width; i++) {
        const float low = y[i & ~distance], high = y[i | distance];
        if (i & distance) y[i - distance] = low + high, y[i] = low - high;
      }
    }
    return;
  }
  int distance = size >= WIDE * LANES ? WIDE * LANES : LANES;
  if (distance > LANES) hadamard_pass<WIDE, true>(x, width, LANES, factor, y, upcoming);
  else hadamard_pass<1, true>(x, width, LANES, factor, y, upcoming);
  for (; 4 * distance <= size; distance *= 4) hadamard_pass<4, false>(y, width, distance, 1, y, upcoming);
  if (distance < size) hadamard_pass<2, false>(y, width, distance, 1, y, upcoming);
}

inline void hadamard(const float* x, int width, int block, float* y, Upcoming& upcoming) {
  for (int done = 0, size = block; done < width; size /= 2) {
    const int run = (width - done) & -size;
    if (run) hadamard_run(x + done, run, size, y + done, upcoming);
    done += run;
  }
}

template <class Index>
void gather(const float* __restrict x, const Index* __restrict order, int width, float* __restrict y,
            Upcoming& upcoming) {
  constexpr int BITS = 8 * sizeof(Index);
  const auto pair = [&](int i) { return BITS == 16 ? load<u32>(order + i) : load<u64>(order + i); };
  Upcoming ahead = upcoming;
  int i = 0;
  for (; i + 16 <= width; i += 16, ahead.fetch()) {
    QC_UNROLL for (int j = i; j < i + 16; j += 4) {  // with few loads and stores, which limit it
      typedef float Four __attribute__((vector_size(16)));
      const u64 low = pair(j), high = pair(j + 2);
      store(y + j, Four{x[Index(low)], x[low >> BITS], x[Index(high)], x[high >> BITS]});
    }
  }
  for (; i < width; i++) y[i] = x[order[i]];
  upcoming.next = ahead.next;
}

// The row up to its rounding: `x` itself if there is nothing to do, or else `y`. `spare` holds `width` floats.
inline const float* transform_row(const Transform& transform, const RowOperands& operands, const float* x, int width,
                                  float* spare, float* y, Upcoming& upcoming) {
  float* next = transform.permute ? spare : y;
  if (transform.norm != Norm::NONE) normalize(transform, operands, x, width, next, upcoming), x = next;
  else if (transform.gain) multiply(x, operands.gain, width, next, upcoming), x = next;
  if (transform.hadamard) hadamard(x, width, transform.hadamard, next, upcoming), x = next;
  if (!transform.permute) return x;
  if (operands.short_order) gather(x, operands.short_order, width, y, upcoming);
  else gather(x, operands.order, width, y, upcoming);
  return y;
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
