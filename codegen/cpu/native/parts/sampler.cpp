// The entry points that choose tokens. qcompile/runtime/cpu/sampler.py calls them.
#include "edits.h"
#include "openmp.h"
#include "sampler.h"

using namespace qc;

// The rows of scores that a call works on. This mirrors qcompile/runtime/cpu/sampler.py.
struct Rows {
  int count, width, threads;
  Filters filters;
  float* scratch;  // a `Choice`'s for each of the first `count` threads
  int* tokens;     // gets the choices

  // Runs `body(first, end, scratch)` for each thread's run of rows.
  template <class Body> void share(Body body) const {
    if (threads == 1) return body(0, count, scratch);
    Team::launch(threads, [&](Team& team) {
      const i64 parts = min(team.size, count), own = Choice::SCRATCH_ARRAYS * round_up(width, 64);
      if (team.id < parts) body(count * team.id / parts, count * (team.id + 1) / parts, scratch + team.id * own);
    });
  }
};

// Changes the scores that follow texts of `length` tokens, which lie `stride` apart.
QC_EXPORT void qc_edit(const Rows* rows, float* scores, const Edit* edit, const i64* texts, i64 stride, i64 length) {
  rows->share([&](i64 first, i64 end, float* scratch) __attribute__((noinline)) {
    for (i64 row = first; row < end; row++)
      edit->apply(scores + row * rows->width, rows->width, row, texts + row * stride, length, (u32*)scratch);
  });
}

// Samples each row's token and advances the generator's `state`. With no state, it takes the best.
QC_EXPORT void qc_choose(const Rows* rows, const float* scores, GeneratorState* state) {
  GeneratorState before;  // every thread starts from it, and the one with the last row overwrites `state`
  if (state) before = *state;
  rows->share([&](i64 first, i64 end, float* scratch) __attribute__((noinline)) {
    const i64 width = rows->width;
    const auto choice = [&](i64 row) { return Choice(scores + row * width, width, scratch); };
    if (!state) {
      for (i64 row = first; row < end; row++) rows->tokens[row] = choice(row).best();
      return;
    }
    Twister noise(before);
    for (i64 row = first; row < end; row++)
      rows->tokens[row] = choice(row).sample(rows->filters, noise, 2 * row * width);
    if (end == rows->count) noise.save(2 * end * width, *state);
  });
}
