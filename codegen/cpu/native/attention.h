// Attention over the live part of the cache, a block of keys at a time with a running softmax.
//
// All the query heads that share a key head, at several positions, are the rows of one product, so a block is read once
// for all of them. A row meets the same arithmetic in the same order whatever other rows there are. So its bits depend
// neither on the threads, nor on the other sequences, nor on how its text was cut into calls.
#pragma once
#include "attention_tasks.h"
#include "indexer.h"
#include "softmax.h"

namespace qc {

// A part of the library has the products for one kind of cache, which keeps its build short.
#ifndef QC_STORAGE
#define QC_STORAGE 0
#endif
constexpr Storage BUILT_FOR = Storage(QC_STORAGE);

// The workspace of one thread. With no memory behind it, it measures.
class AttentionMemory {
 public:
  AttentionMemory(const Heads& heads, int sequences, u8* common, u8* own)
      : heads_(heads), width_(heads.padded_value_width()), shared_rows_(AttentionTasks::shared_rows(heads, sequences)),
        common_{common}, own_{own} {
    const int rows = max(TASK_ROWS, heads.group()), floats = Running::floats(width_);
    const int query_floats = round_up(heads.bits == 16 ? ceil_div(heads.key_width, 2) : heads.key_width, 16);
    shared_ = {common_.take<float>(i64(shared_rows_) * floats), floats};
    rows_ = own_.take<Row>(rows);
    queries_ = {own_.take<float>(rows * query_floats), query_floats};
    results_ = {own_.take<float>(rows * floats), floats};
    segment_ = {own_.take<float>(rows * floats), floats};
    scores_ = {own_.take<float>(BATCH * BLOCK), BLOCK};
    chosen_ = own_.take<u8>(TASK_ROWS * BLOCK);
    widened_ = own_.take<float>(heads.block_elements() + BLOCK);
  }

  static void require(const Heads& heads, int sequences, Workspace& workspace) {
    const AttentionMemory measured(heads, sequences, nullptr, nullptr);
    workspace.require(measured.common_.used, measured.own_.used);
  }

 protected:
  static constexpr int BATCH = 4 * QUERY_STRIP;  // rows that read a block's keys, and then its values, while in L1

  struct Row {
    int head, position;  // the second counts from the task's first
    int first, slot;     // of the keys that it sees
    float of_query;      // see `Weigher::score`
  };

