// The indexer of sparse attention: `top_keys` in qcompile/ir/state/indexer.py. Its keys lie in the cache as those of a
// layer with one head and no values.
//
// ReLU makes equal scores common, and they should fall as in the model's own code. So the selection makes the same
// calls as torch.topk on a CPU, on the same row: one as long as the whole call's text, hidden keys included.
#pragma once
#include "products.h"
#include "team.h"

namespace qc {

// A query's choice, in a row of a buffer: the number of keys, and then their slots in rising order, all as floats.
struct KeyChoice {
  const float* row;

  // Sets a flag for each slot of the block at `start`. False if none of them is chosen.
  bool flag(int start, u8* flags) const {
    const float *end = row + 1 + int(*row), *first = first_above(row + 1, end, start - 1), *at = first;
    __builtin_memset(flags, 0, BLOCK);
    for (; at < end && *at < start + BLOCK; at++) flags[int(*at) - start] = 1;
    return at > first;
  }
};

struct IndexerQuery {
  Matrix heads;
  const float* weights;
  float* choice;
  Cache cache;
  int slot, length;  // the second is that of the text, once the call is done
};

class Indexer {
 public:
  using Query = IndexerQuery;

  Indexer(const Heads& heads, int count, u8* common, u8* own)
      : heads_(heads), count_(count), common_{common}, own_{own} {
    shared_scores_ = common_.take<float>(SPAN), own_scores_ = own_.take<float>(SPAN);
    products_ = {own_.take<float>(QUERY_STRIP * BLOCK), BLOCK};
    block_ = own_.take<float>(heads.block_elements());
    ranked_ = own_.take<Ranked>(i64(count) * HEAP_FROM);
  }

  static void require(const Heads& heads, int count, Workspace& workspace) {
    const Indexer measured(heads, count, nullptr, nullptr);
    workspace.require(measured.common_.used, measured.own_.used);
  }

  // Chooses for each of `rows` queries. With few rows, the team shares each one's keys.
  template <class QueryAt> void run(Team& team, int rows, QueryAt query_at) {
    if (rows >= team.size) return team.share(rows, true, [&](i64 row) { choose(query_at(row), nullptr); });
    for (int row = 0; row < rows; row++) choose(query_at(row), &team);
  }

 private:
  static constexpr int SPAN = 128 * BLOCK;  // the slots that are scored at a time
  static constexpr int HEAP_FROM = 64;      // times the count: the length from which torch keeps a heap of the best

  struct Ranked {
    float score;
    int slot;
  };

  const Heads& heads_;
  int count_;
  Carver common_, own_;
  float *shared_scores_, *own_scores_, *block_;
  Matrix products_;
  Ranked* ranked_;

  void choose(const Query& query, Team* team);  // in parts/indexer.cpp, since <algorithm> is slow to parse

  void score(const Query& query, int page, float* scores) const {
    u8* block = query.cache.block(heads_, 0, page);
    const Type type = query.cache.type;
    Lines keys = {block, heads_.key_width * STRIPE * size_of(type)};
    if (type == Type::F16) keys = widen<Reader<Storage::F16>>(keys, BLOCK, heads_.key_width, block_);
    if (type == Type::BF16) keys = widen<Reader<Storage::BF16>>(keys, BLOCK, heads_.key_width, block_);
    F totals[BLOCK / LANES] = {};
    Stream none = {block, block};
    for (int head = 0; head < heads_.queries; head += QUERY_STRIP) {
      const int count = min(QUERY_STRIP, heads_.queries - head);
      const Matrix strip = {query.heads[head], query.heads.stride};
      multiply<Reader<Storage::F32>>(count, BLOCK, heads_.key_width, strip, keys, products_, nullptr, none);
      for (int i = 0; i < count; i++)
        for (int v = 0; v < BLOCK / LANES; v++)
          totals[v] += larger(F{}, load<F>(products_[i] + v * LANES)) * query.weights[head + i];
    }
    __builtin_memcpy(scores, totals, sizeof totals);
  }
};

}  // namespace qc
