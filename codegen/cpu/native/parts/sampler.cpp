// The entry points that edit scores and sample tokens. qcompile/runtime/cpu/sampler.py calls them.
#include "edits.h"
#include "openmp.h"
#include "score_rows.h"

using namespace qc;

// Changes the scores that follow texts of `length` tokens, which lie `stride` apart.
QC_EXPORT void qc_edit(const Rows* rows, float* scores, const Edit* edit, const i64* texts, i64 stride, i64 length) {
  rows->share([&](i64 first, i64 end, float* scratch) __attribute__((noinline)) {
    for (i64 row = first; row < end; row++)
      edit->apply(scores + row * rows->width, rows->width, row, texts + row * stride, length, (u32*)scratch);
  });
}

static void choose_by_rows(const Rows* rows, const float* scores, GeneratorState* state) {
  if (!state) return rows->choose_best(scores);
  const GeneratorState before = *state;  // every thread starts from it, and the one with the last row overwrites `state`
  rows->share([&](i64 first, i64 end, float* scratch) __attribute__((noinline)) {
    const i64 width = rows->width;
    Twister noise(before);
    for (i64 row = first; row < end; row++) {
      Choice choice(scores + row * width, width, scratch);
      const bool is_finite = choice.prepare(rows->filters);
      if (is_finite) choice.race(0, choice.runners(), noise, 2 * row * width);
      rows->tokens[row] = is_finite ? choice.winner() : NOT_FINITE;
    }
    if (end == rows->count) noise.save(2 * end * width, *state);
  });
}

// Each thread races a part of one wide row. While the first prepares, the others run the generator up to their parts.
static int sample_by_columns(const Rows& rows, const float* scores, GeneratorState& state) {
  const GeneratorState before = state;
  Choice choice(scores, rows.width, rows.scratch);
  bool is_finite;
  Team::launch(rows.threads, [&](Team& team) {
    const auto start = [&](i64 id) { return min<i64>(round_up(rows.width * id / team.size, 64), rows.width); };
    const i64 from = start(team.id), to = start(team.id + 1);
    Twister noise(before);
    if (team.id == 0) is_finite = choice.prepare(rows.filters);
    else noise.at(2 * from);
    team.barrier();
    if (is_finite) choice.race(from, to, noise, 0);
    if (from < to && to == rows.width) noise.save(2 * to, state);
  });
  return is_finite ? choice.winner() : NOT_FINITE;
}

// Samples each row's token and advances the generator's `state`.
QC_EXPORT void qc_choose(const Rows* rows, const float* scores, GeneratorState* state) {
  if (rows->count > 1 || rows->threads == 1 || rows->filters.top_k) choose_by_rows(rows, scores, state);
  else *rows->tokens = sample_by_columns(*rows, scores, *state);
}

// The arguments of one call of `qc_choose`, for one row. With no `state`, it takes the best token.
struct Call {
  const Rows* rows;
  const float* scores;
  GeneratorState* state;
};

QC_EXPORT void qc_choose_each(const Call* calls, int count, int threads) {
  Team::launch(threads, [&](Team& team) {
    team.share(count, true, [&](i64 i) { choose_by_rows(calls[i].rows, calls[i].scores, calls[i].state); });
  });
}
