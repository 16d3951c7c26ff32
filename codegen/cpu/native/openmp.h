// The entry points that give a library its threads. With neither called, it starts a pool of its own.
#pragma once
#include "team.h"

// Runs teams on the OpenMP runtime in `library`, a handle from dlopen or LoadLibrary. With none there, or with no
// handle, the result is false and teams run on a pool.
QC_EXPORT bool qc_use_openmp(void* library) {
  qc::OpenMP found = {};
  const auto find = [&](auto& function, const char* name) {
    return (function = reinterpret_cast<decltype(+function)>(qc::os::find_symbol(library, name))) != nullptr;
  };
  const bool is_usable =
      library && find(found.thread_number, "omp_get_thread_num") && find(found.thread_count, "omp_get_num_threads") &&
      ((find(found.fork, "__kmpc_fork_call") && find(found.caller, "__kmpc_global_thread_num") &&
        find(found.push_thread_count, "__kmpc_push_num_threads")) ||
       find(found.parallel, "GOMP_parallel"));
  qc::openmp = is_usable ? found : qc::OpenMP{};
  return is_usable;
}

// Libraries that are given the same word, which starts as zero, share their pools.
QC_EXPORT void qc_share_pools(qc::Pool** word) { qc::pools = word; }
