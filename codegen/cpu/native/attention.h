// Attention over the live part of the cache, a block of keys at a time with a running softmax.
//
// All the query heads that share a key head, at several positions, are the rows of one product, so a block is read once
// for all of them. A lone position has too few rows to occupy a team, so threads take different segments of its keys,
// and the last to finish merges their results. Every query is summed over the same segments, in order, however it is
// run. So its bits depend neither on the threads, nor on the other sequences, nor on how its text was cut into calls.
#pragma once
#include "fixed_keys.h"
#include "indexer.h"
#include "parts.h"
#include "run.h"

namespace qc {

// The tokens of one sequence that attend. Each sees the keys up to its slot, which for fixed keys is always the last.
struct Queries {
  Cache cache;
  Floats in, out;  // of which this is sequence 0
  int first_slot, positions;
  bool causal;
  bool is_decoded;  // it is the only new token of its sequence
  Matrix choices;   // each query's `Choice`, where attention is sparse

  int slot(int position) const { return first_slot + position * causal; }
};

// Cuts the pages into segments. In a window they are of one size. Otherwise they grow, with four to each doubling.
struct Segments {
  int reach;

  int of(int page) const {
    const int unit = page / size(), shift = max(0, 29 - __builtin_clz(unit | 1));
    return reach ? unit : 4 * shift + (unit >> shift);
  }
  int first_page(int segment) const {
    return size() * (reach || segment < 8 ? segment : (4 + segment % 4) << (segment / 4 - 1));
  }
  int size() const { return max(2, reach / (8 * BLOCK)); }
};

class Attention {
 public:
  static constexpr int MOST_PAIRS = 16, MOST_SEGMENTS = 48;  // of a sequence and a key head, whose results are held

  Attention(const Heads& heads, int sequences, u8* common, u8* own)
      : heads_(heads), segments_{heads.reach()}, width_(heads.padded_value_width()), common_{common}, own_{own} {
    const int rows = max(TASK_ROWS, heads.group());
    most_shared_ = min(MOST_PAIRS, sequences * heads.keys) * MOST_SEGMENTS;
    shared_ = common_.take<float>(i64(most_shared_) * heads.group() * result_width());
    queries_ = {own_.take<float>(rows * (heads.key_width + 1)), round_up(heads.key_width, 2)};
    results_ = {own_.take<float>(rows * result_width()), result_width()};
    segment_ = {own_.take<float>(rows * result_width()), result_width()};
    scores_ = {own_.take<float>(QUERY_STRIP * BLOCK), BLOCK};
    block_ = own_.take<float>(heads.block_elements());
  }

  static void require(const Heads& heads, int sequences, Workspace& workspace) {
    const Attention measured(heads, sequences, nullptr, nullptr);
    workspace.require(measured.common_.used, measured.own_.used);
  }

