// Where a team's threads come from: torch's OpenMP runtime if a library has been given one, and else a pool of its own.
//
// On torch's threads, a kernel between two of torch's ops finds them awake, and competes with no second pool.
#pragma once
#include <stdlib.h>

#include "os.h"

namespace qc {

constexpr int MOST_THREADS = 256;

// What each of `size` threads runs. The caller's own thread has the id 0.
struct Job {
  void (*body)(void* data, int id, int size);
  void* data;
};

// Waits until `is_done()`. A long wait means that another thread has lost its core, so this one gives up its own.
// Gives the count of its naps.
template <class IsDone> QC_INLINE int wait_until(IsDone is_done) {
  int tries = 0;
  for (; !is_done(); tries++) {
    if (tries < 1024) relax();
    else if (tries < 2048) os::yield();
    else os::nap();
  }
  return max(0, tries - 2048);
}

// Entry points of an OpenMP runtime. Those that begin a team are GNU's, or on Windows those of Intel and LLVM.
struct OpenMP {
  int (*thread_number)();
  int (*thread_count)();
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  struct Location {
    int reserved, flags, unused[2];
    const char* source;
  };
  int (*caller)(const Location*);
  void (*push_thread_count)(const Location*, int caller, int threads);
  void (*fork)(const Location*, int arguments, void (*body)(int*, int*, void*), ...);

  void run(int threads, Job job) const {
    struct Call {
      const OpenMP& runtime;
      Job job;

      static void gnu(void* data) {
        const auto& [runtime, job] = *static_cast<Call*>(data);
        job.body(job.data, runtime.thread_number(), runtime.thread_count());
      }
      static void intel(int*, int*, void* data) { gnu(data); }
    } call = {*this, job};
    if (parallel) return parallel(Call::gnu, &call, threads, 0);
    constexpr int FROM_C = 2;
    static const Location here = {0, FROM_C, {}, ";unknown;unknown;0;0;;"};
    push_thread_count(&here, caller(&here), threads);
    fork(&here, 1, Call::intel, &call);
  }
};

// Threads that serve one caller at a time. Callers that overlap get a pool each, from a list that only grows.
//
// Nothing is ever freed or joined, so a process may exit at any moment, but a library whose pool has run must stay loaded.
// A forked child has none of its parent's threads, and passes over its parent's pools.
class Pool {
 public:
  static void run(Pool** list, int threads, Job job) {
    Pool* const pool = take(list);
    if (!pool) return job.body(job.data, 0, 1);
    while (pool->started_ + 1 < threads && pool->start_worker()) {}
    const int size = min(threads, pool->started_ + 1);
    pool->job_ = job, pool->size_ = size, pool->running_ = size - 1;
    for (int id = 1; id < size; id++) pool->workers_[id]->call();
    job.body(job.data, 0, size);
    wait_until([&] { return !__atomic_load_n(&pool->running_, __ATOMIC_ACQUIRE); });
    __atomic_store_n(&pool->is_taken_, false, __ATOMIC_RELEASE);
  }

 private:
  static constexpr i64 SPIN = 300'000;  // nanoseconds before a worker sleeps: more than Python takes between two steps

  struct Worker {
    Pool* pool;
    int id;
    u32 calls;
    os::Monitor monitor;
    u8 padding[128];  // keeps the next worker off this one's cache lines

    void call() {
      monitor.lock();
      __atomic_store_n(&calls, calls + 1, __ATOMIC_RELEASE);
      monitor.unlock(), monitor.wake();
    }

    void wait_for(u32 call) {
      for (const i64 start = os::wall_time(); os::wall_time() - start < SPIN; os::yield())
        for (int tries = 0; tries < 256; tries++, relax())
          if (__atomic_load_n(&calls, __ATOMIC_ACQUIRE) == call) return;
      monitor.lock();
      while (calls != call) monitor.sleep();
      monitor.unlock();
    }

    static void serve(void* data) {
      Worker& self = *static_cast<Worker*>(data);
      for (u32 call = 1;; call++) {
        self.wait_for(call);
        self.pool->job_.body(self.pool->job_.data, self.id, self.pool->size_);
        __atomic_sub_fetch(&self.pool->running_, 1, __ATOMIC_RELEASE);
      }
    }
  };

  Pool* next_;
  int process_, started_, size_, running_;
  bool is_taken_;
  Job job_;
  Worker* workers_[MOST_THREADS];  // by id

  static Pool* take(Pool** list) {
    const int process = os::process();
    Pool* pool = __atomic_load_n(list, __ATOMIC_ACQUIRE);
    for (; pool; pool = pool->next_)
      if (pool->process_ == process && !__atomic_exchange_n(&pool->is_taken_, true, __ATOMIC_ACQUIRE)) return pool;
    if (!(pool = static_cast<Pool*>(calloc(1, sizeof(Pool))))) return nullptr;
    pool->process_ = process, pool->is_taken_ = true;
    while (!__atomic_compare_exchange_n(list, &pool->next_, pool, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
    return pool;
  }

  bool start_worker() {
    Worker* const worker = static_cast<Worker*>(calloc(1, sizeof(Worker)));
    if (!worker) return false;
    worker->pool = this, worker->id = started_ + 1, worker->monitor.open();
    if (!os::start_thread<Worker::serve>(worker)) return free(worker), false;
    return workers_[++started_] = worker;
  }
};

// openmp.h has the entry points that set these.
inline OpenMP openmp;
inline Pool *own_pools, **pools = &own_pools;

// Runs a job on up to `threads` threads, all at the same time.
inline void run_on_threads(int threads, Job job) {
  if (openmp.thread_count) openmp.run(threads, job);
  else Pool::run(pools, threads, job);
}

}  // namespace qc
