// Attention's softmax, a block of keys at a time.
//
// Scores are powers of 2. Weights are relative to a *reference*, which is one of the query's scores so far and at most
// MARGIN below the highest. It seldom has to rise, so most blocks need no maximum across lanes and rescale nothing.
#pragma once
#include "cache.h"

namespace qc {

// A query's running result: its weighted values, a vector of partial sums of the weights, and one of the reference.
struct Running {
  static constexpr float LOWEST = -3e38f, MARGIN = 16;
  float* sums;
  int width;

  static constexpr int floats(int width) { return width + 2 * LANES; }
  F& mass() const { return *reinterpret_cast<F*>(sums + width); }
  F& reference() const { return *reinterpret_cast<F*>(sums + width + LANES); }

  void clear() const {
    for (int i = 0; i <= width; i += LANES) store(sums + i, F{});
    reference() = splat(LOWEST);
  }

  QC_INLINE void raise(F top) const {
    if (reference()[0] > LOWEST) {
      const F keep = power_of_two(reference() - top);
      for (int i = 0; i <= width; i += LANES) store(sums + i, load<F>(sums + i) * keep);
    }
    reference() = top;
  }

  // Adds the result for later keys. There is one copy of this code, so that it always rounds alike.
  __attribute__((noinline)) void merge(Running later) const {
    const F rise = later.reference() - reference(), factor = power_of_two(-magnitude(rise));
    const float *high = rise[0] > 0 ? later.sums : sums, *low = rise[0] > 0 ? sums : later.sums;
    for (int i = 0; i <= width; i += LANES) store(sums + i, load<F>(high + i) + load<F>(low + i) * factor);
    reference() = load<F>(high + width + LANES);
  }

  // Writes the first `count` channels. A `sink` is one more score, as a power of e, which has no value.
  void write(const float* sink, int count, float* out) const {
    float total = sum_lanes(mass())[0];
    if (sink) total += exp(*sink - reference() * (1 / LOG2_E))[0];
    const float factor = total == 0 ? 0 : 1 / total;
    for (int i = 0; i < count; i += LANES) store_some(out + i, load<F>(sums + i) * factor, count - i);
  }
};

// Takes a row from its products with one block's keys to the weights that multiply that block's values.
//
// A slot's grids are applied here, and not to its codes: q . (low + step u) is low sum(q) + step (q . u), and likewise
// for the weighted values.
template <Storage Stored> class Weigher {
 public:
  static constexpr int VECTORS = BLOCK / LANES;

  // The slots from `live` on may hold anything.
  QC_INLINE Weigher(const u8* grids, int live) {
    for (int run = 0; run < grid_runs(Stored); run++)
      for (int v = 0; v < VECTORS; v++) {
        const F held = load_floats<Type::BF16>(grids + 2 * (run * BLOCK + v * LANES));
        grids_[run][v] = lane_numbers() < live - v * LANES ? held : F{};
      }
  }

  // `of_query` is the query's step with SHORTS, and the sum of its channels with other codes.
  QC_INLINE F score(const float* products, int v, float of_query) const {
    const F product = load<F>(products + v * LANES);
    if constexpr (Stored == Storage::SHORTS) return product * grids_[KEY_STEPS][v] * of_query;
    else if constexpr (IS_PACKED) return product * grids_[KEY_STEPS][v] + grids_[KEY_LOWS][v] * of_query;
    else return product;
  }

  // Adds the scores to a running softmax, and writes their weights. Gives partial sums of those, for `finish`.
  QC_INLINE F weigh(const F (&scores)[VECTORS], Running running, float* row) const {
    const F top = combined(scores, [](F a, F b) { return larger(a, b); });
    if (lane_bits(top > running.reference() + Running::MARGIN)) running.raise(max_lanes(top));
    const F reference = running.reference();
    F weights[VECTORS];
    QC_UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = power_of_two<IS_ROUNDED>(scores[v] - reference);
    running.mass() += sum(weights);
    if constexpr (IS_PACKED) {
      F lows[VECTORS];
      QC_UNROLL for (int v = 0; v < VECTORS; v++) lows[v] = weights[v] * grids_[VALUE_LOWS][v];
      const F offset = sum_lanes(sum(lows));
      for (int i = 0; i < running.width; i += LANES) store(running.sums + i, load<F>(running.sums + i) + offset);
    }
    if constexpr (IS_PACKED || IS_ROUNDED) {
      QC_UNROLL for (int v = 0; v < VECTORS; v++) weights[v] *= grids_[VALUE_STEPS][v];
    }
    QC_UNROLL for (int v = 0; v < VECTORS; v++) store(row + v * LANES, weights[v]);
    return sum(weights);
  }

  // Writes the factor for each row's weighted values. With SHORTS it rounds the weights to 16 bits, paired as the
  // values are. The even slots' codes sum to about TOP at most, and so do the odd slots'. So each code fits, and no sum
  // of products with the values' codes passes 2^31. These are loops of their own so that many rows' latencies overlap.
  static QC_INLINE void finish(Matrix weights, int rows, F* sums, float* factors) {
    constexpr float TOP = 32700, PARTNER = ROUNDER + (0x10000 - 0x4b40);  // which cancels ROUNDER's high half
    for (int row = 0; row < rows; row++) {
      F half = sums[row];
      if constexpr (LANES > 8) half += swap_lanes<8>(half);
      if constexpr (LANES > 4) half += swap_lanes<4>(half);
      half += swap_lanes<2>(half);
      const F most = larger(half, swap_lanes<1>(half)) + 1e-30f;
      factors[row] = IS_ROUNDED ? most[0] * (1 / TOP) : 1;
      if constexpr (IS_ROUNDED) sums[row] = TOP / most;
    }
    for (int row = 0; IS_ROUNDED && row < rows; row++) {
      QC_UNROLL for (int i = 0; i < BLOCK; i += 2 * LANES) {
        const F low = load<F>(weights[row] + i) * sums[row] + ROUNDER;
        store(weights[row] + i / 2, U(low) + (U(load<F>(weights[row] + i + LANES) * sums[row] + PARTNER) << 16));
      }
    }
  }

 private:
  static constexpr bool IS_ROUNDED = Stored == Storage::SHORTS;
  static constexpr bool IS_PACKED = Stored == Storage::BYTES || Stored == Storage::NIBBLES;
  F grids_[max(1, grid_runs(Stored))][VECTORS];

  template <int Count = VECTORS, class Combine> static QC_INLINE F combined(const F* all, Combine combine) {
    if constexpr (Count == 1) return *all;
    else return combine(combined<Count / 2>(all, combine), combined<Count / 2>(all + Count / 2, combine));
  }

  static QC_INLINE F sum(const F* all) {
    return combined(all, [](F a, F b) { return a + b; });
  }
};

}  // namespace qc
