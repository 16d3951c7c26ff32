// Attention over the live part of the cache, a block of keys at a time with a running softmax.
//
// All the query heads that share a key head, at several positions, are the rows of one product, so a block is read once
// for all of them. A lone position has too few rows to occupy a team, so its keys are cut into segments, whose results
// the last thread to finish merges. The cuts depend on the sizes alone, never on the number of threads.
#pragma once
#include "fixed_keys.h"
#include "indexer.h"

namespace qc {

// The tokens that attend. Each sees the keys up to its slot, which for fixed keys is always the last.
struct Queries {
  Floats in, out;
  int first_slot, positions;
  bool padded, causal;
  Floats choices;  // each query's `Choice`, where attention is sparse

  int slot(int position) const { return first_slot + position * causal; }
};

class Attention {
 public:
  Attention(const Heads& heads, const Cache& cache, u8* common, u8* own)
      : heads_(heads), cache_(cache), width_(heads.padded_value_width()), common_{common}, own_{own} {
    const int rows = max(TASK_ROWS, heads.group());
    segments_ = common_.take<float>(most_segments() * cache.batch * heads.queries * result_width());
    queries_ = {own_.take<float>(rows * (heads.key_width + 1)), round_up(heads.key_width, 2)};
    results_ = {own_.take<float>(rows * result_width()), result_width()};
    scores_ = {own_.take<float>(QUERY_STRIP * BLOCK), BLOCK};
    block_ = own_.take<float>(heads.block_elements());
  }

  static void require(const Heads& heads, const Cache& cache, Workspace& workspace) {
    const Attention measured(heads, cache, nullptr, nullptr);
    workspace.require(measured.common_.used, measured.own_.used);
  }

  // `finished` holds a zero for each sequence and key head, and does again afterwards.
  void run(Team& team, const Queries& queries, int* finished) {
    const i64 pairs = i64(cache_.batch) * heads_.keys;
    const int first_page = first_key(queries.first_slot) / BLOCK;
    const int pages = queries.slot(queries.positions - 1) / BLOCK + 1 - first_page;
    const int step = max(1, TASK_ROWS / heads_.group()), tiles = ceil_div(queries.positions, step);
    const int segments = queries.positions == 1 ? max(1, min<int>(most_segments(), pages / 4 * 2)) : 1;
    const auto task_at = [&](i64 index) {
      const int part = index % (tiles * segments), pair = index / (tiles * segments), position = part / segments * step;
      Task task = {pair / heads_.keys, pair % heads_.keys, position, min(step, queries.positions - position), 0, 0};
      task.first_page = first_key(queries.slot(position)) / BLOCK;
      task.end_page = queries.slot(position + task.positions - 1) / BLOCK + 1;
      if (segments > 1) {
        task.first_page = first_page + pages * part / segments;
        task.end_page = first_page + pages * (part + 1) / segments;
      }
      return task;
    };
    const i64 tasks = pairs * tiles * segments;
    team.share(tasks, queries.positions > 1 || pairs * pages >= 64, [&](i64 index) {
      const Task task = task_at(index), next = task_at(min(index + 1, tasks - 1));
      const i64 size = heads_.group() * result_width();
      const Matrix results = segments == 1 ? results_ : Matrix{segments_ + index * size, result_width()};
      attend(queries, task, cache_.block(heads_, next.sequence, next.head, next.first_page), results);
      if (segments == 1) return write(queries, task, results);
      if (__atomic_add_fetch(finished + index / segments, 1, __ATOMIC_ACQ_REL) < segments) return;
      finished[index / segments] = 0;
      merge(segments_ + index / segments * segments * size, segments);
      write(queries, task, results_);
    });
  }

 private:
  static constexpr int TASK_ROWS = 96;
  static constexpr float LOWEST = -3e38f;

  struct Task {
    int sequence, head, position, positions, first_page, end_page;
  };

  const Heads& heads_;
  const Cache& cache_;
  int width_;
  Carver common_, own_;
  float *segments_, *block_;
  Matrix queries_, results_, scores_;

  // A row's running result: its weighted values, a vector of partial sums of the weights, and one of its top score.
  int result_width() const { return width_ + 2 * LANES; }
  i64 most_segments() const { return 2 * ceil_div(12, i64(cache_.batch) * heads_.keys); }
  // The first slot within a query's reach. In a chunk, the query may see fewer.
  int first_key(int slot) const { return heads_.reach() ? max(0, slot + 1 - heads_.reach()) : 0; }

  // The slot of a sequence's first real token, if that comes before `end`.
  int first_token(int sequence, int end) const {
    const u8* real = cache_.real + i64(sequence) * cache_.capacity;
    const void* found = __builtin_memchr(real, 1, end);
    return found ? static_cast<const u8*>(found) - real : 0;
  }

  // What ALiBi and the biases by distance add to the scores of a block, for one head of the query in slot `own`.
  void position_terms(int sequence, int head, int own, int start, float* terms) const {
    const float* counts = cache_.counts + i64(sequence) * cache_.capacity;
    const float slope = heads_.slopes ? heads_.slopes[head] : 0;
    for (int i = 0; i < BLOCK; i += LANES) store(terms + i, (load<F>(counts + start + i) - counts[own]) * slope);
    for (int i = 0; heads_.biases && i < BLOCK && start + i <= own; i++)
      terms[i] += heads_.biases[i64(head) * heads_.bias_count + min(own - start - i, heads_.bias_count - 1)];
  }

