// The core of the library that all generated kernels share: linears and the step. parts.h describes the rest. Python
// calls it through qcompile/runtime/cpu/library.py, and an ahead-of-time package through its native/ops.cpp.
#include "library.h"

#include "launch.h"
#include "score_rows.h"

using namespace qc;

namespace {

bool run_linear(const Layer& layer, float* x, void* second, float* y, i64 rows, int threads) {
  const int columns = layer.kernel->layout.columns, outputs = layer.outputs();
  const i64* chosen = static_cast<i64*>(second);
  const auto routes = [&](i64 row) { return Route{chosen[row], row / layer.fan * columns, row * outputs}; };
  Workspace workspace = {};
  Linear::require(layer, min<i64>(rows, SLAB_ROWS), workspace);
  return launch_with(workspace, threads_for(rows * layer.kernel->layout.rows * columns / 2, threads), [&](Team& team) {
    if (layer.experts) return run_experts(layer, team, rows, routes, x, y, workspace.common(), workspace.own(team));
    Linear::warm(layer, team);
    for (i64 row = 0; row < rows; row += SLAB_ROWS) {
      if (row) team.barrier();
      const Matrix residual = {second ? static_cast<float*>(second) + row * outputs : nullptr, outputs};
      Linear(layer, min<i64>(rows - row, SLAB_ROWS), workspace.common(), workspace.own(team))
          .run(team, Matrix{x + row * columns, columns}, residual, Matrix{y + row * outputs, outputs});
    }
  });
}

bool run_transform(const Layer& layer, const float* x, float* y, i64 rows, int threads) {
  const int width = layer.kernel->layout.columns;
  Workspace workspace = {};
  workspace.require(0, width * sizeof(float));
  return launch_with(workspace, threads_for(4 * rows * width, threads), [&](Team& team) {
    float* spare = reinterpret_cast<float*>(workspace.own(team));
    team.split(rows, [&](i64 row) { transform(layer, x + row * width, spare, y + row * width); });
  });
}

bool run_embedding(const Layer& layer, const i64* indices, float* y, i64 rows, int threads) {
  const Layout& layout = layer.kernel->layout;
  for (i64 row = 0; row < rows; row++)
    if (indices[row] < 0 || indices[row] >= layout.rows) return false;
  Team::launch(threads_for(rows * layout.columns * TILE, threads), [&](Team& team) {
    team.split(rows, [&](i64 row) { embed(layer, indices[row], y + row * layout.columns); });
  });
  return true;
}

}  // namespace

QC_EXPORT Parts* qc_parts() { return &parts; }

// Runs a layer of any kind, to give `rows` rows of `y`. `second` is a linear's residual, or the choice of experts.
// False if there is no memory for the workspace, or if an embedding's index lies outside its table.
QC_EXPORT bool qc_run(const Layer* layer, void* x, void* second, float* y, i64 rows, int threads) {
  if (layer->kernel->finish) return run_linear(*layer, static_cast<float*>(x), second, y, rows, threads);
  if (layer->kernel->expand) return run_embedding(*layer, static_cast<i64*>(x), y, rows, threads);
  return run_transform(*layer, static_cast<float*>(x), y, rows, threads);
}

// Runs a convolution on `batch` pictures of the three `sizes`. False if there is no memory for the workspace.
QC_EXPORT bool qc_convolve(const Layer* layer, const float* x, float* residual, float* y, i64 batch, const i64* sizes,
                           int threads) {
  const Pictures given(*layer->kernel, x, batch, sizes);
  const i64 rows = given.rows(), outputs = layer->outputs();
  Workspace workspace = {};
  Linear::require(*layer, min<i64>(rows, SLAB_ROWS), workspace);
  const i64 pixels_at = workspace.common_bytes;
  workspace.require(pixels_at + given.rounded_bytes(), 0);
  threads = threads_for(rows * outputs * layer->kernel->layout.columns / 2, threads);
  return launch_with(workspace, threads, [&](Team& team) {
    Pictures pictures = given;
    if (pictures.rounds_pixels()) parts.round_pixels(pictures, team, workspace.common() + pixels_at);
    for (i64 row = 0; row < rows; row += SLAB_ROWS) {
      if (row) team.barrier();
      Linear linear(*layer, min<i64>(rows - row, SLAB_ROWS), workspace.common(), workspace.own(team));
      linear.read(&pictures, row);
      const Matrix added = {residual ? residual + row * outputs : nullptr, outputs};
      linear.run(team, {}, added, Matrix{y + row * outputs, outputs});
    }
  });
}

// Runs a scan over `length` positions, on contiguous operands [batch][length][...]. `states` starts as zeros.
QC_EXPORT void qc_scan(const Recurrence* op, float* q, float* k, float* v, float* steps, float* beta, float* y,
                       float* states, int batch, int length, int threads) {
  const i64 keys = op->groups * op->depth, values = op->heads * op->width;
  Team::launch(threads_for(i64(batch) * length * values * op->depth, threads), [&](Team& team) {
    for (i64 sequence = 0; sequence < batch; sequence++) {
      const auto rows = [&](float* all, i64 width) {
        return Matrix{all ? all + sequence * length * width : nullptr, width};
      };
      const ScanOperands operands = {rows(q, keys),
                                     rows(k, keys),
                                     rows(v, values),
                                     rows(steps, i64(op->heads) * op->step_rows * op->step_columns),
                                     rows(beta, op->heads),
                                     rows(y, values)};
      const Run run = {nullptr, nullptr, reinterpret_cast<u8*>(states + sequence * values * op->depth)};
      for (int first = 0; first < length; first += CHUNK_ROWS) {  // a thread has the same columns in every chunk
        const Part part = {&run, first, first, first, min(CHUNK_ROWS, length - first)};
        parts.scan(*op, {&part, 1}, operands, team);
      }
    }
  });
}

