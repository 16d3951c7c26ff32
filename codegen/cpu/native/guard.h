// Rounding to int8 that the scheme did not ask for, and the two guards that keep its error near a Gaussian row's, which
// is 0.6% of the output.
//
// Before the product, values far above the row's ordinary ones are left out of the rounding and multiplied in float.
// That is cheap, and enough for a few outliers. After the product, the error that rounding is expected to have added to
// a tile's sums is compared with those sums, and a tile that fails is computed again in float. That catches whatever
// else the weights ignore or cancel: many outliers, an offset, or an outlier that a rotation has spread out.
//
// The estimate takes a weight's mean square in a tile and a span to be the tile's gain times the span's profile, and
// the errors to be independent but for their mean.
#pragma once
#include "rows.h"

namespace qc {

struct Guard {
  float outlier;    // a value is an outlier above this many times the mean magnitude of the ordinary ones
  float tolerance;  // of the expected error, over the norm of a tile's sums

  // Narrow weights have an error many times the tolerance, so less time is spent on their inputs. In a span of 16
  // columns, a large value coarsens few others.
  static constexpr Guard of(const Layout& layout) {
    return layout.bits <= 4 ? Guard{10, 0.02f} : Guard{layout.quads <= 4 ? 10.0f : 7.0f, 0.015f};
  }
};

// At most one value in four is left out of a span. With more, it is merely a span of large values.
constexpr int most_outliers(const Layout& layout) { return layout.spans * layout.quads; }

// The magnitude above which a value is an outlier. Zeros round exactly, so they do not count as ordinary values.
inline float outlier_limit(const float* x, int width, float ratio, Upcoming& upcoming) {
  for (float limit = __builtin_inff();;) {
    F totals[CHAINS] = {};
    I top = {}, count = {};
    each_chained(width, upcoming, [&](int i, int some, int chain) QC_LAMBDA {
      const F own = magnitude(load_some(x + i, some)), size = F(I(own) & (own <= limit));
      totals[chain] += size, top = larger(top, I(size)), count -= I(size) > 0;
    });
    const float sum = sum_chains(totals)[0], largest = F(max_lanes(top))[0];
    limit = ratio * (sum / float(sum_lanes(count)[0]));
    if (!(2 * limit < largest)) return limit;  // or else outliers may have raised the mean, and hide others
  }
}

// What rounding did to a span. The lanes of `inexact` and of `drift` are to be summed.
struct SpanError {
  F step, inexact;  // the number of values that are not zero, since zeros round exactly
  F drift;          // the errors
  u64 outliers;     // a bit for each column that was left out

