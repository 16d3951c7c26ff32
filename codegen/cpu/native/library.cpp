// The entry points of the library that all generated kernels share. Python calls them through
// qcompile/runtime/cpu/library.py, and an ahead-of-time package through qcompile/runtime/aoti/native/ops.cpp.
#include <stdlib.h>

#include "gains.h"
#include "library.h"
#include "openmp.h"
#include "repack.h"
#include "rounded_attention.h"

using namespace qc;

namespace {

// One thread for little work, or else all: GNU's OpenMP ends the threads that a smaller team leaves out.
int threads_for(i64 elements, int threads) { return elements < 1 << 17 ? 1 : min(threads, MOST_THREADS); }

// Runs `body(team)` with memory behind the workspace. False if there is none to be had.
template <class Body> bool launch_with(Workspace& workspace, int threads, Body body) {
  void* memory = malloc(workspace.bytes(threads) + 128);
  if (!memory) return false;
  workspace.memory = reinterpret_cast<u8*>(round_up(reinterpret_cast<i64>(memory), 128));
  Team::launch(threads, body);
  free(memory);
  return true;
}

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

QC_EXPORT bool qc_repack(const Layout* layout, const Stored* stored, u8* weight, bool restore, int threads) {
  const bool measures = !restore && layout->level_bits;  // it multiplies in int8
  Workspace workspace = {};
  workspace.require(measures * i64(layout->tiles()) * layout->spans * sizeof(float), restore * layout->tile_bytes);
  if (!restore && layout->coding == Coding::TRELLIS) store_trellis_tables(*layout, stored->levels, weight);
  return launch_with(workspace, threads_for(i64(layout->rows) * layout->columns, threads), [&](Team& team) {
    float* squares = reinterpret_cast<float*>(workspace.common());
    team.split(layout->tiles(), [&](i64 tile) {
      Repacker repacker(*layout, *stored, weight, tile);
      restore ? repacker.restore(workspace.own(team)) : repacker.repack();
      if (measures) TileMeter(*layout, weight, tile).measure(squares + tile * layout->spans);
    });
    team.barrier();
    if (measures && team.id == 0) store_profile(*layout, squares, weight);
  });
}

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
    if (pictures.rounds_pixels()) pictures.round_pixels(team, workspace.common() + pixels_at);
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
        Scan(*op, {&part, 1}, operands).run(team);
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
  for (int index = 0; index < plan->instruction_count; index++) {
    const Instruction& op = plan->instructions[index];
    const int rows = index < plan->tail ? session.rows : kept;
    if (op.code == Code::LINEAR) Linear::require(op.layer, rows, session.workspace);
    if (op.code == Code::EXPERTS) Linear::require(op.layer, min(rows * op.count, SLAB_ROWS), session.workspace);
    if (op.code == Code::ATTEND || op.code == Code::CROSS_ATTEND)
      Attention::require(op.heads, session.sequences, session.workspace);
    if (op.code == Code::TOP_KEYS) Indexer::require(op.heads, op.width - 1, session.workspace);
    if (op.code == Code::TRANSFORM) session.workspace.require(0, op.width * sizeof(float));
    if (op.code == Code::LOOK_UP && op.index == Index::SLOT) session.looks_up_slots = true;
  }

  constexpr int COUNTERS = Attention::MOST_PAIRS * Attention::MOST_SEGMENTS;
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
    const i64 size = ceil_div(total, ceil_div(total, session->rows));  // even chunks, with no short one at the end
    float* next = logits;
    for (i64 first = 0; first < total; first += size)
      next = Chunk(*session, call, first, min(first + size, total), team).run(next);
  });
  return true;
}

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

// Stores a layer's keys and values, and which of them are `real` [batch][length].
QC_EXPORT void qc_store_keys(const FixedKeys* fixed, const Heads* heads, const u8* real, Floats keys, Floats values,
                             int threads) {
  const i64 blocks = i64(fixed->batch) * fixed->pages() * heads->keys;
  for (i64 sequence = 0; sequence < fixed->batch; sequence++)
    fixed->cache(sequence).mark(0, fixed->length, real + sequence * fixed->length);
  Team::launch(threads_for(blocks * heads->block_elements(), threads), [&](Team& team) {
    team.split(blocks, [&](i64 index) { fixed->store_block(*heads, index, keys, values); });
  });
}

// Attends over a stored layer with `count` queries of each sequence. `out` is [batch][count][heads][width]. False if
// there is no memory for the workspace.
QC_EXPORT bool qc_attend(const FixedKeys* fixed, const Heads* heads, Floats in, int count, float* out, int threads) {
  const i64 token = i64(heads->queries) * heads->value_width;
  Workspace workspace = {};
  Attention::require(*heads, 0, workspace);
  return launch_with(workspace, min(threads, MOST_THREADS), [&](Team& team) {
    Attention attention(*heads, 0, workspace.common(), workspace.own(team));
    for (i64 first = 0; first < fixed->batch; first += CHUNK_ROWS) {
      const auto queries_of = [&](int index) {
        const Floats own = {in.at(first + index, 0, 0), 0, in.head_stride, in.position_stride};
        const Floats results = {out + (first + index) * count * token, 0, heads->value_width, token};
        return Queries{fixed->cache(first + index), own, results, fixed->length - 1, count};
      };
      attention.run(team, min<i64>(CHUNK_ROWS, fixed->batch - first), queries_of, nullptr);
    }
  });
}

// `qc_attend` in int8, straight from `keys` and `values`, which have `length` positions. `served` [batch][heads] gets
// whether each head's result has been written: it is not where rounding would cost too much, or with no VNNI.
QC_EXPORT bool qc_attend_rounded(const Heads* heads, int batch, Floats in, int count, Floats keys, Floats values,
                                 int length, const u8* real, float* out, bool* served, int threads) {
  const int pairs = batch * heads->queries, tiles = ceil_div(count, RoundedAttention::QUERIES);
  __builtin_memset(served, 0, pairs);
  if constexpr (HAS_DOT && REGISTERS == 32) {
    const int parts = pairs % threads ? min<int>(tiles, ceil_div(2 * threads, pairs)) : 1;  // of each head's queries
    const i64 token = i64(heads->queries) * heads->value_width;
    Workspace workspace = {};
    workspace.require(0, RoundedAttention(heads->key_width, heads->value_width, length, nullptr).bytes());
    return launch_with(workspace, min(threads, MOST_THREADS), [&](Team& team) {
      RoundedAttention attention(heads->key_width, heads->value_width, length, workspace.own(team));
      team.share(pairs * parts, true, [&](i64 task) {
        const int pair = task / parts, part = task % parts;
        const int sequence = pair / heads->queries, head = pair % heads->queries;
        const auto rows = [&](Floats x, int own) { return Matrix{x.at(sequence, own, 0), x.position_stride}; };
        const auto is_real = [&](int key) { return real[i64(sequence) * length + key] != 0; };
        const Matrix q = rows(in, head), k = rows(keys, head / heads->group()), v = rows(values, head / heads->group());
        const Matrix y = rows({out, count * token, heads->value_width, token}, head);
        if (!attention.prepare(q, count, k, v, length, is_real, heads->scale)) return;
        for (int tile = tiles * part / parts; tile < tiles * (part + 1) / parts; tile++) {
          const int first = tile * RoundedAttention::QUERIES;
          attention.attend({q[first], q.stride}, min(RoundedAttention::QUERIES, count - first), {y[first], token});
        }
        if (!part) served[pair] = true;
      });
    });
  }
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
