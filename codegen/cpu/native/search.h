// The inner loops of the solvers: qcompile/algorithms/search.py describes them, and has the same in plain torch.
// A weight's rows are independent problems, so each is one lane of a vector.
#pragma once
#include "openmp.h"

namespace qc {

constexpr int MOST_COLUMNS = 128;

// Some columns of a weight, in the order in which they are rounded. Matrices have `rows` as their last axis.
struct Block {
  const float *target, *feedback, *costs;
  i64 columns, rows;

  // The lanes from `row` on of a matrix's line. Those past the last row are zero.
  template <class V> QC_INLINE V read(const void* matrix, i64 line, i64 row) const {
    const u32* from = static_cast<const u32*>(matrix) + line * rows + row;
    if (row + LANES <= rows) return load<V>(from);
    V some = {};
    __builtin_memcpy(&some, from, 4 * (rows - row));
    return some;
  }

  template <class V> QC_INLINE void write(void* matrix, i64 line, i64 row, V value) const {
    u32* to = static_cast<u32*>(matrix) + line * rows + row;
    if (row + LANES <= rows) store(to, value);
    else __builtin_memcpy(to, &value, 4 * (rows - row));
  }

  template <class Body> void each_vector(int threads, Body body) const {
    const i64 vectors = ceil_div(rows, LANES);
    Team::launch(vectors < 8 ? 1 : threads, [&](Team& team) {
      team.share(vectors, true, [&](i64 vector) { body(vector * LANES); });
    });
  }
};

// NaN becomes 0, so that the result is always a valid code or index.
QC_INLINE F clamped(F value, float top) {
  value = value > 0 ? value : F{};
  return value < top ? value : splat(top);
}

// Candidate grids `[variants][length][rows]`, where `length` is 1 or the block's columns.
struct Grids {
  const float *scales, *zeros;
  i64 variants, length;
  const float* table;  // `entries` rising levels, and then the midpoint above each
  i64 entries;         // 0 for the integers up to `top`
  float top;

