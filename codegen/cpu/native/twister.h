// The Mersenne Twister (MT19937) behind torch's generator on a CPU, a vector at a time. `torch.multinomial` takes two
// of its words for each token, so reading the same words makes a seed give transformers' tokens.
#pragma once
#include "simd.h"

namespace qc {

constexpr int TWISTER_WORDS = 624;

// The start of what `torch.Generator.get_state` gives. Training checkpoints hold it, so torch keeps its layout.
struct GeneratorState {
  u64 seed;
  int left, is_seeded;  // `left` is one more than the words that have not been read
  u64 next, words[TWISTER_WORDS];
};

// A window that moves forward over a generator's words, before they are tempered.
class Twister {
 public:
  explicit Twister(const GeneratorState& state) : first_(state.left - 1 - N) {
    for (int index = 0; index < N; index++) words_[index] = state.words[index];
  }

  // Two vectors of words, from the `index`-th after the state's. `index` may never decrease.
  QC_INLINE const u32* at(i64 index) {
    while (__builtin_expect(index + 2 * LANES > first_ + filled_, 0)) refill();
    return words_ + (index - first_);
  }

  // How many more words can be read after the two vectors at `words`, with no call of `at`.
  int ready_after(const u32* words) const { return words_ + filled_ - words - 2 * LANES; }

  // Writes the state of a generator that has given `count` words. No later word may have been read.
  void save(i64 count, GeneratorState& state) {
    const int last = at(count - 1) - words_, next = last % N + 1;
    for (int index = 0; index < N; index++) state.words[index] = words_[last + 1 - next + index];
    state.next = next, state.left = N + 1 - next;
  }

  static QC_INLINE U tempered(U y) {
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
  }

 private:
  static constexpr int N = TWISTER_WORDS, MIDDLE = 397, SIZE = 5 * N;
  alignas(64) u32 words_[SIZE];
  i64 first_;  // the index of words_[0]
  int filled_ = N;

  // Keeps the last N words, and makes those that follow.
  __attribute__((noinline)) void refill() {
    __builtin_memmove(words_, words_ + filled_ - N, N * sizeof(u32));
    first_ += filled_ - N, filled_ = SIZE;
    _Pragma("GCC unroll 2") for (u32* old = words_; old < words_ + SIZE - N; old += LANES) {
      const U next = load<U>(old + 1), joined = (load<U>(old) & 0x80000000) | (next & 0x7fffffff);
      store(old + N, load<U>(old + MIDDLE) ^ joined >> 1 ^ (U(I(next << 31) >> 31) & 0x9908b0df));
    }
  }
};

}  // namespace qc
