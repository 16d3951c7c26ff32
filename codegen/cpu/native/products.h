// Attention's two products, for a strip of a few rows against one block of the cache, in floats or in codes.
#pragma once
#include "cache.h"
#include "linear.h"

namespace qc {

// A stretch of memory to ask for, a line at a time.
struct Stream {
  const u8 *next, *end;

  QC_INLINE void fetch() {
    if (next < end) __builtin_prefetch(next, 0, 2), next += LINE;
  }
};

// c[Rows][Vectors] = keep[row] * c + a[Rows][depth] b[depth][Vectors], or the product alone with no `keep`.
template <int Rows, int Vectors>
void small_product(Matrix a, Matrix b, int depth, Matrix c, const float* keep, Stream& stream) {
  Stream ahead = stream;
  F sums[Rows][Vectors];
  QC_UNROLL for (int row = 0; row < Rows; row++)
    QC_UNROLL for (int v = 0; v < Vectors; v++) sums[row][v] = keep ? load<F>(c[row] + v * LANES) * keep[row] : F{};
  QC_LOOP for (int k = 0; k < depth; k++) {
    F across[Vectors];
    QC_UNROLL for (int v = 0; v < Vectors; v++) across[v] = load<F>(b[k] + v * LANES);
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int v = 0; v < Vectors; v++) sums[row][v] += across[v] * a[row][k];
    ahead.fetch();
  }
  QC_UNROLL for (int row = 0; row < Rows; row++)
    QC_UNROLL for (int v = 0; v < Vectors; v++) store(c[row] + v * LANES, sums[row][v]);
  stream = ahead;
}

constexpr int QUERY_STRIP = 6;

template <int Vectors = (REGISTERS == 32 ? 4 : 2)>
void product(int rows, int vectors, Matrix a, Matrix b, int depth, Matrix c, const float* keep, Stream& stream) {
  static constexpr decltype(&small_product<1, 1>) BY_ROWS[QUERY_STRIP] = {
      small_product<1, Vectors>, small_product<2, Vectors>, small_product<3, Vectors>,
      small_product<4, Vectors>, small_product<5, Vectors>, small_product<6, Vectors>};
  for (; vectors >= Vectors; vectors -= Vectors, b.data += Vectors * LANES, c.data += Vectors * LANES)
    BY_ROWS[rows - 1](a, b, depth, c, keep, stream);
  if constexpr (Vectors > 1)
    if (vectors) product<Vectors / 2>(rows, vectors, a, b, depth, c, keep, stream);
}

// Products straight from a packed block's codes. A slot's grid is applied to the sums: q . (low + step u) is
// low sum(q) + step (q . u), and likewise for the weighted values.
template <int Bits, int Rows> struct Packed {
  static constexpr int VECTORS = REGISTERS == 32 ? 4 : 2, FIELDS = 8 / Bits;

  static QC_INLINE F field(I bytes, int index) { return to_float(Bits == 8 ? bytes : index ? bytes >> 4 : bytes & 15); }

  static const u8* grids(const Heads& heads, const u8* block) {
    return block + BLOCK * (heads.key_bytes() + heads.value_bytes());
  }

  // `totals` holds each query's sum. A query of odd width is followed by a zero.
  static void score(const Heads& heads, const u8* block, int live, Matrix queries, const float* totals, Matrix scores,
                    Stream& stream) {
    Stream ahead = stream;
    const int depth = heads.key_bytes();
    for (int slot = 0; slot < live; slot += VECTORS * LANES) {
      F sums[Rows][VECTORS] = {};
      QC_LOOP for (int k = 0; k < depth; k++) {
        QC_UNROLL for (int v = 0; v < VECTORS; v++) {
          const I bytes = load_bytes(block + k * BLOCK + slot + v * LANES);
          QC_UNROLL for (int f = 0; f < FIELDS; f++)
            QC_UNROLL for (int row = 0; row < Rows; row++) sums[row][v] += field(bytes, f) * queries[row][FIELDS * k + f];
        }
        ahead.fetch();
      }
      QC_UNROLL for (int v = 0; v < VECTORS; v++) {
        const u8* grid = grids(heads, block) + 2 * (slot + v * LANES);
        const F low = load_floats<Type::BF16>(grid), step = load_floats<Type::BF16>(grid + 2 * BLOCK);
        QC_UNROLL for (int row = 0; row < Rows; row++)
          store(scores[row] + slot + v * LANES, sums[row][v] * step + low * totals[row]);
      }
    }
    stream = ahead;
  }

  // results = keep * results + weights values. The weights are overwritten.
  static void mix(const Heads& heads, const u8* block, int live, Matrix weights, const float* keep, Matrix results,
                  Stream& stream) {
    Stream ahead = stream;
    F offsets[Rows] = {};
    for (int slot = 0; slot < live; slot += LANES) {
      const u8* grid = grids(heads, block) + 2 * (2 * BLOCK + slot);
      const F low = load_floats<Type::BF16>(grid), step = load_floats<Type::BF16>(grid + 2 * BLOCK);
      QC_UNROLL for (int row = 0; row < Rows; row++) {
        const F weight = load<F>(weights[row] + slot);
        offsets[row] += lane_numbers() < live - slot ? weight * low : F{};
        store(weights[row] + slot, weight * step);
      }
    }
    QC_UNROLL for (int row = 0; row < Rows; row++) offsets[row] = sum_lanes(offsets[row]);
    const u8* values = block + BLOCK * heads.key_bytes();
    const int stride = heads.value_bytes();
    constexpr int WIDE = (Rows <= 3 || REGISTERS == 32 ? 4 : 2) / FIELDS;
    int byte = 0;
    for (; byte + WIDE * LANES <= stride; byte += WIDE * LANES)
      mix_run<WIDE>(values, stride, byte, live, weights, keep, offsets, results, ahead);
    for (; byte < stride; byte += LANES) mix_run<1>(values, stride, byte, live, weights, keep, offsets, results, ahead);
    for (int line = 0; line < 8 * BLOCK / LINE; line++) ahead.fetch();  // the grids
    stream = ahead;
  }

  template <int Loads>
  static QC_INLINE void mix_run(const u8* values, int stride, int byte, int live, Matrix weights, const float* keep,
                                const F* offsets, Matrix results, Stream& ahead) {
    F sums[Rows][Loads][FIELDS] = {};
    QC_LOOP for (int slot = 0; slot < live; slot++) {
      QC_UNROLL for (int v = 0; v < Loads; v++) {
        const I bytes = load_bytes(values + slot * stride + byte + v * LANES);
        QC_UNROLL for (int f = 0; f < FIELDS; f++)
          QC_UNROLL for (int row = 0; row < Rows; row++) sums[row][v][f] += field(bytes, f) * weights[row][slot];
      }
      ahead.fetch();
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int v = 0; v < Loads; v++)
        QC_UNROLL for (int f = 0; f < FIELDS; f++) {
          const int first = byte + v * LANES;
          float* result = results[row] + (first / 16 * FIELDS + f) * 16 + first % 16;
          store(result, load<F>(result) * keep[row] + (sums[row][v][f] + offsets[row]));
        }
  }
};

constexpr int PACKED_STRIP = 4;

struct PackedProducts {
  decltype(&Packed<4, 1>::score) score;
  decltype(&Packed<4, 1>::mix) mix;

  template <int Bits, int Rows = PACKED_STRIP> static PackedProducts of(int rows) {
    if constexpr (Rows > 1)
      if (rows < Rows) return of<Bits, Rows - 1>(rows);
    return {Packed<Bits, Rows>::score, Packed<Bits, Rows>::mix};
  }
};

}  // namespace qc