  const Heads& heads_;
  int width_, shared_rows_;
  Carver common_, own_;
  Matrix shared_, queries_, results_, segment_, scores_;
  Row* rows_;
  u8* chosen_;  // [position][BLOCK]
  float* widened_;
};

template <Storage Stored> class Attention : AttentionMemory {
 public:
  using AttentionMemory::AttentionMemory;

  // Runs at most CHUNK_ROWS sequences. `finished` holds `AttentionTasks::COUNTERS` zeros, and does again afterwards. It
  // may be null in a workspace for no sequences.
  void run(Team& team, const Queries* queries, int sequences, int* finished) {
    const AttentionTasks tasks(heads_, queries, sequences, team.size, shared_rows_);
    // Parts of the keys are dealt like cards, so that every thread ends on short ones. Other tasks go in runs, so that
    // a thread mostly attends for the rows that it has just computed.
    const int hands = tasks.has_parts ? team.size : 1, turns = ceil_div(tasks.count, hands);
    team.share(turns * hands, sequences > 1 || tasks.work >= 64, [&](int place) {
      const int number = place % turns * hands + place / turns;
      if (number < tasks.count) run(tasks[number], tasks[min(number + hands, tasks.count - 1)], finished);
    });
  }

 private:
  using Keys = KeyReader<Stored>;
  using Values = Reader<Stored>;
  static constexpr bool MAY_WIDEN = Stored != Storage::F32 && Stored != Storage::SHORTS;
  static constexpr int WIDEN_FROM = 3 * QUERY_STRIP;

  // One block, and the rows [first_row, end_row) that see some of it.
  struct Visit {
    const Cache& cache;
    int start, live, first_row, end_row;
    const u8 *grids, *real;
    bool is_sparse;
  };

  int end_page_;                  // of the task
  const u8* afterwards_[2] = {};  // the blocks that this thread expects to read after it

  __attribute__((noinline)) void run(const AttentionTask& task, const AttentionTask& next, int* finished) {
    const int rows = task.positions * heads_.group();
    const Segments segments = {heads_.reach()};
    if (const u8* block = task.block(heads_, task.first_page); block != *afterwards_) {
      const i64 half = task.queries->cache.block_bytes(heads_) / 2;
      QC_LOOP for (i64 i = 0; i < half; i += LINE) __builtin_prefetch(block + i), __builtin_prefetch(block + half + i);
    }
    end_page_ = task.end_page;
    afterwards_[0] = next.block(heads_, next.first_page), afterwards_[1] = next.second_block(heads_);
    load_queries(task);
    const int first = segments.of(task.first_page), last = segments.of(task.end_page - 1);
    for (int segment = first; segment <= last; segment++) {
      attend(task.within(segments, segment), segment == first ? results_ : segment_);
      if (segment > first) merge(segment_, rows);
    }
    if (task.parts) {
      const auto shared = [&](int part) { return Matrix{shared_[task.row + part * rows], shared_.stride}; };
      const i64 bytes = rows * results_.stride * sizeof(float);
      __builtin_memcpy(shared(task.part).data, results_.data, bytes);
      if (__atomic_add_fetch(finished + task.counter, 1, __ATOMIC_ACQ_REL) < task.parts) return;
      finished[task.counter] = 0;
      __builtin_memcpy(results_.data, shared(0).data, bytes);
      for (int part = 1; part < task.parts; part++) merge(shared(part), rows);
    }
    for (int row = 0; row < rows; row++) {
      const int head = rows_[row].head;
      float* out = task.queries->out.at(0, head, task.position + rows_[row].position);
      fetch_row(out + 2 * task.queries->out.position_stride, heads_.value_width);
      Running{results_[row], width_}.write(heads_.sinks ? heads_.sinks + head : nullptr, heads_.value_width, out);
    }
  }

  void merge(Matrix segment, int rows) const {
    for (int row = 0; row < rows; row++) Running{results_[row], width_}.merge({segment[row], width_});
  }

  // The slot of a sequence's first real token, if that comes before `end`.
  static int first_token(const Cache& cache, int end) {
    for (int start = 0; start < end; start += BLOCK) {
      const u8* real = cache.header(start / BLOCK).real;
      if (const void* found = __builtin_memchr(real, 1, min(BLOCK, end - start)))
        return start + static_cast<const u8*>(found) - real;
    }
    return 0;
  }

  void load_queries(const AttentionTask& task) {
    const Queries& queries = *task.queries;
    const int group = heads_.group(), width = heads_.key_width;
    const int origin = heads_.chunk ? first_token(queries.cache, queries.slot(queries.positions - 1) + 1) : 0;
    const float scale = heads_.scale * (heads_.softcap ? 1 / heads_.softcap : LOG2_E);
    for (int position = 0, row = 0; position < task.positions; position++) {
      const int slot = queries.slot(task.position + position);
      const int first = heads_.chunk ? slot - max(0, slot - origin) % heads_.chunk : heads_.first_key(slot);
      for (int head = task.head * group; head < (task.head + 1) * group; head++, row++) {
        const float* query = queries.in.at(0, head, task.position + position);
        fetch_row(query + 2 * queries.in.position_stride, width);
        float* to = queries_[row];
        F of_query = {};
        if constexpr (Stored == Storage::SHORTS) {
          const F step = step_by_norm(query, width);
          each_short(query, width, step, [&](int i, int, Halves codes) { store(to + i / 2, codes); });
          of_query = step * scale;
        } else {
          for (int i = 0; i < width; i += LANES) {
            const F scaled = load_some(query + i, width - i) * scale;
            store(to + i, scaled), of_query += scaled;
          }
          of_query = sum_lanes(of_query);
        }
        rows_[row] = {head, position, first, slot, of_query[0]};
      }
    }
  }

  // Writes the results for the task's pages, which are all in one segment.
  __attribute__((noinline)) void attend(const AttentionTask& task, Matrix results) {
    const Queries& queries = *task.queries;
    const Cache& cache = queries.cache;
    const int rows = task.positions * heads_.group(), end = rows_[rows - 1].slot + 1;
    const int key_lines = heads_.bits ? heads_.key_bytes() * 8 / Keys::COLUMN_BITS : heads_.key_width;
    const int key_stride = key_lines * Keys::LINE_BYTES;
    constexpr int VALUE_STRIDE = (Values::IN_PAIRS ? BLOCK / 2 : BLOCK) * Values::LINE_BYTES;
    const u32 values_at = BLOCK / STRIPE * key_stride, grids_at = values_at + BLOCK * width_ * bits_of(Stored) / 8;
    const u32 bytes = grids_at + 2 * BLOCK * grid_runs(Stored);
    const auto later = [&](int page) {
      return page < end_page_ ? task.block(heads_, page) : afterwards_[page - end_page_];
    };
    const bool is_padded = cache.has_padding(end), is_sparse = queries.choices.data;
    for (int row = 0; row < rows; row++) Running{results[row], width_}.clear();
    int first_row = 0, end_row = 0;
    for (int page = max(task.first_page, rows_->first / BLOCK); page < task.end_page; page++) {
      const int start = page * BLOCK, live = min(BLOCK, end - start);
      while (rows_[first_row].slot < start) first_row++;
      while (end_row < rows && rows_[end_row].first < start + BLOCK) end_row++;
      bool is_seen = !is_sparse;
      for (int i = 0; is_sparse && i < task.positions; i++)
        is_seen |= KeyChoice{queries.choices[task.position + i]}.flag(start, chosen_ + i * BLOCK);
      if (!is_seen || first_row >= end_row) continue;

      const u8* block = task.block(heads_, page);
      const u8* real = is_padded ? cache.header(page).real : nullptr;
      const Visit visit = {cache, start, live, first_row, end_row, block + grids_at, real, is_sparse};
      const Lines keys = {block, key_stride}, values = {block + values_at, VALUE_STRIDE};
      const auto stream = [&](u32 read) {  // the second half of the next block, and the first of the one after it
        read *= u32(end_row - first_row + QUERY_STRIP - 1) / QUERY_STRIP;
        return Stream{later(page + 1) + bytes / 2, later(page + 2), (LINE * bytes + read - 1) / read};
      };
      if constexpr (MAY_WIDEN) {
        if (end_row - first_row >= WIDEN_FROM) {
          using Floats = Reader<Storage::F32>;
          const int depth = key_lines * Keys::DEPTHS;
          read_block<Floats, Floats>(visit, widen<Keys>(keys, BLOCK, key_lines, widened_), depth,
                                     widen<Values>(values, width_, live, widened_ + depth * BLOCK), results,
                                     stream(grids_at / bits_of(Stored) * 32));
          continue;
        }
      }
      read_block<Keys, Values>(visit, keys, key_lines, values, results, stream(grids_at));
    }
  }

  template <class ReadKeys, class ReadValues>
  QC_INLINE void read_block(const Visit& visit, Lines keys, int key_lines, Lines values, Matrix results,
                            Stream stream) {
    float factors[BATCH];
    for (int first = visit.first_row; first < visit.end_row; first += BATCH) {
      const int end = min(first + BATCH, visit.end_row);
      const auto each_strip = [&](auto use) {
        for (int row = first, count; row < end; row += count) {
          const int left = end - row;  // the last two strips are alike, since a low one is slow
          count = left <= QUERY_STRIP ? left : min(QUERY_STRIP, (left + 1) / 2);
          const int live = min(BLOCK, rows_[row + count - 1].slot + 1 - visit.start);
          use(row, count, live, Matrix{scores_[row - first], BLOCK});
        }
      };
      each_strip([&](int row, int count, int live, Matrix scores) {
        multiply<ReadKeys>(count, live, key_lines, {queries_[row], queries_.stride}, keys, scores, nullptr, stream);
      });
      weigh(visit, first, end, results, factors);
      each_strip([&](int row, int count, int live, Matrix weights) {
        const int depth = Values::IN_PAIRS ? pair_lines(live) : live;
        const Matrix sums = {results[row], results.stride};
        multiply<ReadValues>(count, width_, depth, weights, values, sums, factors + row - first, stream);
      });
    }
  }

  // Turns `scores_` into the weights of rows [first, end). There is one copy of this code, so it always rounds alike.
  __attribute__((noinline)) void weigh(const Visit& visit, int first, int end, Matrix results, float* factors) const {
    const Weigher<Stored> weigher(visit.grids, visit.live);
    constexpr int VECTORS = BLOCK / LANES;
    const bool is_plain = !(heads_.softcap || heads_.slopes || heads_.biases || visit.real || visit.is_sparse);
    F sums[BATCH];
    for (int index = first; index < end; index++) {
      const Row& row = rows_[index];
      float* held = scores_[index - first];
      F scores[VECTORS];
      QC_UNROLL for (int v = 0; v < VECTORS; v++) scores[v] = weigher.score(held, v, row.of_query);
      if (!is_plain) {
        QC_UNROLL for (int v = 0; v < VECTORS; v++) store(held + v * LANES, scores[v]);
        adjust(visit, row, held);
        QC_UNROLL for (int v = 0; v < VECTORS; v++) scores[v] = load<F>(held + v * LANES);
      }
      if (row.first > visit.start || row.slot < visit.start + BLOCK - 1) {
        const U from_first = U(lane_numbers() + (visit.start - row.first));
        QC_UNROLL for (int v = 0; v < VECTORS; v++)
          scores[v] = from_first + v * LANES <= u32(row.slot - row.first) ? scores[v] : splat(-__builtin_inff());
      }
      sums[index - first] = weigher.weigh(scores, {results[index], width_}, held);
    }
    weigher.finish(scores_, end - first, sums, factors);
  }

  // Applies the soft cap, ALiBi and the biases by distance, and hides padding and the keys that were not chosen.
  __attribute__((noinline)) void adjust(const Visit& visit, const Row& row, float* scores) const {
    const u8* shown = visit.is_sparse ? chosen_ + row.position * BLOCK : visit.real;
    for (int i = 0; heads_.softcap && i < BLOCK; i += LANES)
      store(scores + i, heads_.softcap * LOG2_E * tanh(load<F>(scores + i)));
    if (heads_.slopes) {
      const float *counts = visit.cache.header(visit.start / BLOCK).counts, count = visit.cache.count(row.slot + 1);
      const float slope = heads_.slopes[row.head] * LOG2_E;
      for (int i = 0; i < BLOCK; i += LANES)
        store(scores + i, load<F>(scores + i) + (load<F>(counts + i) - count) * slope);
    }
    for (int i = 0, distance = row.slot - visit.start; heads_.biases && i < BLOCK && distance >= 0; i++, distance--)
      scores[i] += heads_.biases[i64(row.head) * heads_.bias_count + min(distance, heads_.bias_count - 1)] * LOG2_E;
    for (int i = 0; shown && i < BLOCK; i += LANES)
      store(scores + i, load_bytes(shown + i) != 0 ? load<F>(scores + i) : splat(-__builtin_inff()));
  }
};

}  // namespace qc