  void attend(const Queries& queries, const Task& task, const u8* afterwards, Matrix results) {
    const int group = heads_.group(), rows = task.positions * group;
    const auto slot_of = [&](int row) { return queries.slot(task.position + row / group); };
    const int slot = slot_of(0), end = slot_of(rows - 1) + 1;
    const float scale = heads_.softcap ? heads_.scale / heads_.softcap : heads_.scale;
    // Expanding a packed block to floats pays only where many rows then read them.
    const bool from_codes = heads_.bits && rows <= 2 * PACKED_STRIP;
    const int height = from_codes ? PACKED_STRIP : QUERY_STRIP;
    const int origin = heads_.chunk ? first_token(task.sequence, end) : 0;
    const auto first_seen = [&](int own) {
      return heads_.chunk ? own - max(0, own - origin) % heads_.chunk : first_key(own);
    };
    const bool has_terms = heads_.slopes || heads_.biases;
    float totals[2 * PACKED_STRIP], terms[BLOCK];
    u8 chosen[TASK_ROWS][BLOCK];  // for each position
    for (int row = 0; row < rows; row++) {
      const float* query = queries.in.at(task.sequence, task.head * group + row % group, task.position + row / group);
      F total = {};
      queries_[row][heads_.key_width] = 0;
      each_vector(heads_.key_width, [&](int i, int count) {
        const F scaled = load_some(query + i, count) * scale;
        store_some(queries_[row] + i, scaled, count), total += scaled;
      });
      if (from_codes) totals[row] = sum_lanes(total)[0];
      for (int i = 0; i <= width_; i += LANES) store(results[row] + i, F{});
      store(results[row] + width_ + LANES, splat(LOWEST));
    }
    for (int page = max(task.first_page, first_seen(slot) / BLOCK); page < task.end_page; page++) {
      const u8* next = page + 1 < task.end_page ? cache_.block(heads_, task.sequence, task.head, page + 1) : afterwards;
      Stream stream = {next, next + cache_.block_bytes(heads_)};
      const int start = page * BLOCK;
      bool is_seen = !queries.choices.data;
      for (int i = 0; queries.choices.data && i < task.positions; i++)
        is_seen |= Choice{queries.choices.at(task.sequence, 0, task.position + i)}.flag(start, chosen[i]);
      if (!is_seen) continue;
      u8* block = cache_.block(heads_, task.sequence, task.head, page);
      float* keys = from_codes ? block_ : widened(block, end - start, stream);
      const Matrix values = {keys + BLOCK * heads_.key_width, width_};
      const u8* real = queries.padded ? cache_.real + i64(task.sequence) * cache_.capacity + start : nullptr;
      for (int row = 0; row < rows; row += height) {
        const int count = min(height, rows - row), live = min(BLOCK, slot_of(row + count - 1) + 1 - start);
        if (live <= 0 || first_seen(slot_of(row)) >= start + BLOCK) continue;
        const int vectors = ceil_div(live, LANES);
        float keep[QUERY_STRIP];
        const Matrix strip = {queries_[row], queries_.stride};
        const Matrix sums = {results[row], results.stride};
        const PackedProducts packed = heads_.bits == 4 ? PackedProducts::of<4>(count) : PackedProducts::of<8>(count);
        if (from_codes) packed.score(heads_, block, live, strip, totals + row, scores_, stream);
        else product(count, vectors, strip, {keys, BLOCK}, heads_.key_width, scores_, nullptr, stream);
        for (int i = 0, own = slot_of(row), member = row % group; i < count; i++) {
          float* state = results[row + i] + width_;
          if (has_terms) position_terms(task.sequence, task.head * group + member, own, start, terms);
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
  float* widened(u8* block, int slots, Stream& stream) const {
    if (heads_.bits) {
      Stream ahead = stream;
      const auto fetch = [&] { ahead.fetch(); };
      if (heads_.bits == 4) unpack_block<4>(heads_, block, min(slots, BLOCK), block_, fetch);
      else unpack_block<8>(heads_, block, min(slots, BLOCK), block_, fetch);
      stream = ahead;
      return block_;
    }
    if (cache_.type == Type::F32) return reinterpret_cast<float*>(block);
    const i64 count = i64(BLOCK) * heads_.key_width + min(slots, BLOCK) * width_;
    cache_.type == Type::BF16 ? widen<Type::BF16>(block, count, stream) : widen<Type::F16>(block, count, stream);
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

  void merge(const float* parts, int count) {
    const i64 size = heads_.group() * result_width();
    for (int row = 0; row < heads_.group(); row++, parts += result_width()) {
      F top = splat(LOWEST);
      for (int part = 0; part < count; part++) top = larger(top, load<F>(parts + part * size + width_ + LANES));
      store(results_[row] + width_ + LANES, top);
      for (int part = 0; part < count; part++) {
        const F factor = exp(load<F>(parts + part * size + width_ + LANES) - top);
        for (int i = 0; i <= width_; i += LANES) {
          const F so_far = part ? load<F>(results_[row] + i) : F{};
          store(results_[row] + i, so_far + load<F>(parts + part * size + i) * factor);
        }
      }
    }
  }

  void write(const Queries& queries, const Task& task, Matrix results) const {
    const int group = heads_.group();
    for (int row = 0; row < task.positions * group; row++) {
      float* out = queries.out.at(task.sequence, task.head * group + row % group, task.position + row / group);
      float total = sum_lanes(load<F>(results[row] + width_))[0];
      const F top = load<F>(results[row] + width_ + LANES);
      if (heads_.sinks) total += exp(heads_.sinks[task.head * group + row % group] - top)[0];
      const float factor = total == 0 ? 0 : 1 / total;
      each_vector(heads_.value_width, [&](int i, int count) {
        store_some(out + i, load<F>(results[row] + i) * factor, count);
      });
    }
  }
};

}  // namespace qc
