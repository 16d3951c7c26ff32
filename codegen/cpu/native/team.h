// The threads of one call. They are torch's own OpenMP team, so a kernel between two of torch's ops finds them awake
// and competes with no second pool. How work is shared out never affects a result.
#pragma once
#include <sched.h>
#include <time.h>

#include "simd.h"

namespace qc {

constexpr int MOST_THREADS = 256;

// Entry points of the OpenMP runtime that torch has loaded.
struct OpenMP {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
};
inline OpenMP openmp;

inline i64 nanoseconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000ll + now.tv_nsec;
}

// On a machine with more busy threads than cores, OpenMP's threads spin through whole time slices while they wait for
// one another, and a team is several times slower than one thread. So a team that keeps losing is halved for a while.
class Governor {
 public:
  int allowed(int threads, i64 now) const { return now < until_ ? min(threads, limit_) : threads; }

  // A team of `threads` took from `start` to `end` for what one thread would have done in `work`.
  void record(int threads, i64 start, i64 end, i64 work) {
    const i64 gain = work - (end - start);
    if (gain > 0 || gain < -STALL) credit_ = min(credit_ + gain, MOST_CREDIT);
    if (credit_ < 0) credit_ = 0, limit_ = threads / 2, until_ = end + RESPITE;
  }

 private:
  static constexpr i64 STALL = 500'000, MOST_CREDIT = 20'000'000, RESPITE = 200'000'000;
  i64 credit_ = MOST_CREDIT, until_ = 0;
  int limit_ = 0;
};
inline thread_local Governor governor;  // each calling thread has an OpenMP team of its own

class Team {
 public:
  int id, size;

  // Runs `body(team)` on up to `threads` threads.
  template <class Body> static void launch(int threads, Body body) {
    struct Launch {
      Shared shared;
      Body* body;
      i64 work;
    } launch;
    const i64 start = nanoseconds(CLOCK_MONOTONIC);
    threads = governor.allowed(min(threads, MOST_THREADS), start);
    if (threads == 1) {
      Team team(0, 1, launch.shared);
      return body(team);
    }
    launch.body = &body, launch.work = 0, launch.shared.arrivals.value = 0;
    for (int thread = 0; thread < threads; thread++) launch.shared.claims[thread].value = 0;
    const auto run = [](void* data) {
      Launch& launch = *static_cast<Launch*>(data);
      Team team(openmp.thread_number(), openmp.thread_count(), launch.shared);
      const i64 before = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
      (*launch.body)(team);
      __atomic_add_fetch(&launch.work, nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before - team.waited_, __ATOMIC_RELAXED);
    };
    openmp.parallel(run, &launch, threads, 0);
    governor.record(threads, start, nanoseconds(CLOCK_MONOTONIC), launch.work);
  }

  void barrier() { arrive(), wait(); }

  // The first half of a barrier. The thread may do other work, but must `wait` before it arrives again.
  void arrive() {
    if (size == 1) return;
    expected_ += size;
    __atomic_add_fetch(&shared_.arrivals.value, 1, __ATOMIC_ACQ_REL);
  }

  // Waits for the whole team. A long wait means that a thread has lost its core, so this one gives up its own.
  void wait() {
    if (size == 1) return;
    for (int tries = 0; tries < 256; tries++, relax())
      if (all_arrived()) return;
    const i64 before = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    for (int tries = 0; !all_arrived(); tries++) {
      const timespec nap = {0, 20'000};
      if (tries < 1024) relax();
      else if (tries < 2048) sched_yield();
      else nanosleep(&nap, nullptr);
    }
    waited_ += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before;
  }

  // Where the run of tasks that falls to `thread` starts.
  i64 first_task(i64 tasks, int thread) const { return tasks * thread / size; }

  // This thread's run of short tasks, in order.
  template <class Task> QC_INLINE void split(i64 tasks, Task task) const {
    for (i64 index = first_task(tasks, id), end = first_task(tasks, id + 1); index < end; index++) task(index);
  }

  // The same for long tasks. A thread that ends early takes from the far end of the others' runs, since cores differ.
  template <class Task> QC_INLINE void share(i64 tasks, bool long_tasks, Task task) {
    const bool balanced = long_tasks && size > 1 && tasks <= COUNT_MASK;
    round_ += balanced;
    for (int step = 0; step < (balanced ? size : 1); step++) {
      const int owner = (id + step) % size;
      const i64 first = first_task(tasks, owner), count = first_task(tasks, owner + 1) - first;
      for (i64 turn = 0;; turn++) {
        const i64 index = balanced ? claim(owner, count) : turn < count ? turn : -1;
        if (index < 0) break;
        task(first + index);
      }
    }
  }

 private:
  struct alignas(128) Counter {
    u64 value;
  };
  struct Shared {
    Counter arrivals, claims[MOST_THREADS];
  };
  static constexpr int COUNT_BITS = 20;
  static constexpr i64 COUNT_MASK = (1 << COUNT_BITS) - 1;

  Shared& shared_;
  u64 expected_ = 0, round_ = 0;
  i64 waited_ = 0;  // processor time spent in long waits

  Team(int id, int size, Shared& shared) : id(id), size(size), shared_(shared) {}

  bool all_arrived() const { return __atomic_load_n(&shared_.arrivals.value, __ATOMIC_ACQUIRE) >= expected_; }

  // A claims word is (round, tasks taken from the back, tasks taken from the front), so it never needs resetting.
  i64 claim(int owner, i64 count) {
    u64* word = &shared_.claims[owner].value;
    for (u64 seen = __atomic_load_n(word, __ATOMIC_RELAXED);;) {
      const u64 now = max(seen, round_ << 2 * COUNT_BITS);
      const i64 front = now & COUNT_MASK, back = now >> COUNT_BITS & COUNT_MASK;
      if (now >> 2 * COUNT_BITS != round_ || front + back >= count) return -1;
      const u64 next = now + (owner == id ? 1 : 1 << COUNT_BITS);
      if (__atomic_compare_exchange_n(word, &seen, next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return owner == id ? front : count - 1 - back;
    }
  }
};

// Memory that a call may scribble on: a part for the whole team, and a part for each thread.
struct Workspace {
  u8* memory;
  i64 common_bytes, thread_bytes;

  u8* common() const { return memory; }
  u8* own(const Team& team) const { return memory + common_bytes + team.id * thread_bytes; }
  i64 bytes(int threads) const { return common_bytes + threads * thread_bytes; }
  void require(i64 common, i64 own) {
    common_bytes = max(common_bytes, round_up(common, 128));
    thread_bytes = max(thread_bytes, round_up(own, 128));
  }
};

// Hands out aligned pieces of a workspace. With no memory behind it, it measures.
struct Carver {
  u8* memory;
  i64 used = 0;

  template <class T> T* take(i64 count) {
    const i64 start = used;
    used += round_up(count * sizeof(T), 64);
    return memory ? reinterpret_cast<T*>(memory + start) : nullptr;
  }
};

}  // namespace qc
