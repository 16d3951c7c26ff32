// The causal convolution and the scan of qcompile/ir/state/, on states that lie as they do there.
//
// Each channel of a convolution, and each column of a scan's matrix, goes through the positions on its own. So threads
// share out those, and a thread keeps its part of the state in its own cache for as long as a chunk of tokens lasts.
#pragma once
#include "rows.h"
#include "run.h"
#include "team.h"

namespace qc {

// This mirrors qcompile/runtime/cpu/instructions.py, which describes it.
struct Recurrence {
  int heads, groups, depth, width, step_rows, step_columns, weight_rows, weight_columns;
  i64 offset;
  const float *weight, *bias;
};

// The parts of a chunk. They differ in length, so neighbouring tasks belong to different parts.
struct Advance {
  const Part* parts;
  int count;
};

inline float* state_of(const Recurrence& op, const Part& part) {
  return reinterpret_cast<float*>(part.run->states + op.offset);
}

inline void convolve(const Recurrence& op, Advance advance, Matrix x, Matrix y, const Team& team) {
  constexpr int RUN = 256;  // channels at a time
  const int kept = op.depth;
  team.split(advance.count * ceil_div(op.width, RUN), [&](i64 task) {
    const Part& part = advance.parts[task % advance.count];
    const int first = task / advance.count * RUN, width = min(RUN, op.width - first);
    float* state = state_of(op, part) + first;
    const auto input = [&](int t) { return t < 0 ? state + i64(kept + t) * op.width : x[part.row + t] + first; };
    for (int t = 0; t < part.count; t++) {
      float* out = y[part.row + t] + first;
      for (int tap = 0; tap <= kept; tap++) {
        const float *in = input(t - kept + tap), *weight = op.weight + i64(tap) * op.width + first;
        const float* sum = tap ? out : op.bias ? op.bias + first : nullptr;
        each_vector(width, [&](int i, int count) {
          const F term = load_some(in + i, count) * load_some(weight + i, count);
          store_some(out + i, sum ? load_some(sum + i, count) + term : term, count);
        });
      }
    }
    for (int row = 0; row < kept; row++)  // each comes from a later row, if not from `x`
      __builtin_memcpy(state + i64(row) * op.width, input(part.count - kept + row), width * sizeof(float));
  });
}

struct ScanOperands {
  Matrix q, k, v, steps, beta, y;
};

class Scan {
 public:
  Scan(const Recurrence& op, Advance advance, const ScanOperands& in) : op_(op), advance_(advance), in_(in) {}

  void run(const Team& team) const {
    const int strips = ceil_div(op_.width, COLUMNS);
    const bool by_row = max(op_.step_rows, op_.weight_rows) > 1;
    const bool by_column = max(op_.step_columns, op_.weight_columns) > 1;
    team.split(i64(advance_.count) * op_.heads * strips, [&](i64 task) {
      const int strip = task / advance_.count;
      const Place place = {advance_.parts + task % advance_.count, strip / strips, strip % strips * COLUMNS};
      if (by_column || (by_row && op_.depth > MOST_ROWS)) run_strip<ByElement>(place);
      else if (by_row) run_strip<ByRow>(place);
      else run_strip<ByHead>(place);
    });
  }

 private:
  static constexpr int VECTORS = 4, COLUMNS = VECTORS * LANES;  // that are in registers together
  static constexpr int MOST_ROWS = 256;                         // whose decays `ByRow` holds
  static constexpr i64 MOST_FETCHED = 1 << 15;                  // floats of a head that is fetched during the one before

  const Recurrence& op_;
  Advance advance_;
  const ScanOperands& in_;

  struct Place {
    const Part* part;
    int head, column;
  };

  // A head's steps at one position, or its rates. Either may have one row, or one column, that stands for all.
  struct Factor {
    const float* data;
    int rows, columns;

    Factor(const float* all, int head, int rows, int columns)
        : data(all + i64(head) * rows * columns), rows(rows), columns(columns) {}

    QC_INLINE F across(int row, int column, int count) const {
      const float* from = data + (rows > 1 ? i64(row) * columns : 0);
      return columns > 1 ? load_some(from + column, count) : splat(*from);
    }
    QC_INLINE F down(int row, int count) const { return rows > 1 ? load_some(data + row, count) : splat(*data); }
  };

  // The three forms of a decay. Each is `set` at a position, and then gives its values at a row and some columns.
  struct ByHead {
    F value;
    QC_INLINE void set(Factor steps, Factor rates, int) { value = exp(splat(*steps.data * *rates.data)); }
    QC_INLINE F at(int, int, int) const { return value; }
  };

