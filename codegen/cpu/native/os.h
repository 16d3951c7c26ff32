// What a team needs from the operating system: clocks, threads, sleep, and a library's symbols. Windows's functions
// are declared here, since <windows.h> is slow to parse.
#pragma once
#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>
#endif

#include "simd.h"

namespace qc::os {

constexpr u64 STACK_BYTES = 8 << 20;  // macOS and musl give a thread much less unless it asks

#ifdef _WIN32

extern "C" {
__declspec(dllimport) int QueryPerformanceCounter(i64* ticks);
__declspec(dllimport) int QueryPerformanceFrequency(i64* ticks);
__declspec(dllimport) int QueryThreadCycleTime(void* thread, i64* cycles);
__declspec(dllimport) void* GetCurrentThread();
__declspec(dllimport) int SwitchToThread();
__declspec(dllimport) void* CreateThread(void*, u64 stack_bytes, u32 (*body)(void*), void* data, u32 flags, u32* id);
__declspec(dllimport) int CloseHandle(void* handle);
__declspec(dllimport) void AcquireSRWLockExclusive(void** lock);
__declspec(dllimport) void ReleaseSRWLockExclusive(void** lock);
__declspec(dllimport) int SleepConditionVariableSRW(void** condition, void** lock, u32 milliseconds, u32 flags);
__declspec(dllimport) void WakeConditionVariable(void** condition);
__declspec(dllimport) void* GetProcAddress(void* library, const char* name);
}

inline i64 wall_time() {
  i64 ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return ticks / rate * 1'000'000'000 + ticks % rate * 1'000'000'000 / rate;
}

// Windows counts a thread's time finely only in cycles, so each thread first measures how long one is. The least of
// several tries is one in which it kept its core.
inline i64 thread_time() {
  static thread_local double cycle = 0;
  i64 before, cycles;
  for (int tries = cycle ? 0 : 3; tries--;) {
    const i64 start = wall_time();
    if (!QueryThreadCycleTime(GetCurrentThread(), &before)) break;
    while (wall_time() < start + 100'000) relax();
    QueryThreadCycleTime(GetCurrentThread(), &cycles);
    const double measured = cycles > before ? double(wall_time() - start) / (cycles - before) : -1;
    cycle = cycle ? min(cycle, measured) : measured;
  }
  return cycle > 0 && QueryThreadCycleTime(GetCurrentThread(), &cycles) ? i64(cycles * cycle) : wall_time();
}

inline void yield() { SwitchToThread(); }
inline void nap() { yield(); }  // the shortest sleep is up to 16 ms
inline int process() { return 0; }  // there is no fork
inline void* find_symbol(void* library, const char* name) { return GetProcAddress(library, name); }

template <void Body(void*)> bool start_thread(void* data) {
  constexpr u32 ONLY_RESERVE_STACK = 0x10000;
  const auto body = [](void* data) { return Body(data), 0u; };
  void* thread = CreateThread(nullptr, STACK_BYTES, body, data, ONLY_RESERVE_STACK, nullptr);
  return thread && (CloseHandle(thread), true);
}

struct Monitor {
  void *mutex, *condition;

  void open() { mutex = condition = nullptr; }
  void lock() { AcquireSRWLockExclusive(&mutex); }
  void unlock() { ReleaseSRWLockExclusive(&mutex); }
  void sleep() { SleepConditionVariableSRW(&condition, &mutex, ~0u, 0); }
  void wake() { WakeConditionVariable(&condition); }
};

#else

inline i64 nanoseconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000ll + now.tv_nsec;
}

// Both clocks are in nanoseconds. A thread's time passes only while it has a core.
inline i64 wall_time() {
#ifdef __APPLE__
  return nanoseconds(CLOCK_MONOTONIC_RAW);  // the plain one counts whole microseconds
#else
  return nanoseconds(CLOCK_MONOTONIC);
#endif
}

// Some sandboxes count a thread's time only in ticks of milliseconds, by which every thread would seem to stall. There
// the wall clock stands in for it.
inline i64 thread_time() {
  static thread_local enum { UNKNOWN, FINE, COARSE } clock = UNKNOWN;
  if (clock == UNKNOWN) {
    const i64 before = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    for (const i64 start = wall_time(); wall_time() < start + 20'000;) relax();
    const i64 passed = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before;
    clock = passed > 0 && passed < 900'000 ? FINE : COARSE;
  }
  return clock == FINE ? nanoseconds(CLOCK_THREAD_CPUTIME_ID) : wall_time();
}

inline void yield() { sched_yield(); }
inline void nap() {
  const timespec length = {0, 20'000};
  nanosleep(&length, nullptr);
}
inline int process() { return getpid(); }
inline void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

// Runs `Body(data)` on a new thread that nothing joins. False if the system has no more threads to give.
template <void Body(void*)> bool start_thread(void* data) {
  pthread_attr_t settings;
  pthread_t thread;
  pthread_attr_init(&settings);
  pthread_attr_setstacksize(&settings, STACK_BYTES);
  pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
  const int error = pthread_create(&thread, &settings, [](void* data) -> void* { return Body(data), nullptr; }, data);
  pthread_attr_destroy(&settings);
  return !error;
}

// A lock with a condition variable. `sleep` needs the lock, and may end with no `wake`.
struct Monitor {
  pthread_mutex_t mutex;
  pthread_cond_t condition;

  void open() { pthread_mutex_init(&mutex, nullptr), pthread_cond_init(&condition, nullptr); }
  void lock() { pthread_mutex_lock(&mutex); }
  void unlock() { pthread_mutex_unlock(&mutex); }
  void sleep() { pthread_cond_wait(&condition, &mutex); }
  void wake() { pthread_cond_signal(&condition); }
};

#endif

}  // namespace qc::os