// Lays out a session at the start of `scratch`, and gives the bytes that it takes. With no `scratch`, it only measures.
// It runs `rows` tokens at a time, which are of at most so many `sequences`, and of which at most `kept` give logits.
QC_EXPORT i64 qc_open(const Plan* plan, int rows, int kept, int sequences, int threads, u8* scratch) {
  Session session = {*plan};
  session.threads = min(threads, MOST_THREADS), session.rows = min(rows, CHUNK_ROWS);
  session.sequences = min(sequences, session.rows), kept = min(kept, session.rows);
  for (const Instruction* op = plan->instructions; op < plan->instructions + plan->tail; op++)
    if (op->code == Code::LINEAR) session.row_room = max(session.row_room, op->layer.rounded_bytes());
  for (int index = 0; index < plan->instruction_count; index++) {
    const Instruction& op = plan->instructions[index];
    const int rows = index < plan->tail ? session.rows : kept;
    if (op.code == Code::LINEAR) Linear::require(op.layer, rows, session.workspace, session.row_room);
    if (op.code == Code::EXPERTS) Linear::require(op.layer, min(rows * op.count, SLAB_ROWS), session.workspace);
    if (op.code == Code::ATTEND || op.code == Code::CROSS_ATTEND)
      AttentionMemory::require(op.heads, session.sequences, session.workspace);
    if (op.code == Code::TOP_KEYS) Indexer::require(op.heads, op.width - 1, session.workspace);
    if (op.code == Code::TRANSFORM) session.workspace.require(0, op.width * sizeof(float));
    if (op.code == Code::LOOK_UP && op.index == Index::SLOT) session.looks_up_slots = true;
  }

  constexpr int COUNTERS = AttentionTasks::COUNTERS;
  Carver carver = {scratch, round_up(sizeof(Session), 128)};
  session.workspace.memory = carver.take<u8>(session.workspace.bytes(session.threads));
  session.finished = carver.take<int>(COUNTERS);
  session.buffers = carver.take<Buffer>(plan->buffer_count);
  for (int index = 0; index < plan->buffer_count; index++) {
    auto [rows, tall] = plan->buffers[index];
    // An odd number of cache lines, so that a column of rows falls in all of the processor's cache sets.
    if (tall) rows.stride = (ceil_div(rows.stride, 16) | 1) * 16;
    if (!rows.data && index != plan->logits) rows.data = carver.take<float>((tall ? session.rows : kept) * rows.stride);
    if (scratch) session.buffers[index] = {rows, tall};
  }
  if (scratch) {
    __builtin_memset(session.finished, 0, COUNTERS * sizeof(int));
    store(scratch, session);
  }
  return carver.used;
}

// Appends each run's tokens to its sequence, whose tables must have pages for them, and writes the logits that are kept.
// `real` is 0 at padding, or is null. False, with nothing changed, if a token, a position or a slot is not in its table.
QC_EXPORT bool qc_advance(const Session* session, const Run* runs, int count, const i64* tokens, const i64* positions,
                          const u8* real, float* logits) {
  const Plan& plan = session->plan;
  i64 total = 0;
  for (const Run* run = runs; run < runs + count; total += run++->count)
    if (session->looks_up_slots && run->length + run->count > plan.end_position) return false;
  for (i64 index = 0; index < total; index++) {
    if (tokens[index] < 0 || tokens[index] >= plan.embedding_rows) return false;
    if (positions[index] < plan.first_position || positions[index] >= plan.end_position) return false;
  }
  for (const Run* run = runs; run < runs + count; run++) {
    Cache{plan.cache_type, run->pages}.mark(run->length, run->count, real);
    if (real) real += run->count;
  }
  const Call call = {runs, count, tokens, positions};
  Team::launch(session->threads, [&](Team& team) {
    // Even chunks, with no short one at the end, and if possible with whole strips for each thread.
    const i64 even = ceil_div(total, ceil_div(total, session->rows));
    const i64 size = min<i64>(round_up(even, STRIP * min(team.size, 2)), session->rows);
    float* next = logits;
    for (i64 first = 0; first < total; first += size)
      next = Chunk(*session, call, first, min(first + size, total), team).run(next);
  });
  return true;
}

QC_EXPORT void qc_choose_best(const Rows* rows, const float* scores) { rows->choose_best(scores); }

// Fills a new sequence's pages as if `length` tokens had been appended. With no `heads` it records which are `real`.
// With `heads` it stores that layer's keys and values of the last `count` slots, each [heads][count][width].
QC_EXPORT void qc_restore(Type type, u8* const* pages, u8* const* windows, int length, const u8* real,
                          const Heads* heads, int count, const float* keys, const float* values) {
  const Cache cache = {type, pages, windows};
  if (!heads) return cache.mark(0, length, real);
  for (i64 row = 0; row < i64(heads->keys) * count; row++) {
    const int slot = length - count + row % count;
    cache.append(*heads, row / count, slot, keys + row * heads->key_width, values + row * heads->value_width);
  }
}