  // Runs `queries_of(0)` to `queries_of(count - 1)`, which are at most CHUNK_ROWS. `finished` holds
  // MOST_PAIRS * MOST_SEGMENTS zeros, and does again afterwards. Without it, no query's segments are shared out.
  template <class QueriesOf> void run(Team& team, int count, QueriesOf queries_of, int* finished) {
    const int step = max(1, TASK_ROWS / heads_.group());
    const bool is_short_of_tasks = finished && team.size > 1 && count * heads_.keys < 4 * team.size;
    int starts[CHUNK_ROWS + 1], held[CHUNK_ROWS + 1];  // each sequence's first task, and first shared result
    i64 work = starts[0] = held[0] = 0;
    for (int index = 0; index < count; index++) {
      const Queries queries = queries_of(index);
      const Task all = whole(queries, 0, 0, queries.positions);
      const int segments = heads_.keys * (segments_.of(all.end_page - 1) + 1 - segments_.of(all.first_page));
      const bool is_shared = is_short_of_tasks && queries.positions == 1 && segments > heads_.keys &&
                             held[index] + segments <= most_shared_;
      starts[index + 1] = starts[index] + (is_shared ? segments : heads_.keys * ceil_div(queries.positions, step));
      held[index + 1] = held[index] + is_shared * segments;
      work += i64(heads_.keys) * queries.positions * (all.end_page - all.first_page);
    }
    team.share(starts[count], count > 1 || work >= 64, [&](i64 number) {
      const int index = std::upper_bound(starts, starts + count, number) - starts - 1, own = number - starts[index];
      const int parts = (starts[index + 1] - starts[index]) / heads_.keys;  // of each head
      const bool is_shared = held[index + 1] > held[index];
      const Queries queries = queries_of(index);
      const auto task_at = [&](int at) {
        const int position = is_shared ? 0 : at % parts * step;
        const Task all = whole(queries, at / parts, position, min(step, queries.positions - position));
        return is_shared ? within(all, segments_.of(all.first_page) + at % parts) : all;
      };
      const Task task = task_at(own), next = task_at(min(own + 1, parts * heads_.keys - 1));
      const u8* afterwards = queries.cache.block(heads_, next.head, next.first_page);
      load_queries(queries, task);
      if (!is_shared) return attend_in_turn(queries, task, afterwards), write(queries, task);

      const int first = held[index] + task.head * parts;
      attend(queries, task, afterwards, shared(held[index] + own));
      if (__atomic_add_fetch(finished + first, 1, __ATOMIC_ACQ_REL) < parts) return;
      finished[first] = 0;
      __builtin_memcpy(results_.data, shared(first).data, heads_.group() * result_width() * sizeof(float));
      for (int part = 1; part < parts; part++) merge(shared(first + part), heads_.group());
      write(queries, task);
    });
  }

 private:
  static constexpr int TASK_ROWS = 96;
  static constexpr float LOWEST = -3e38f;

  struct Task {
    int head, position, positions, first_page, end_page;
  };

  const Heads& heads_;
  Segments segments_;
  int width_, most_shared_;
  Carver common_, own_;
  float *shared_, *block_;
  Matrix queries_, results_, segment_, scores_;
  float totals_[2 * PACKED_STRIP];  // of each query's channels, for `from_codes`

  // A row's running result: its weighted values, a vector of partial sums of the weights, and one of its top score.
  int result_width() const { return width_ + 2 * LANES; }
  Matrix shared(i64 index) const { return {shared_ + index * heads_.group() * result_width(), result_width()}; }
  // The first slot within a query's reach. In a chunk, the query may see fewer.
  int first_key(int slot) const { return heads_.reach() ? max(0, slot + 1 - heads_.reach()) : 0; }
  // Expanding a packed block to floats pays only where many rows then read them.
  bool from_codes(const Queries& queries) const {
    return !PLAIN && heads_.bits && queries.is_decoded && heads_.group() <= 2 * PACKED_STRIP;
  }

  Task whole(const Queries& queries, int head, int position, int positions) const {
    const int last = queries.slot(position + positions - 1);
    return {head, position, positions, first_key(queries.slot(position)) / BLOCK, last / BLOCK + 1};
  }

