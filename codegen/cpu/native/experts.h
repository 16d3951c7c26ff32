// Experts: each one that was chosen runs as a linear, on the rows that chose it. No other is read.
#pragma once
#include "linear.h"

namespace qc {

// Where one choice's input and output start, in floats.
struct Route {
  i64 expert, x, y;
};

// Runs choices 0 to `count` on a team, given `route(choice)`. One that names no expert gives zeros.
template <class Routes>
void run_experts(const Layer& layer, Team& team, i64 count, Routes route, float* x, float* y, u8* common, u8* own) {
  const int outputs = layer.outputs();
  i64 inputs_at[SLAB_ROWS], outputs_at[SLAB_ROWS];
  Layer single = layer;
  int rows = 0;
  const auto flush = [&] {
    Linear::warm(single, team);
    Linear linear(single, rows, common, own);
    linear.run(team, {{x, 0}, inputs_at}, {}, {{y, 0}, outputs_at});
    if (!linear.is_private()) team.barrier();
    rows = 0;
  };
  for (i64 expert = -1, next; expert < layer.experts; expert = next) {
    next = layer.experts;  // the least that was chosen after this one
    for (i64 choice = 0; choice < count; choice++) {
      const Route found = route(choice);
      if (found.expert > expert) next = min(next, found.expert);
      if (expert < 0) {
        if (!team.id && u64(found.expert) >= u64(layer.experts)) __builtin_memset(y + found.y, 0, 4 * outputs);
      } else if (found.expert == expert) {
        inputs_at[rows] = found.x, outputs_at[rows] = found.y;
        if (++rows == SLAB_ROWS) flush();
      }
    }
    if (rows) flush();
    single.weight = layer.weight + next * round_up(layer.kernel->layout.bytes(), LINE);
  }
}

}  // namespace qc
