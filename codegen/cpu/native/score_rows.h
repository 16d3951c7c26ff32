// Greedy decoding needs only this of the sampler, so the library's core has it too.
#pragma once
#include "sampler.h"
#include "team.h"

namespace qc {

// The rows of scores that a call works on. This mirrors qcompile/runtime/cpu/sampler.py.
struct Rows {
  int count, width, threads;
  Filters filters;
  float* scratch;  // a `Choice`'s for each of the first `count` threads
  int* tokens;     // gets the choices

  // Runs `body(first, end, scratch)` for each thread's run of rows.
  template <class Body> void share(Body body) const {
    if (threads == 1 || count == 1) return body(0, count, scratch);
    Team::launch(threads, [&](Team& team) {
      const i64 parts = min(team.size, count), own = Choice::SCRATCH_ARRAYS * round_up(width, 64);
      if (team.id < parts) body(count * team.id / parts, count * (team.id + 1) / parts, scratch + team.id * own);
    });
  }

  void choose_best(const float* scores) const {
    share([&](i64 first, i64 end, float* own) __attribute__((noinline)) {
      for (i64 row = first; row < end; row++) tokens[row] = Choice(scores + row * width, width, own).best();
    });
  }
};

}  // namespace qc
