// Attention outside the step, in which each query sees every key.
#include "attention.h"
#include "launch.h"
#include "rounded_attention.h"

using namespace qc;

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
  AttentionMemory::require(*heads, 0, workspace);
  return launch_with(workspace, min(threads, MOST_THREADS), [&](Team& team) {
    Attention<BUILT_FOR> attention(*heads, 0, workspace.common(), workspace.own(team));
    for (i64 first = 0; first < fixed->batch; first += CHUNK_ROWS) {
      Queries queries[CHUNK_ROWS];
      const int sequences = min<i64>(CHUNK_ROWS, fixed->batch - first);
      for (int index = 0; index < sequences; index++) {
        const Floats own = {in.at(first + index, 0, 0), 0, in.head_stride, in.position_stride};
        const Floats results = {out + (first + index) * count * token, 0, heads->value_width, token};
        queries[index] = {fixed->cache(first + index), own, results, fixed->length - 1, count};
      }
      attention.run(team, queries, sequences, nullptr);
    }
  });
}

// `qc_attend` in int8, straight from `keys` and `values`, which have `length` positions. `served` [batch][heads] gets
// whether each head's result has been written: it is not where rounding would cost too much, or with no VNNI.
QC_EXPORT bool qc_attend_rounded(const Heads* heads, int batch, Floats in, int count, Floats keys, Floats values,
                                 int length, const u8* real, float* out, bool* served, int threads) {
  const int pairs = batch * heads->queries, tiles = ceil_div(count, RoundedAttention::QUERIES);
  __builtin_memset(served, 0, pairs);
  if constexpr (HAS_DOT && REGISTERS == 32 && !SIGNED_CODES) {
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
