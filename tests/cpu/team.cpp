// Entry points through which test_team.py drives a team, and what it learns, with no kernels.
#ifndef _WIN32
#include <time.h>

static long long tick = 1;  // of the clock of each thread's own time

static int ticking(clockid_t clock, timespec* now) {
  const int error = clock_gettime(clock, now);
  if (clock == CLOCK_THREAD_CPUTIME_ID) now->tv_nsec -= now->tv_nsec % tick;
  return error;
}
#define clock_gettime ticking
#endif

#include "openmp.h"

using namespace qc;

// In each round, every task adds to its count what its neighbour held after the last round. Gives the team's size.
QC_EXPORT int count_rounds(int threads, int tasks, int rounds, int* counts) {
  int size = 0;
  Team::launch(threads, [&](Team& team) {
    if (team.id == team.size - 1) size = team.size;
    for (int round = 0; round < rounds; round++) {
      const int* const before = counts + round * tasks;
      const auto task = [&](i64 index) { counts[(round + 1) * tasks + index] += before[(index + 1) % tasks] + 1; };
      round % 2 ? team.split(tasks, task) : team.share(tasks, true, task);
      team.barrier();
    }
  });
  return size;
}

// Thread 0 begins only when the others have ended. `takers` gets the thread that ran each task.
QC_EXPORT int share_with_a_latecomer(int threads, int tasks, int* takers) {
  int ended = 0;
  Team::launch(threads, [&](Team& team) {
    if (!team.id) wait_until([&] { return __atomic_load_n(&ended, __ATOMIC_ACQUIRE) == team.size - 1; });
    team.share(tasks, true, [&](i64 index) { takers[index] = team.id; });
    __atomic_add_fetch(&ended, 1, __ATOMIC_RELEASE);
  });
  return ended;
}

#ifndef _WIN32
// What a thread's own time and the wall's have gained over `length` ns, where the former moves by ticks of `size`.
QC_EXPORT void time_a_wait(i64 size, i64 length, i64* gained) {
  tick = size;
  const i64 own = os::thread_time(), start = os::wall_time();
  while (os::wall_time() < start + length) relax();
  gained[1] = os::wall_time() - start, gained[0] = os::thread_time() - own, tick = 1;
}
#endif

QC_EXPORT void forget() { governor = {}, speeds = {}; }

// A call of `length` ns ends at `end`. Each thread has lost so much of it, and has done so much work in the rest.
QC_EXPORT void observe(int size, i64 end, i64 length, const i64* lost, const i64* work) {
  Record records[MOST_THREADS];
  for (int id = 0; id < size; id++) records[id] = {end, length - lost[id], lost[id], length - lost[id], work[id]};
  governor.learn(records, size, end), speeds.learn(records, size, end - length, end);
}

QC_EXPORT int allowed(int threads, i64 now) { return governor.allowed(threads, now); }

QC_EXPORT void run_lengths(int size, int tasks, int* lengths) {
  Shares shares(speeds.uneven(size), size);
  for (int other = 0; other < 20; other++) shares.first(other, 0);  // more counts than it keeps
  for (int id = 0; id < size; id++) lengths[id] = shares.first(tasks, id + 1) - shares.first(tasks, id);
}