  Task within(Task task, int segment) const {
    task.first_page = max(task.first_page, segments_.first_page(segment));
    task.end_page = min(task.end_page, segments_.first_page(segment + 1));
    return task;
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

  // What ALiBi and the biases by distance add to the scores of a block, for one head of the query in slot `own`.
  void position_terms(const Cache& cache, int head, int own, int start, float* terms) const {
    const float *counts = cache.header(start / BLOCK).counts, count = cache.count(own + 1);
    const float slope = heads_.slopes ? heads_.slopes[head] : 0;
    for (int i = 0; i < BLOCK; i += LANES) store(terms + i, (load<F>(counts + i) - count) * slope);
    for (int i = 0; heads_.biases && i < BLOCK && start + i <= own; i++)
      terms[i] += heads_.biases[i64(head) * heads_.bias_count + min(own - start - i, heads_.bias_count - 1)];
  }

  void load_queries(const Queries& queries, const Task& task) {
    const int group = heads_.group();
    const float scale = heads_.softcap ? heads_.scale / heads_.softcap : heads_.scale;
    for (int row = 0; row < task.positions * group; row++) {
      const float* query = queries.in.at(0, task.head * group + row % group, task.position + row / group);
      F total = {};
      queries_[row][heads_.key_width] = 0;
      each_vector(heads_.key_width, [&](int i, int count) {
        const F scaled = load_some(query + i, count) * scale;
        store_some(queries_[row] + i, scaled, count), total += scaled;
      });
      if (from_codes(queries)) totals_[row] = sum_lanes(total)[0];
    }
  }

  void attend_in_turn(const Queries& queries, const Task& task, const u8* afterwards) {
    const int first = segments_.of(task.first_page), last = segments_.of(task.end_page - 1);
    for (int segment = first; segment <= last; segment++) {
      const Task part = within(task, segment);
      const u8* next = segment < last ? queries.cache.block(heads_, task.head, part.end_page) : afterwards;
      attend(queries, part, next, segment == first ? results_ : segment_);
      if (segment > first) merge(segment_, task.positions * heads_.group());
    }
  }

  __attribute__((noinline)) void attend(const Queries& queries, const Task& task, const u8* afterwards, Matrix results) {
    const Cache& cache = queries.cache;
    const int group = heads_.group(), rows = task.positions * group;
    const auto slot_of = [&](int row) { return queries.slot(task.position + row / group); };
    const int slot = slot_of(0), end = slot_of(rows - 1) + 1;
    const bool from_codes = this->from_codes(queries), padded = cache.has_padding(end);
    const int height = from_codes ? PACKED_STRIP : QUERY_STRIP;
    const int origin = heads_.chunk ? first_token(cache, end) : 0;
    const auto first_seen = [&](int own) {
      return heads_.chunk ? own - max(0, own - origin) % heads_.chunk : first_key(own);
    };
    const bool has_terms = heads_.slopes || heads_.biases;
    float terms[BLOCK];
    u8 chosen[TASK_ROWS][BLOCK];  // for each position
    for (int row = 0; row < rows; row++) {
      for (int i = 0; i <= width_; i += LANES) store(results[row] + i, F{});
      store(results[row] + width_ + LANES, splat(LOWEST));
    }
    for (int page = max(task.first_page, first_seen(slot) / BLOCK); page < task.end_page; page++) {
      const u8* next = page + 1 < task.end_page ? cache.block(heads_, task.head, page + 1) : afterwards;
      Stream stream = {next, next + cache.block_bytes(heads_)};
      const int start = page * BLOCK;
      bool is_seen = !queries.choices.data;
      for (int i = 0; queries.choices.data && i < task.positions; i++)
        is_seen |= Choice{queries.choices[task.position + i]}.flag(start, chosen[i]);
      if (!is_seen) continue;
      u8* block = cache.block(heads_, task.head, page);
      float* keys = from_codes ? block_ : widened(block, cache.type, end - start, stream);
      const Matrix values = {keys + BLOCK * heads_.key_width, width_};
      const u8* real = padded ? cache.header(page).real : nullptr;
      for (int row = 0; row < rows; row += height) {
        const int count = min(height, rows - row), live = min(BLOCK, slot_of(row + count - 1) + 1 - start);
        if (live <= 0 || first_seen(slot_of(row)) >= start + BLOCK) continue;
        const int vectors = ceil_div(live, LANES);
        float keep[QUERY_STRIP];
        const Matrix strip = {queries_[row], queries_.stride};
        const Matrix sums = {results[row], results.stride};
        PackedProducts packed = {};
        if (!PLAIN) packed = heads_.bits == 4 ? PackedProducts::of<4>(count) : PackedProducts::of<8>(count);
        if (from_codes) packed.score(heads_, block, live, strip, totals_ + row, scores_, stream);
        else product(count, vectors, strip, {keys, BLOCK}, heads_.key_width, scores_, nullptr, stream);
        for (int i = 0, own = slot_of(row), member = row % group; i < count; i++) {
          float* state = results[row + i] + width_;
          if (has_terms) position_terms(cache, task.head * group + member, own, start, terms);
          const int first = first_seen(own) - start;
          const u8* shown = queries.choices.data ? chosen[own - slot] : real;
          keep[i] = weigh(scores_[i], has_terms ? terms : nullptr, vectors, first, own + 1 - start, shown, state);
          if (++member == group) member = 0, own += queries.causal;
        }
        if (from_codes) packed.mix(heads_, block, live, scores_, keep, sums, stream);
        else product(count, width_ / LANES, scores_, values, live, sums, keep, stream);
      }
    }
  }

  // The first `slots` slots of a block, as floats.
  float* widened(u8* block, Type type, int slots, Stream& stream) const {
    if (!PLAIN && heads_.bits) {
      Stream ahead = stream;
      const auto fetch = [&] { ahead.fetch(); };
      if (heads_.bits == 4) unpack_block<4>(heads_, block, min(slots, BLOCK), block_, fetch);
      else unpack_block<8>(heads_, block, min(slots, BLOCK), block_, fetch);
      stream = ahead;
      return block_;
    }
    if (type == Type::F32) return reinterpret_cast<float*>(block);
    const i64 count = i64(BLOCK) * heads_.key_width + min(slots, BLOCK) * width_;
    type == Type::BF16 ? widen<Type::BF16>(block, count, stream) : widen<Type::F16>(block, count, stream);
    return block_;
  }

  template <Type Stored> QC_INLINE void widen(const u8* from, i64 count, Stream& stream) const {
    Stream ahead = stream;
    float* to = block_;
    for (i64 i = 0; i < count; i += BLOCK) {
      QC_UNROLL for (int j = 0; j < BLOCK; j += LANES) store(to + i + j, load_floats<Stored>(from + 2 * (i + j)));
      ahead.fetch();
    }
    stream = ahead;
  }

  // Turns a row's scores into weights, of which those outside [first, end) are 0. Gives the factor for its older sums.
  QC_INLINE float weigh(float* scores, const float* terms, int vectors, int first, int end, const u8* real,
                        float* state) const {
    const F before = load<F>(state + LANES), hidden = splat(-__builtin_inff());
    F top = before;
    if (heads_.softcap || terms || real || first > 0 || end < vectors * LANES) {
      for (int i = 0; i < vectors * LANES; i += LANES) {
        F score = load<F>(scores + i);
        if (heads_.softcap) score = heads_.softcap * tanh(score);
        if (terms) score += load<F>(terms + i);
        if (real) score = load_bytes(real + i) != 0 ? score : hidden;
        store(scores + i, U(lane_numbers() + (i - first)) < u32(max(0, end - first)) ? score : hidden);
      }
    }
    for (int i = 0; i < vectors * LANES; i += LANES) top = larger(top, load<F>(scores + i));
    top = max_lanes(top);
    const F keep = exp(before - top);
    F total = load<F>(state) * keep;
    for (int i = 0; i < vectors * LANES; i += LANES) {
      const F weight = exp(load<F>(scores + i) - top);
      store(scores + i, weight);
      total += weight;
    }
    store(state, total), store(state + LANES, top);
    return keep[0];
  }

  // Adds a segment's results to `results_`. There is one copy of this code, so that it always rounds alike.
  __attribute__((noinline)) void merge(Matrix segment, int rows) const {
    for (int row = 0; row < rows; row++) {
      float *to = results_[row], *from = segment[row];
      const F old_top = load<F>(to + width_ + LANES), new_top = load<F>(from + width_ + LANES);
      const F top = larger(old_top, new_top), keep = exp(old_top - top), factor = exp(new_top - top);
      for (int i = 0; i <= width_; i += LANES) store(to + i, load<F>(to + i) * keep + load<F>(from + i) * factor);
      store(to + width_ + LANES, top);
    }
  }

  void write(const Queries& queries, const Task& task) const {
    const int group = heads_.group();
    for (int row = 0; row < task.positions * group; row++) {
      float* out = queries.out.at(0, task.head * group + row % group, task.position + row / group);
      float total = sum_lanes(load<F>(results_[row] + width_))[0];
      const F top = load<F>(results_[row] + width_ + LANES);
      if (heads_.sinks) total += exp(heads_.sinks[task.head * group + row % group] - top)[0];
      const float factor = total == 0 ? 0 : 1 / total;
      each_vector(heads_.value_width, [&](int i, int count) {
        store_some(out + i, load<F>(results_[row] + i) * factor, count);
      });
    }
  }
};

}  // namespace qc