  // The squared steps of the inexact values, each times `weight`.
  QC_INLINE F noise(float weight) const { return inexact * (step * weight) * step; }
};

template <int Vectors> QC_INLINE I largest_in_lanes(const F (&values)[Vectors]) {
  I top = I(splat(1e-35f));  // magnitudes are compared as integers, among which NaN is the largest
  QC_UNROLL for (int v = 0; v < Vectors; v++) top = larger(top, I(magnitude(values[v])));
  return top;
}

// Each lane gets the sum of `part(vector)` over the columns that share its 16 bits in a run of `Quads` quads: two
// neighbouring columns of each quad. `first` is the run's first vector, or the vector that it lies in.
template <int Quads, class Part> QC_INLINE auto sum_neighbours(int first, Part part) {
  auto sum = part(first);
  QC_UNROLL for (int v = 1; v < 4 * Quads / LANES; v++) sum += part(first + v);
  if constexpr (Quads >= 4 && LANES > 8) sum += swap_lanes<8>(sum);
  if constexpr (Quads >= 2 && LANES > 4) sum += swap_lanes<4>(sum);
  return sum + swap_lanes<1>(sum);
}

template <int Quads, int Vectors, class Part> QC_INLINE I largest_sum(Part part) {
  I top = {};
  QC_UNROLL for (int v = 0; v < Vectors; v += max(1, 4 * Quads / LANES))
    top = larger(top, I(magnitude(sum_neighbours<Quads>(v, part))));
  return top;
}

// Like `largest_in_lanes`, for the sums that `Layout::dot_bits` relies on. With levels of 4 to 7 bits, a sum of
// `256 >> bits` quads fits 16 bits if its activations' magnitudes round to at most 128 for each quad. With 8 bits, two
// neighbours' sum must round to at most 128, and a centred sum's magnitudes to 258. Few Gaussian values are near the
// largest, so the step seldom grows, and always by less than double.
template <int Vectors> QC_INLINE I largest_neighbours(const F (&values)[Vectors], const Layout& layout) {
  const auto sizes = [&](int v) { return magnitude(values[v]); };
  const auto mean = [&](auto largest, int quads) { return I(F(largest) * (1.0f / quads)); };
  constexpr int MOST = Vectors * LANES / 4;
  if (layout.level_bits == 4) return mean(largest_sum<min(16, MOST), Vectors>(sizes), 16);
  if (layout.level_bits == 5) return mean(largest_sum<min(8, MOST), Vectors>(sizes), 8);
  if (layout.level_bits == 6) return mean(largest_sum<4, Vectors>(sizes), 4);
  if (layout.level_bits == 7) return mean(largest_sum<2, Vectors>(sizes), 2);
  const I pairs = largest_sum<1, Vectors>([&](int v) { return values[v]; });
  return layout.centre(true) ? larger(pairs, I(F(largest_sum<CENTRED_QUADS, Vectors>(sizes)) * 0.5f)) : pairs;
}

// Stores what `Rounded::starts` reads.
template <int Vectors> QC_INLINE void store_starts(const U (&codes)[Vectors], int centre, Rounded& out) {
  QC_UNROLL for (int v = 0; v < Vectors; v += 4 * CENTRED_QUADS / LANES) {
    const U sums = sum_neighbours<CENTRED_QUADS>(v, [&](int index) { return codes[index]; });
    const u32 starts = (-centre * sums[0] & 0xffff) | -centre * sums[2] << 16;
    store(out.codes + Vectors * LANES + v * LANES / CENTRED_QUADS, starts);
  }
}

// Zeroes the values above `limit` and gives their columns, unless there are more than `most`.
template <int Vectors> QC_INLINE u64 set_aside(F (&values)[Vectors], float limit, int most) {
  u64 columns = 0;
  QC_UNROLL for (int v = 0; v < Vectors; v++) columns |= u64(lane_bits(magnitude(values[v]) > limit)) << v * LANES;
  if (__builtin_popcountll(columns) > most) return 0;
  QC_UNROLL for (int v = 0; v < Vectors; v++) values[v] = magnitude(values[v]) > limit ? F{} : values[v];
  return columns;
}

// A NaN or an infinity makes the step NaN, which no tile accepts.
template <int Vectors>
QC_INLINE SpanError round_vectors(const Layout& layout, const float* x, float limit, Rounded& out) {
  F values[Vectors];
  QC_UNROLL for (int v = 0; v < Vectors; v++) values[v] = load<F>(x + v * LANES);
  I top = largest_in_lanes(values);
  u64 outliers = 0;
  if (lane_bits(F(top) > limit) && (outliers = set_aside(values, limit, layout.quads))) top = largest_in_lanes(values);
  const F largest = F(max_lanes(top));
  float reach = 127;  // what the largest value is scaled to
  if (layout.limits_neighbours()) {
    if (const I needed = largest_neighbours(values, layout); lane_bits(needed > I(largest))) {
      const F most = 127 * (largest / F(max_lanes(needed)));
      reach = layout.level_bits == 8 ? most[0] : float(nearest(most - 0.5f, 1, 127)[0]);  // so equal values are exact
    }
  }
  const F inverse = splat(reach / largest[0]), step = largest * (1.0f / reach) + (largest - largest);
  U codes[Vectors], sum = {};
  I inexact = {};
  F exact_sum = {};
  QC_UNROLL for (int v = 0; v < Vectors; v++) {
    codes[v] = U(values[v] * inverse + ROUNDER) - U(splat(ROUNDER));
    sum += codes[v], exact_sum += values[v], inexact -= values[v] != 0;
  }
  store_low_bytes(out.codes, codes);
  out.finish(layout, step[0], sum);
  if constexpr (Vectors * LANES < SPAN)
    if (const int centre = layout.centre(true)) store_starts(codes, centre, out);
  const F counted = larger(splat(1e-15f), step);  // whose square does not vanish
  return {counted, to_float(inexact), exact_sum - to_float(I(sum)) * step, outliers};
}

// The vectors that a span's codes have room for.
constexpr int span_vectors(int quads) { return code_bytes(quads) / LANES; }

// Rounds the `count` values of a span with a step of their own, but for those above `limit`.
template <int Vectors>
QC_INLINE SpanError round_span(const Layout& layout, const float* x, int count, float limit, Rounded& out) {
  float padded[Vectors * LANES];
  if (__builtin_expect(count < Vectors * LANES, 0)) {
    QC_LOOP for (int i = 0; i < Vectors * LANES; i += LANES) store(padded + i, load_some(x + i, count - i));
    x = padded;
  }
  return round_vectors<Vectors>(layout, x, limit, out);
}

// The first guard. It rounds a row with a step for each span, and appends what it leaves out to a list.
class RowRounder {
 public:
  RowRounder(const Layout& layout, const u8* weight, int row, Outlier* list)
      : layout_(layout), profile_(weight + layout.profile_offset()), row_(row), end_(list) {}

