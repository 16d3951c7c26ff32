// The entry points of the library that all generated kernels share. qcompile/runtime/cpu/library.py declares them.
#include <stdlib.h>

#include "repack.h"
#include "step.h"

using namespace qc;

namespace {

// One thread for little work, or else all: GNU's OpenMP ends the threads that a smaller team leaves out.
int threads_for(i64 elements, int threads) { return elements < 1 << 17 ? 1 : threads; }

// Runs `body(team)` with memory behind the workspace. False if there is none to be had.
template <class Body> bool launch_with(Workspace& workspace, int threads, Body body) {
  void* memory = malloc(workspace.bytes(threads) + 128);
  if (!memory) return false;
  workspace.memory = reinterpret_cast<u8*>(round_up(reinterpret_cast<i64>(memory), 128));
  Team::launch(threads, body);
  free(memory);
  return true;
}

}  // namespace

QC_EXPORT void qc_use_openmp(const OpenMP* entry_points) { openmp = *entry_points; }

QC_EXPORT bool qc_repack(const Layout* layout, const Stored* stored, u8* weight, bool restore, int threads) {
  const bool measures = !restore && layout->bits <= 8 && !layout->table_bytes;  // the formats that multiply in int8
  Workspace workspace = {};
  if (measures) workspace.require(i64(layout->tiles()) * layout->spans * sizeof(float), 0);
  return launch_with(workspace, threads_for(i64(layout->rows) * layout->columns, threads), [&](Team& team) {
    float* squares = reinterpret_cast<float*>(workspace.common());
    team.split(layout->tiles(), [&](i64 tile) {
      const Repacker repacker(*layout, *stored, weight, tile);
      restore ? repacker.restore() : repacker.repack();
      if (measures) repacker.measure(weight + layout->gains_offset(tile), squares + tile * layout->spans);
    });
    team.barrier();
    if (measures && team.id == 0) store_profile(*layout, squares, weight);
  });
}

QC_EXPORT bool qc_linear(const Layer* layer, float* x, float* residual, float* y, i64 rows, int threads) {
  const Layout& layout = layer->kernel->layout;
  const int outputs = layer->kernel->epilogue.gated ? layout.rows / 2 : layout.rows;
  Workspace workspace = {};
  Linear::require(*layer, min<i64>(rows, SLAB_ROWS), workspace);
  return launch_with(workspace, threads_for(rows * layout.rows * layout.columns / 2, threads), [&](Team& team) {
    Linear::warm(*layer, team);
    for (i64 row = 0; row < rows; row += SLAB_ROWS) {
      if (row) team.barrier();
      const Matrix added = {residual ? residual + row * outputs : nullptr, outputs};
      Linear(*layer, min<i64>(rows - row, SLAB_ROWS), workspace.common(), workspace.own(team))
          .run(team, Matrix{x + row * layout.columns, layout.columns}, added, Matrix{y + row * outputs, outputs});
    }
  });
}

// Each row of `x` serves `fan` of the `count` choices.
QC_EXPORT bool qc_experts(const Layer* layer, float* x, const i64* chosen, float* y, i64 count, i64 fan, int threads) {
  const Layout& layout = layer->kernel->layout;
  const int outputs = layer->kernel->epilogue.gated ? layout.rows / 2 : layout.rows;
  Workspace workspace = {};
  Linear::require(*layer, min<i64>(count, SLAB_ROWS), workspace);
  const auto routes = [&](i64 choice) { return Route{chosen[choice], choice / fan * layout.columns, choice * outputs}; };
  return launch_with(workspace, threads_for(count * layout.rows * layout.columns / 2, threads), [&](Team& team) {
    run_experts(*layer, team, count, routes, x, y, workspace.common(), workspace.own(team));
  });
}

QC_EXPORT bool qc_transform(const Layer* layer, const float* x, float* y, i64 rows, int threads) {
  const int width = layer->kernel->layout.columns;
  Workspace workspace = {};
  workspace.require(0, width * sizeof(float));
  return launch_with(workspace, threads_for(4 * rows * width, threads), [&](Team& team) {
    float* spare = reinterpret_cast<float*>(workspace.own(team));
    team.split(rows, [&](i64 row) { transform(*layer, x + row * width, spare, y + row * width); });
  });
}

// False if an index lies outside the table.
QC_EXPORT bool qc_embed(const Layer* layer, const i64* indices, float* y, i64 rows, int threads) {
  const Layout& layout = layer->kernel->layout;
  for (i64 row = 0; row < rows; row++)
    if (indices[row] < 0 || indices[row] >= layout.rows) return false;
  Team::launch(threads_for(rows * layout.columns * TILE, threads), [&](Team& team) {
    team.split(rows, [&](i64 row) { embed(*layer, indices[row], y + row * layout.columns); });
  });
  return true;
}

// Sets the sizes of the session's workspace.
QC_EXPORT void qc_measure(Session* session) {
  for (int index = 0; index < session->instruction_count; index++) {
    const Instruction& op = session->instructions[index];
    const int rows = session->cache.batch * (index < session->tail ? session->chunk : 1);
    if (op.code == Code::LINEAR) Linear::require(op.layer, rows, session->workspace);
    if (op.code == Code::EXPERTS) Linear::require(op.layer, min(rows * op.count, SLAB_ROWS), session->workspace);
    if (op.code == Code::ATTEND) Attention::require(op.heads, session->cache, session->workspace);
    if (op.code == Code::TRANSFORM) session->workspace.require(0, op.width * sizeof(float));
  }
}

// Appends `count` tokens to each sequence. Nothing is done if a token or a position has no row in its table.
QC_EXPORT bool qc_advance(Session* session, const i64* token_data, i64 token_stride, i64 token_step,
                          const i64* position_data, i64 position_stride, i64 position_step, int count, int threads) {
  const Integers tokens = {token_data, token_stride, token_step};
  const Integers positions = {position_data, position_stride, position_step};
  for (int sequence = 0; sequence < session->cache.batch; sequence++) {
    for (int index = 0; index < count; index++) {
      const i64 token = tokens.at(sequence, index), position = positions.at(sequence, index);
      if (token < 0 || token >= session->vocabulary) return false;
      if (position < session->first_position || position >= session->end_position) return false;
    }
  }
  Team::launch(threads, [&](Team& team) {
    const int size = ceil_div(count, ceil_div(count, session->chunk));  // even chunks, with no short one at the end
    for (int first = 0; first < count; first += size)
      Chunk(*session, tokens, positions, first, min(size, count - first), team).run(first + size >= count);
  });
  session->length += count;
  return true;
}

// Reads memory as the one-row kernels do, in `streams` streams a thread, with nothing to compute.
QC_EXPORT void qc_read(const u8* memory, i64 bytes, int streams, int threads) {
  constexpr int PIECE = 8 * LINE;
  Team::launch(threads, [&](Team& team) {
    U seen = {};
    team.split(bytes / streams / PIECE, [&](i64 piece) {
      for (int stream = 0; stream < streams; stream++) {
        const u8* from = memory + bytes / streams * stream + piece * PIECE;
        QC_UNROLL for (int offset = 0; offset < PIECE; offset += LINE) {
          __builtin_prefetch(from + offset + 4096);
          seen |= load<U>(from + offset);
        }
      }
    });
    volatile u32 kept = sum_lanes(seen)[0];
    (void)kept;
  });
}