  template <int Entries> QC_INLINE F nearest(F value) const {
    if constexpr (Entries == 0) {
      return clamped(value, top) + 0x1p23f - 0x1p23f;
    } else {
      I index = {};
      QC_UNROLL for (int step = Entries / 2; step; step /= 2)
        index += (value > look_up<Entries>(table + Entries, index + (step - 1))) & step;
      return look_up<Entries>(table, index);
    }
  }
};

// Tries `Count` grids at once, which hides the latency of each one's feedback.
template <int Entries, int Count>
void try_grids(const Block& block, const Grids& grids, i64 row, const F* target, int first, F* best, F& least, I& winner) {
  F errors[MOST_COLUMNS][Count], levels[MOST_COLUMNS][Count], loss[Count] = {}, scale[Count], inverse[Count], zero[Count];
  for (int j = 0; j < block.columns; j++) {
    F aim[Count];
    QC_UNROLL for (int v = 0; v < Count; v++) {
      aim[v] = target[j];
      if (j >= grids.length) continue;
      scale[v] = block.read<F>(grids.scales, (first + v) * grids.length + j, row), inverse[v] = 1 / scale[v];
      zero[v] = block.read<F>(grids.zeros, (first + v) * grids.length + j, row);
    }
    const float* feedback = block.feedback + j * block.columns;
    for (int i = 0; i < j; i++)
      QC_UNROLL for (int v = 0; v < Count; v++) aim[v] += errors[i][v] * feedback[i];
    QC_UNROLL for (int v = 0; v < Count; v++) {
      levels[j][v] = grids.nearest<Entries>(aim[v] * inverse[v] + zero[v]);
      const F value = (levels[j][v] - zero[v]) * scale[v], miss = aim[v] - value;
      errors[j][v] = target[j] - value;
      loss[v] += miss * miss * block.costs[j];
    }
  }
  for (int v = 0; v < Count; v++) {
    const I wins = first + v == 0 ? ~I{} : loss[v] < least;
    least = wins ? loss[v] : least, winner = wins ? I{} + (first + v) : winner;
    for (int j = 0; j < block.columns; j++) best[j] = wins ? levels[j][v] : best[j];
  }
}

template <int Entries>
void nearest_levels(const Block& block, const Grids& grids, float* levels, int* winners, int threads) {
  block.each_vector(threads, [&](i64 row) {
    F target[MOST_COLUMNS], best[MOST_COLUMNS] = {}, least = {};
    I winner = {};
    for (int j = 0; j < block.columns; j++) target[j] = block.read<F>(block.target, j, row);
    int first = 0;
    for (; first + 4 <= grids.variants; first += 4)
      try_grids<Entries, 4>(block, grids, row, target, first, best, least, winner);
    for (; first < grids.variants; first++) try_grids<Entries, 1>(block, grids, row, target, first, best, least, winner);
    for (int j = 0; j < block.columns; j++) block.write(levels, j, row, best[j]);
    block.write(winners, 0, row, winner);
  });
}

// A state is the last few path bits, the newest lowest. With one more bit it is a branch, whose parities pick a subset.
template <int States, int Z1Taps, int Z0Taps> struct Trellis {
  static_assert(Z1Taps % 2 == 1 && Z0Taps % 2 == 0, "a state's two branches share z0, so one lookup serves both");

  // `nearest[z0][half step]` has 16 bits for each z1: the subset's nearest level, and above it that level's free bits.
  static void best_path(const Block& block, const float* scales, const u32* nearest, int entries, float zero,
                        int* states, float* codes, float* levels, int threads) {
    block.each_vector(threads, [&](i64 row) {
      F errors[2][MOST_COLUMNS][States], loss[States], pushed[States] = {};  // of each state's survivor
      I taken[MOST_COLUMNS][States];  // its last entry of `nearest`, and in the sign which branch led to it
      const I start = block.read<I>(states, 0, row);
      for (int s = 0; s < States; s++) loss[s] = start == s ? F{} : splat(__builtin_inff());

      for (int j = 0; j < block.columns; j++) {
        const F target = block.read<F>(block.target, j, row), scale = block.read<F>(scales, j, row), halves = 2 / scale;
        F value[2 * States], total[2 * States];
        I entry[2 * States], late[States];
        QC_UNROLL for (int s = 0; s < States; s++) {
          const F aim = target + pushed[s];
          const I index = __builtin_convertvector(clamped(aim * halves + 2 * zero, entries - 1), I);
          const u32* table = nearest + __builtin_parity(2 * s & Z0Taps) * entries;
          U both;
          QC_UNROLL for (int lane = 0; lane < LANES; lane++) both[lane] = table[index[lane]];
          QC_UNROLL for (int branch = 2 * s; branch < 2 * s + 2; branch++) {
            entry[branch] = I(both >> 16 * __builtin_parity(branch & Z1Taps) & 0xffff);
            value[branch] = (to_float(entry[branch] & 255) - zero) * scale;
            total[branch] = loss[s] + (aim - value[branch]) * (aim - value[branch]) * block.costs[j];
          }
        }
        const auto before = errors[j % 2], after = errors[1 - j % 2];
        QC_UNROLL for (int s = 0; s < States; s++) {
          late[s] = total[States + s] < total[s];
          loss[s] = late[s] ? total[States + s] : total[s];
          taken[j][s] = late[s] ? entry[States + s] | int(1u << 31) : entry[s];
          after[j][s] = target - (late[s] ? value[States + s] : value[s]);
        }
        if (j + 1 == block.columns) break;
        const float* feedback = block.feedback + (j + 1) * block.columns;
        QC_UNROLL for (int s = 0; s < States; s += 4) {
          F sums[4];
          QC_UNROLL for (int k = 0; k < 4; k++) sums[k] = after[j][s + k] * feedback[j];
          for (int i = 0; i < j; i++) {
            QC_UNROLL for (int k = 0; k < 4; k++) {
              const F error = late[s + k] < 0 ? before[i][(States + s + k) / 2] : before[i][(s + k) / 2];
              after[i][s + k] = error, sums[k] += error * feedback[i];
            }
          }
          QC_UNROLL for (int k = 0; k < 4; k++) pushed[s + k] = sums[k];
        }
      }

      I state = {};
      for (int s = 1; s < States; s++) {
        const I wins = loss[s] < loss[0];
        state = wins ? I{} + s : state, loss[0] = wins ? loss[s] : loss[0];
      }
      block.write(states, 0, row, state);
      for (int j = block.columns - 1; j >= 0; j--) {
        I entry = taken[j][0];
        QC_UNROLL for (int s = 1; s < States; s++) entry = state == s ? taken[j][s] : entry;
        block.write(codes, j, row, to_float((entry >> 8 & 255) << 1 | (state & 1)));
        block.write(levels, j, row, to_float(entry & 255) - zero);
        state = state >> 1 | (entry >> 31 & States / 2);
      }
    });
  }
};

}  // namespace qc
