// How attention is cut into tasks for a team.
//
// A task is one key head at some positions of one sequence. A few positions have too few tasks to occupy a team, so
// their keys are then cut into parts, and the last to finish merges the results. Every query is summed over the same
// segments, in order, however it is run. So only the first part may hold several. It holds as many as the balance
// allows, since passing a result to another core is slow.
#pragma once
#include "fixed_keys.h"
#include "run.h"

namespace qc {

constexpr int TASK_ROWS = 128;  // positions times the query heads of a key head

// The tokens of one sequence that attend. Each sees the keys up to its slot, which for fixed keys is always the last.
struct Queries {
  Cache cache;
  Floats in, out;  // of which this is sequence 0
  int first_slot, positions;
  bool causal;
  Matrix choices;  // each query's `KeyChoice`, where attention is sparse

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

struct AttentionTask {
  const Queries* queries;
  int head, position, positions, first_page, end_page;
  // Where the task is a part of the keys: which of how many, its head's counter, and the first row of its head's results.
  int part, parts, counter, row;

  AttentionTask within(Segments segments, int segment) const {
    AttentionTask task = *this;
    task.first_page = max(first_page, segments.first_page(segment));
    task.end_page = min(end_page, segments.first_page(segment + 1));
    return task;
  }
  const u8* block(const Heads& heads, int page) const { return queries->cache.block(heads, head, page); }
  const u8* second_block(const Heads& heads) const { return block(heads, min(first_page + 1, end_page - 1)); }
};

// Numbers the tasks of up to CHUNK_ROWS sequences. Within one, the first positions or the longest parts lead.
class AttentionTasks {
 public:
  static constexpr int COUNTERS = 512;  // one for each key head whose keys are cut into parts
  int count;
  bool has_parts;
  i64 work = 0;  // in blocks, once for each position

  // The rows of results that the team must have room for.
  static int shared_rows(const Heads& heads, int sequences) {
    const int rows = max(heads.group(), min(TASK_ROWS, FEW_POSITIONS * heads.group()));
    return min(PAIRS, sequences * heads.keys) * SEGMENTS * rows;
  }

  AttentionTasks(const Heads& heads, const Queries* queries, int sequences, int threads, int shared_rows)
      : heads_(heads), queries_(queries), sequences_(sequences), segments_{heads.reach()} {
    const int most_positions = max(1, TASK_ROWS / heads.group());
    const int pairs = sequences * heads.keys, places = round_up(pairs, threads);
    const bool is_short_of_tasks = threads > 1 && pairs < 4 * threads;
    int counter = 0, row = 0;
    starts_[0] = 0;
    for (int index = 0; index < sequences; index++) {
      const int positions = queries[index].positions;
      const AttentionTask all = whole(index, 0, 0, positions);
      const int pages = all.end_page - all.first_page, leading = min(pages * 3 / 4, pages * pairs / places);
      const int second = max(segments_.of(all.first_page) + 1, segments_.of(all.first_page + leading));
      const int key_parts = segments_.of(all.end_page - 1) + 2 - second;
      const int rows = key_parts * positions * heads.queries;
      const bool is_shared = is_short_of_tasks && key_parts > 1 && positions <= min(FEW_POSITIONS, most_positions) &&
                             counter + heads.keys <= COUNTERS && row + rows <= shared_rows;
      const int wanted = min<int>(ceil_div(2 * threads, pairs), positions * heads.group() / FEW_ROWS);
      const int parts = max<int>(ceil_div(positions, most_positions), min(wanted, positions));
      cuts_[index] = {is_shared ? key_parts : parts, counter, row, is_shared ? second : 0};
      starts_[index + 1] = starts_[index] + heads.keys * cuts_[index].parts;
      if (is_shared) counter += heads.keys, row += rows;
      work += i64(heads.keys) * positions * pages;
    }
    count = starts_[sequences], has_parts = counter;
  }

  __attribute__((noinline)) AttentionTask operator[](int number) const {
    const int index = first_above(starts_, starts_ + sequences_, number) - starts_ - 1;
    const auto [parts, counter, row, second] = cuts_[index];
    const int own = number - starts_[index], head = own % heads_.keys, part = own / heads_.keys;
    const int positions = queries_[index].positions;
    if (!second) {
      const int first = i64(positions) * part / parts;
      return whole(index, head, first, i64(positions) * (part + 1) / parts - first);
    }
    AttentionTask task = whole(index, head, 0, positions);
    task.part = part ? parts - part : 0, task.parts = parts, task.counter = counter + head;
    task.row = row + head * parts * positions * heads_.group();
    if (part) return task.within(segments_, second + task.part - 1);
    task.end_page = segments_.first_page(second);
    return task;
  }

 private:
  static constexpr int FEW_POSITIONS = 17;         // a token and a draft
  static constexpr int FEW_ROWS = 24;              // a task is cut no smaller to occupy more threads
  static constexpr int PAIRS = 16, SEGMENTS = 48;  // of a sequence and a key head, whose results there is room for

  struct Cut {
    int parts, counter, row;
    int second;  // the segment that is the second part of the keys, or 0 where the parts are of the positions
  };

  const Heads& heads_;
  const Queries* queries_;
  int sequences_;
  Segments segments_;
  int starts_[CHUNK_ROWS + 1];  // each sequence's first task
  Cut cuts_[CHUNK_ROWS];

  AttentionTask whole(int index, int head, int position, int positions) const {
    const Queries& queries = queries_[index];
    const int first = heads_.first_key(queries.slot(position)), last = queries.slot(position + positions - 1);
    return {&queries, head, position, positions, first / BLOCK, last / BLOCK + 1};
  }
};

}  // namespace qc
