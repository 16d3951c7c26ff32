// The logits processors that change a row of scores in place. qcompile/runtime/processors.py defines them.
#pragma once
#include "pointwise.h"

namespace qc {

// This mirrors qcompile/runtime/cpu/sampler.py.
struct Edit {
  enum Kind : int { PENALTY, BIAS, MASK } kind;
  float repetition, presence, frequency;
  i64 start, count;
  const u8* real;        // a penalty's [rows][count], which are 0 at padding
  const i64* tokens;     // a bias's [count]
  const float* amounts;  // or null, to forbid them
  const u8* mask;        // a bit for each token

  // `scratch` has room for twice the vocabulary.
  void apply(float* scores, int width, int row, const i64* text, i64 length, u32* scratch) const {
    if (kind == PENALTY) {
      penalise(scores, width, real + row * count, text, length, scratch);
    } else if (kind == BIAS) {
      for (i64 index = 0; index < count; index++)
        if (const u64 token = tokens[index]; token < u64(width))
          scores[token] = amounts ? scores[token] + amounts[index] : -INFINITE;
    } else {
      for (int first = 0; first < width; first += LANES) {
        const int bits = (LANES > 8 ? load<u16>(mask + first / 8) : mask[first / 8]) >> first % 8;
        const F added = ((I{} + bits) >> lane_numbers() & 1) != 0 ? F{} : splat(-INFINITE);
        store_some(scores + first, load_some(scores + first, width - first) + added, width - first);
      }
    }
  }

 private:
  // No branch depends on a token or a score: it would be mispredicted thousands of times in a long text.
  void penalise(float* scores, int width, const u8* is_real, const i64* text, i64 length, u32* scratch) const {
    const auto token_at = [&](i64 index) -> u32 { return min<i64>(max<i64>(text[index], 0), width - 1); };
    u32 *seen = scratch, *distinct = scratch + ceil_div(width, 32), found = 0;
    __builtin_memset(seen, 0, (distinct - seen) * sizeof(u32));
    for (i64 index = start; index < length; index++) {
      if (index < count && !is_real[index]) continue;
      const u32 token = token_at(index), word = seen[token / 32];
      __builtin_prefetch(scores + token);  // another core may have written it
      seen[token / 32] = word | 1u << token % 32;
      distinct[found] = token, found += ~word >> token % 32 & 1;
    }
    for (u32 index = 0; index < found; index++) {
      float& score = scores[distinct[index]];
      const float by_sign[] = {score / repetition, score * repetition};
      score = by_sign[score < 0] - presence;
    }
    for (i64 index = start; frequency && index < length; index++) scores[token_at(index)] -= frequency;
  }
};

}  // namespace qc
