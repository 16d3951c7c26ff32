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

class Team {
 public:
  int id, size;

  // Runs `body(team)` on up to `threads` threads.
  template <class Body> static void launch(int threads, Body body) {
    struct Launch {
      Shared shared;
      Body* body;
    } launch;
    launch.body = &body;
    launch.shared.arrivals.value = 0;
    threads = min(threads, MOST_THREADS);
    for (int thread = 0; thread < threads; thread++) launch.shared.claims[thread].value = 0;
    if (threads == 1) {
      Team team(0, 1, launch.shared);
      return body(team);
    }
    auto run = [](void* data) {
      Team team(openmp.thread_number(), openmp.thread_count(), static_cast<Launch*>(data)->shared);
      (*static_cast<Launch*>(data)->body)(team);
    };
    openmp.parallel(run, &launch, threads, 0);
  }

  // Waits for the whole team. A long wait means that a thread has lost its core, so this one gives up its own.
  void barrier() {
    if (size == 1) return;
    expected_ += size;
    __atomic_add_fetch(&shared_.arrivals.value, 1, __ATOMIC_ACQ_REL);
    for (int tries = 0; __atomic_load_n(&shared_.arrivals.value, __ATOMIC_ACQUIRE) < expected_; tries++) {
      const timespec nap = {0, 20'000};
      if (tries < 1024) relax();
      else if (tries < 2048) sched_yield();
      else nanosleep(&nap, nullptr);
    }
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

  Team(int id, int size, Shared& shared) : id(id), size(size), shared_(shared) {}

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

  static QC_INLINE void relax() {
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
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