  template <int Vectors> RowError round(const float* x, RoundedSpans out, Upcoming& upcoming) {
    const float limit = outlier_limit(x, layout_.columns, Guard::of(layout_).outlier, upcoming);
    F noise = {}, drift = {};
    each_span(layout_, [&](int span, int first, int count) QC_LAMBDA {
      upcoming.fetch<ceil_div(Vectors, 3)>();
      const SpanError error = round_span<Vectors>(layout_, x + first, count, limit, out[span]);
      noise += error.noise(profile(span)), drift += error.drift;
      if (error.outliers) list(x + first, span, error.outliers);
    });
    return error(sum_lanes(noise)[0], sum_lanes(drift)[0]);
  }

  // An error is uniform within half a step, so its mean square is a twelfth of the step's square.
  static RowError error(float squared_steps, float drift) { return {squared_steps * (1.0f / 12), drift * drift}; }

  float profile(int span) const { return load<float>(profile_ + span * sizeof(float)); }

  // Appends these `columns` of a span, whose values are at `x`.
  QC_INLINE void list(const float* x, int span, u64 columns) {
    const u32 bundle = u32(span) / layout_.spans_per_bundle, within = u32(span) % layout_.spans_per_bundle;
    for (const u32 codes = layout_.codes_offset(bundle); columns; columns &= columns - 1) {
      const u32 column = __builtin_ctzll(columns), bit = (within * layout_.quads + column / 4) * layout_.bits;
      *end_++ = {x[column], row_, codes + bit / 8 * LINE, column % 4 * 8 + bit % 8, span * SPAN + column};
    }
  }

  Outlier* end() const { return end_; }

