// The entry point that gives a library its threads.
#pragma once
#include <dlfcn.h>

#include "team.h"

// Finds the OpenMP runtime that `torch`, a handle from dlopen, links to. False if there is none.
QC_EXPORT bool qc_use_openmp(void* torch) {
  const auto find = [&](auto& function, const char* name) {
    return (function = reinterpret_cast<decltype(+function)>(dlsym(torch, name)));
  };
  return find(qc::openmp.parallel, "GOMP_parallel") &&  // LLVM's and Intel's OpenMP have this name too
         find(qc::openmp.thread_number, "omp_get_thread_num") && find(qc::openmp.thread_count, "omp_get_num_threads");
}
