// The threads of one call, and how they share its work, which never affects a result.
#pragma once
#include "balance.h"

namespace qc {

class Team {
 public:
  int id, size;

  // Runs `body(team)` on up to `threads` threads.
  template <class Body> static void launch(int threads, Body body) {
    run(min(threads, MOST_THREADS), [](void* body, Team& team) { (*static_cast<Body*>(body))(team); }, &body);
  }

  void barrier() { arrive(), wait(); }

  // The first half of a barrier. The thread may do other work, but must `wait` before it arrives again.
  void arrive() {
    if (size == 1) return;
    expected_ += size;
    const u64 arrivals = __atomic_add_fetch(&shared_.arrivals.value, 1, __ATOMIC_ACQ_REL);
    if (size > SMALL_TEAM && arrivals == expected_) __atomic_store_n(&shared_.passed.value, arrivals, __ATOMIC_RELEASE);
  }

  // Waits for the whole team.
  void wait() {
    if (size == 1) return;
    for (int tries = 0; tries < 256; tries++, relax())
      if (all_arrived()) return;
    wait_long();
  }

  // Where the run of tasks that falls to `thread` starts. Faster threads get longer runs, which hold for a whole call.
  i64 first_task(i64 tasks, int thread) const { return shares_.first(tasks, thread); }

  // This thread's run of short tasks, in order.
  template <class Task> QC_INLINE void split(i64 tasks, Task task) const {
    for (i64 index = first_task(tasks, id), end = first_task(tasks, id + 1); index < end; index++) task(index);
  }

  // The same for long tasks. A thread that ends early takes from the far end of the others' runs, all but the
  // last `spared` tasks.
  template <class Task> QC_INLINE void share(i64 tasks, bool long_tasks, Task task, int spared = 0) {
    const bool balanced = long_tasks && size > 1 && tasks <= COUNT_MASK;
    round_ += balanced;
    for (int step = 0; step < (balanced ? size : 1); step++) {
      const int owner = (id + step) % size;
      const i64 first = first_task(tasks, owner), count = first_task(tasks, owner + 1) - first;
      if (step) __builtin_prefetch(&shared_.claims[(owner + 4) % size]);  // a large team has many to look at
      for (i64 turn = 0; count; turn++) {
        const i64 index = balanced ? claim(owner, count, step ? spared : 0) : turn < count ? turn : -1;
        if (index < 0) break;
        task(first + index);
      }
    }
  }

  // Together these measure this thread's speed: since `start = clock()`, it has done `work`, in any unit that is the
  // same on all threads.
  i64 clock() const { return is_timed_ ? os::wall_time() : 0; }
  void worked(i64 work, i64 start) {
    if (is_timed_ && work) record_.work += work, record_.timed += os::wall_time() - start;
  }

 private:
  struct alignas(128) Counter {
    u64 value;
  };
  struct Shared {
    Counter arrivals, passed, claims[MOST_THREADS];
  };
  // In a larger team, threads wait on a word that only the last one writes, so no arrival has to take a line from all.
  static constexpr int SMALL_TEAM = 4;
  static constexpr int COUNT_BITS = 20;
  static constexpr i64 COUNT_MASK = (1 << COUNT_BITS) - 1;
  static constexpr i64 LONGEST_NAP = 200'000;  // of a thread that finds a core when it wakes

  Shared& shared_;
  bool is_timed_;
  u64 expected_ = 0, round_ = 0;
  Record record_ = {};
  mutable Shares shares_;

  Team(int id, int size, Shared& shared, const int* speeds, bool is_timed)
      : id(id), size(size), shared_(shared), is_timed_(is_timed), shares_(speeds, size) {}

  __attribute__((noinline)) static void run(int threads, void (*body)(void*, Team&), void* data) {
    struct Launch {
      Shared shared;
      void (*body)(void*, Team&);
      void* data;
      const Speeds* speeds;
      i64 start;
      bool is_timed;
      int size;
      alignas(128) Record records[MOST_THREADS];
    } launch;
    if (threads > 1) threads = governor.allowed(threads, launch.start = os::wall_time());
    if (threads <= 1) {
      Team team(0, 1, launch.shared, nullptr, false);
      return body(data, team);
    }
    launch.body = body, launch.data = data, launch.speeds = &speeds, launch.is_timed = speeds.wants_times(launch.start);
    launch.shared.arrivals.value = launch.shared.passed.value = 0;
    for (int thread = 0; thread < threads; thread++) launch.shared.claims[thread].value = 0;
    const auto member = [](void* data, int id, int size) {
      Launch& launch = *static_cast<Launch*>(data);
      Team team(id, size, launch.shared, launch.speeds->uneven(size), launch.is_timed);
      const i64 before = os::thread_time();
      launch.body(launch.data, team);
      const i64 ran = os::thread_time() - before;
      team.record_.end = os::wall_time();
      team.record_.busy += ran, team.record_.lost += team.record_.end - launch.start - ran;
      launch.records[id] = team.record_;
      if (!id) launch.size = size;
    };
    run_on_threads(threads, {member, &launch});
    if (launch.size == 1) return;
    const i64 end = os::wall_time();
    i64 last = 0;
    for (int id = 0; id < launch.size; id++) last = max(last, launch.records[id].end);
    launch.records[0].lost += end - last;  // OpenMP's threads spin when they are done, perhaps on the caller's core
    governor.learn(launch.records, launch.size, end);
    speeds.learn(launch.records, launch.size, launch.start, end);
  }

  bool all_arrived() const {
    const Counter& gate = size > SMALL_TEAM ? shared_.passed : shared_.arrivals;
    return __atomic_load_n(&gate.value, __ATOMIC_ACQUIRE) >= expected_;
  }

  __attribute__((noinline)) void wait_long() {
    const i64 start = os::wall_time(), before = os::thread_time();
    const int naps = wait_until([&] { return all_arrived(); });
    const i64 ran = os::thread_time() - before;
    record_.busy -= ran;
    if (naps) record_.lost -= min(naps * LONGEST_NAP, os::wall_time() - start - ran);
  }

  // A claims word is (round, tasks taken from the back, tasks taken from the front), so it never needs resetting.
  i64 claim(int owner, i64 count, int spared) {
    u64* word = &shared_.claims[owner].value;
    for (u64 seen = __atomic_load_n(word, __ATOMIC_RELAXED);;) {
      const u64 now = max(seen, round_ << 2 * COUNT_BITS);
      const i64 front = now & COUNT_MASK, back = now >> COUNT_BITS & COUNT_MASK;
      if (now >> 2 * COUNT_BITS != round_ || front + back + spared >= count) return -1;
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
