// How an entry point starts its team.
#pragma once
#include <stdlib.h>

#include "openmp.h"

namespace qc {

// One thread for little work, or else all: GNU's OpenMP ends the threads that a smaller team leaves out.
inline int threads_for(i64 elements, int threads) { return elements < 1 << 17 ? 1 : min(threads, MOST_THREADS); }

// Runs `body(team)` with memory behind the workspace. False if there is none to be had.
template <class Body> bool launch_with(Workspace& workspace, int threads, Body body) {
  void* memory = malloc(workspace.bytes(threads) + 128);
  if (!memory) return false;
  workspace.memory = reinterpret_cast<u8*>(round_up(reinterpret_cast<i64>(memory), 128));
  Team::launch(threads, body);
  free(memory);
  return true;
}

}  // namespace qc
