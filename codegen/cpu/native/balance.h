// What a calling thread learns from one team for the next: how many threads have a core, and how fast each one's is.
#pragma once
#include "pool.h"

namespace qc {

// One thread's part in a call. Times are in nanoseconds.
struct Record {
  i64 end;
  i64 busy;  // on a core, and not in a long wait
  i64 lost;  // ready to run, with no core
  i64 timed, work;  // the time of its products, and their size: see `Team::worked`
};

// A thread that shares its core with another program stops for milliseconds at a time, and the whole team waits for it.
// So each thread has an account of the time that it saves the team, less the time that it loses. When one is
// overdrawn, teams are smaller for a while, and the system moves the remaining threads to the free cores.
class Governor {
 public:
  static constexpr i64 STALL = 500'000;  // a smaller loss is an interrupt, or waking up

  int allowed(int threads, i64 now) {
    if (limit_ && now >= until_) limit_ = 0, put_on_trial();
    return limit_ ? min(threads, limit_) : threads;
  }

  void learn(const Record* records, int size, i64 now) {
    i64 busy = 0;
    for (int id = 0; id < size; id++) busy += records[id].busy;
    const i64 saved = busy / (size - 1) - busy / size;
    int losers = 0;
    bool is_overdrawn = false;
    for (int id = 0; id < size; id++) {
      const i64 loss = (records[id].lost > STALL ? records[id].lost : 0) - saved;
      debts_[id] = max<i64>(0, debts_[id] + loss);
      losers += loss > 0, is_overdrawn |= debts_[id] > CREDIT;
    }
    if (!is_overdrawn) return;
    if (!limit_) {  // each failed trial costs a stall or two, so they come less and less often
      respite_ = respite_ && now < until_ + RESPITE ? min(2 * respite_, LONGEST_RESPITE) : RESPITE;
      until_ = now + respite_;
    }
    limit_ = size - min(losers, size / 2), put_on_trial();
  }

 private:
  static constexpr i64 CREDIT = 50'000'000;  // more than a fractional quota stops a process for
  static constexpr i64 TRIAL_CREDIT = 4'000'000, RESPITE = 200'000'000, LONGEST_RESPITE = 4 * RESPITE;
  i64 debts_[MOST_THREADS], until_, respite_;
  int limit_;

  void put_on_trial() {
    for (i64& debt : debts_) debt = CREDIT - TRIAL_CREDIT;
  }
};

// The threads' relative speeds, which differ on efficiency cores and beside a busy hyperthread. Calls are timed until
// they add up to a sample, and then none is for a while.
class Speeds {
 public:
  static constexpr int FASTEST = 1024;

  bool wants_times(i64 now) const { return now >= resume_; }

  // The speeds of a team of `size`, or null if they are unknown or about equal.
  const int* uneven(int size) const { return size == size_ && is_uneven_ ? speeds_ : nullptr; }

  void learn(const Record* records, int size, i64 start, i64 end) {
    if (size != size_) {
      size_ = size, is_uneven_ = false;
      for (int id = 0; id < size; id++) speeds_[id] = FASTEST, timed_[id] = work_[id] = 0;
    }
    for (int id = 0; id < size; id++)
      if (records[id].lost > max(Governor::STALL, (end - start) / 8)) return;  // that is for the governor
    i64 longest = 0;
    for (int id = 0; id < size; id++)
      work_[id] += records[id].work, longest = max(longest, timed_[id] += records[id].timed);
    if (longest >= SAMPLE) update(), resume_ = end + REST;
  }

 private:
  static constexpr i64 SAMPLE = 1'500'000, REST = 10'000'000;
  static constexpr int SLOWEST = FASTEST / 8, ABOUT_EQUAL = FASTEST * 7 / 8;
  i64 timed_[MOST_THREADS], work_[MOST_THREADS], resume_;
  int speeds_[MOST_THREADS], size_;
  bool is_uneven_;

  // Moves each speed a quarter of the way to the sample's. A thread that got no work is taken to be fast, so it gets some.
  void update() {
    const auto rate = [&](int id) { return float(work_[id]) / max<i64>(timed_[id], 1); };
    float best = 0;
    int fastest = 0;
    for (int id = 0; id < size_; id++) best = max(best, rate(id));
    for (int id = 0; id < size_; id++) {
      const int sample = work_[id] ? int(FASTEST * rate(id) / best) : FASTEST;
      fastest = max(fastest, speeds_[id] = (3 * speeds_[id] + sample) / 4);
      timed_[id] = work_[id] = 0;
    }
    is_uneven_ = false;
    for (int id = 0; id < size_; id++) {
      speeds_[id] = max(SLOWEST, speeds_[id] * FASTEST / fastest);
      is_uneven_ |= speeds_[id] < ABOUT_EQUAL;
    }
  }
};

// Cuts tasks into one run for each thread, so that the last thread to finish does so as early as it can.
class Shares {
 public:
  Shares(const int* speeds, int size) : speeds_(speeds), size_(size) {}

  // Where a thread's run starts. For `thread == size`, it is `tasks`.
  QC_INLINE i64 first(i64 tasks, int thread) { return speeds_ ? by_speed(tasks, thread) : tasks * thread / size_; }

 private:
  static constexpr int KEPT = 16;  // a step has few different counts of tasks
  const int* speeds_;
  int size_, made_ = 0;
  i64 counts_[KEPT];
  int starts_[KEPT][MOST_THREADS + 1];

  __attribute__((noinline)) i64 by_speed(i64 tasks, int thread) {
    if (tasks >> 30) return tasks * thread / size_;
    for (int slot = 0; slot < min(made_, KEPT); slot++)
      if (counts_[slot] == tasks) return starts_[slot][thread];
    const int slot = made_++ % KEPT;
    int *const starts = starts_[slot], *const lengths = starts + 1;
    i64 total = 0, left = counts_[slot] = tasks;
    for (int id = 0; id < size_; id++) total += speeds_[id];
    for (int id = 0; id < size_; id++) left -= lengths[id] = tasks * speeds_[id] / total;
    while (left--) {  // each goes to the thread that would finish it first
      int best = 0;
      for (int id = 1; id < size_; id++)
        if (i64(lengths[id] + 1) * speeds_[best] < i64(lengths[best] + 1) * speeds_[id]) best = id;
      lengths[best]++;
    }
    starts[0] = 0;
    for (int id = 0; id < size_; id++) lengths[id] += starts[id];
    return starts[thread];
  }
};

// Each calling thread has an OpenMP team of its own.
inline thread_local Governor governor;
inline thread_local Speeds speeds;

}  // namespace qc