 private:
  const Layout layout_;
  const u8* profile_;
  u32 row_;
  Outlier* end_;
};

// Copies outliers to `out` in the order of their spans, so that a kernel reads each span's scales once. Those of one
// row keep their order. `starts` has room for one more than the `spans`.
inline void sort_by_span(const Outlier* begin, const Outlier* end, int spans, int* starts, Outlier* out) {
  __builtin_memset(starts, 0, (spans + 1) * sizeof(int));
  for (const Outlier* x = begin; x < end; x++) starts[x->place / SPAN + 1]++;
  for (int span = 0; span < spans; span++) starts[span + 1] += starts[span];
  for (const Outlier* x = begin; x < end; x++) out[starts[x->place / SPAN]++] = *x;
}

// The second guard, which a generated kernel instantiates. Rounding adds a row's noise and drift, each times a tile's
// gain for it, to the sum of the tile's squared errors. Each lane judges a tile, so a pair of lanes a run of PANEL sums.
template <const Layout& L, bool Biased, bool Logits> struct Check {
  static int failures(const u8* weight, const float* bias, const RowError* errors, const Sums& sums, int* failed) {
    const int runs = sums.rows * sums.panels, across = sums.panels > 1;
    int count = 0;
    QC_LOOP for (int run = 0, some; run < runs; run += some) {
      const Check check = {sums.data + run * PANEL, bias, sums.panel + across * run, across};
      const RowError* error = errors + sums.row + !across * run;
      some = runs - run < LANES / 2 ? 1 : LANES / 2;
      u32 tiles = some == 1 ? check.failing<2>(weight, error) : check.failing<LANES>(weight, error);
      for (tiles = (tiles | tiles >> 1) & 0x5555; tiles; tiles &= tiles - 1)
        failed[count++] = run + __builtin_ctz(tiles) / 2;
    }
    return count;
  }

  const float *sums, *bias;
  int panel, across;  // 1 if each run is of the next panel, and 0 if it is of the next row

  // A bit for each tile whose sums are too small for their error, or are NaN. A bias may cancel the sums and leave the
  // error, so they are judged with it. A large bias says nothing of the input, so they are also judged without.
  template <int Tiles> QC_INLINE u32 failing(const u8* weight, const RowError* error) const {
    constexpr float TOLERANCE = Guard::of(L).tolerance;
    const F errors = pairs(error, Tiles > 2 && !across);
    const F first = pairs(weight + L.gains_offset(panel), Tiles > 2 && across);
    const F second = pairs(weight + L.gains_offset(panel + L.panels()), Tiles > 2 && across);
    const F expected = sum_pairs<1>(errors * first, errors * second);
    F least = expected * (1 / (TOLERANCE * TOLERANCE));
    // A softmax feels only absolute errors. One of 0.04 in every logit would add a KL divergence of 0.0008.
    if constexpr (Logits) least = expected < TILE * 0.04f * 0.04f ? least * (1 / (2.5f * 2.5f)) : least;
    I passes = sum_from<Tiles>(squares<Tiles, false>(0)) - least >= 0;
    if constexpr (Biased) passes &= sum_from<Tiles>(squares<Tiles, true>(0)) - least >= 0;
    return ~lane_bits(passes) & ((1u << Tiles) - 1);
  }

  // Lane i has a part of the sum of squares of `tile + i % Tiles`. No sum's order depends on `Tiles`.
  template <int Tiles, bool WithBias> QC_INLINE F squares(int tile) const {
    if constexpr (Tiles > 1) {
      constexpr int HALF = Tiles / 2;
      return sum_pairs<HALF>(squares<HALF, WithBias>(tile), squares<HALF, WithBias>(tile + HALF));
    } else {
      const int output = (panel + tile / 2 * across + tile % 2 * L.panels()) * TILE;
      F total = {};
      QC_UNROLL for (int lane = 0; lane < TILE; lane += LANES) {
        F value = load<F>(sums + tile * TILE + lane);
        if (WithBias) value += load_some(bias + output + lane, L.rows % PANEL ? L.rows - output - lane : LANES);
        total = value * value + total;
      }
      return total;
    }
  }

  // Adds lanes that lie `Distance` apart: those of `a` in the lower one's place, and those of `b` in the upper one's.
  template <int Distance> static QC_INLINE F sum_pairs(F a, F b) {
    const I upper = (lane_numbers() & Distance) != 0;
    return (upper ? b : a) + swap_lanes<Distance>(upper ? a : b);
  }

  template <int Distance> static QC_INLINE F sum_from(F value) {
    if constexpr (Distance == LANES) return value;
    else return sum_from<2 * Distance>(value + swap_lanes<Distance>(value));
  }

  // Successive pairs of floats, or else the first one throughout.
  static QC_INLINE F pairs(const void* first, bool successive) {
    typedef u64 Pairs __attribute__((vector_size(sizeof(F))));
    return successive ? load<F>(first) : F(Pairs{} + load<u64>(first));
  }
};

}  // namespace qc
