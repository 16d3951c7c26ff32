// What one sequence adds to a call of the step.
#pragma once
#include "simd.h"

namespace qc {

constexpr int CHUNK_ROWS = 264;  // tokens run at a time: enough to hide reading the weights, few enough to stay cached

// `count` new tokens after `length` slots, of which the last `keep` give logits. `NativeSession` fills it in.
struct Run {
  u8* const* pages;  // as in `Cache`
  u8* const* windows;
  u8* states;        // the recurrences'
  u8* const* cross;  // the pages of an encoder's keys and values
  i64 cross_length, length, count, keep;
};

// The tokens of a run that are in one chunk. They have neighbouring rows of each buffer.
struct Part {
  const Run* run;
  i64 token;  // the first one's index among all the call's
  int row, slot, count;
};

}  // namespace qc