  struct ByRow {
    float values[MOST_ROWS];
    QC_INLINE void set(Factor steps, Factor rates, int rows) {
      each_vector(rows, [&](int i, int count) { store(values + i, exp(steps.down(i, count) * rates.down(i, count))); });
    }
    QC_INLINE F at(int row, int, int) const { return splat(values[row]); }
  };

  struct ByElement {
    Factor steps = {nullptr, 0, 0, 0}, rates = steps;
    QC_INLINE void set(Factor new_steps, Factor new_rates, int) { steps = new_steps, rates = new_rates; }
    QC_INLINE F at(int row, int column, int count) const {
      return exp(steps.across(row, column, count) * rates.across(row, column, count));
    }
  };

  template <class Decay> void run_strip(Place place) const {
    if (place.column + COLUMNS <= op_.width)
      return in_.beta.data ? run_columns<Decay, true, VECTORS>(place) : run_columns<Decay, false, VECTORS>(place);
    for (; place.column < op_.width; place.column += LANES)
      in_.beta.data ? run_columns<Decay, true, 1>(place) : run_columns<Decay, false, 1>(place);
  }

  // One pass over the columns for each position. The delta rule needs `k @ S` before it can write, so each pass also
  // sums that for the next position, and only the first position takes a pass of its own for it.
  template <class Decay, bool Delta, int Vectors> __attribute__((noinline)) void run_columns(Place place) const {
    const int head = place.head, column = place.column, first = place.part->row, positions = place.part->count;
    const int rows = op_.depth, width = op_.width, count = Vectors > 1 ? LANES : min(LANES, width - column);
    const i64 size = i64(rows) * width, keys = i64(head) / (op_.heads / op_.groups) * rows;
    const i64 values = i64(head) * width + column;
    float* const matrix = state_of(op_, *place.part) + head * size;
    const Factor rates(op_.weight, head, op_.weight_rows, op_.weight_columns);
    const auto set = [&](Decay& decay, int t) {
      decay.set({in_.steps[first + t], head, op_.step_rows, op_.step_columns}, rates, rows);
    };
    Decay decay, next_decay;
    F recalled[Vectors] = {};
    if constexpr (Delta) {
      const float *k = in_.k[first] + keys, *cells = matrix + column;
      set(decay, 0);
      for (int row = 0; row < rows; row++, cells += width)
        QC_UNROLL for (int j = 0; j < Vectors; j++)
          recalled[j] += decay.at(row, column + j * LANES, count) * k[row] * load_some(cells + j * LANES, count);
    }
    for (int t = 0; t < positions; t++) {
      const int next = min(t + 1, positions - 1);
      const float *q = in_.q[first + t] + keys, *k = in_.k[first + t] + keys;
      const float *v = in_.v[first + t] + values, *next_k = in_.k[first + next] + keys;
      F written[Vectors], y[Vectors] = {};
      set(decay, t);
      if constexpr (Delta) set(next_decay, next);
      QC_UNROLL for (int j = 0; j < Vectors; j++) {
        __builtin_prefetch(in_.v[first + next] + values + j * LANES);
        written[j] = load_some(v + j * LANES, count);
        if constexpr (Delta) written[j] = (written[j] - recalled[j]) * in_.beta[first + t][head];
        recalled[j] = F{};
      }
      // A decoded token finds the state in main memory. The processor fetches whole rows ahead by itself, but not
      // strips of them. So the strips of a head fetch the next head between them.
      const float* ahead = !t && width > COLUMNS && size <= MOST_FETCHED ? matrix + size + i64(column) * rows : nullptr;
      float* cells = matrix + column;
      for (int row = 0; row < rows; row++, cells += width) {
        const float query = q[row], key = k[row], next_key = next_k[row];
        if (ahead)
          QC_UNROLL for (int i = 0; i < Vectors * LANES; i += LINE / sizeof(float))
            __builtin_prefetch(ahead + row * Vectors * LANES + i);
        QC_UNROLL for (int j = 0; j < Vectors; j++) {
          const int at = column + j * LANES;
          const F cell = load_some(cells + j * LANES, count) * decay.at(row, at, count) + written[j] * key;
          store_some(cells + j * LANES, cell, count);
          y[j] += cell * query;
          if constexpr (Delta) recalled[j] += next_decay.at(row, at, count) * next_key * cell;
        }
      }
      QC_UNROLL for (int j = 0; j < Vectors; j++) store_some(in_.y[first + t] + values + j * LANES, y[j], count);
    }
  }
};

}  // namespace qc
