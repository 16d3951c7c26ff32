// Chooses a token from a row of scores, with no sort.
//
// A sample is a race: a token of weight w arrives at the time E / w, where E is exponential noise, and the first that
// the filters allow wins. Top-k and min-p are floors under the scores. Top-p needs none: the first token to arrive is
// tested by summing the weights below it, and if it fails, the race goes on among the tokens above it.
#pragma once
#include "pointwise.h"
#include "twister.h"

namespace qc {

constexpr int NOT_FINITE = -1, ALL_FORBIDDEN = -2;  // as in qcompile/runtime/sampling.py

// This mirrors qcompile/runtime/cpu/sampler.py.
struct Filters {
  int top_k;        // 0, or less than the vocabulary
  float sharpness;  // one over the temperature
  float tail;       // 1 - top_p
  float reach;      // how far below the best score min-p lets a token lie
};

// Scores that are read a vector at a time, with minus infinity after the last.
struct Scores {
  const float* values;
  int count, whole;
  F last = splat(-INFINITE);

  Scores(const float* values, int count) : values(values), count(count), whole(count - count % LANES) {
    QC_LOOP for (int index = whole; index < count; index++) last[index - whole] = values[index];
  }

  QC_INLINE F at(int index) const { return __builtin_expect(index < whole, 1) ? load<F>(values + index) : last; }

  // A floor that only the `rank` highest scores reach, with all that tie with them. It is found by bisection.
  __attribute__((noinline)) float floor_of_best(int rank) const {
    const auto value = [](i64 key) { return F(I{} + int(key < 0 ? -key | 1u << 31 : key)); };  // in the keys' order
    i64 low = -0x7f7fffff, high = 0x7f800000;  // the lowest finite float, and infinity
    while (low + 1 < high) {
      const i64 middle = (low + high) >> 1;
      I reached = {};
      for (int index = 0; index < count; index += LANES) reached -= at(index) >= value(middle);
      const int found = sum_lanes(reached)[0];
      (found < rank ? high : low) = middle;
      if (found == rank) break;
    }
    return value(low)[0];
  }
};

// The choice of one row's token. `scratch` holds SCRATCH_ARRAYS arrays with room for the vocabulary.
class Choice {
 public:
  static constexpr int SCRATCH_ARRAYS = 4;

  Choice(const float* scores, int width, float* scratch)
      : scores_(scores, width), width_(width), room_(round_up(width, 64)), scratch_(scratch) {}

  // The first of the highest scores.
  int best() {
    const int groups = fold(0);
    if (top_ != top_) return NOT_FINITE;
    if (top_ == -INFINITE) return ALL_FORBIDDEN;
    int best = width_;
    for (int group = 0; group < groups; group++)
      for (int token = group; scratch_[group] == top_ && token < best; token += groups)
        if (scores_.values[token] == top_) best = token;
    return best;
  }

  // To sample, `prepare`, `race` all of the `runners`, and take the `winner`. False if there can be none.
  bool prepare(const Filters& filters) {
    const int groups = fold(filters.top_k);
    if (!(-INFINITE < top_ && top_ < INFINITE)) return false;
    sharpness_ = filters.sharpness;
    if (filters.top_k) {  // k groups each have a score above the first floor, and few other tokens do
      keep_above(Scores(scratch_, groups).floor_of_best(filters.top_k));
      keep_above(scores_.floor_of_best(filters.top_k));
    }
    floor_ = max(-__FLT_MAX__, top_ - filters.reach), tail_ = filters.tail, end_ = PATIENCE;
    if (tail_ > 0) {  // the more weight is sure to pass the filters, the sooner some of it arrives
      rough_total_ = rough_weight_below(INFINITE);
      const float dropped = max(tail_ * rough_total_, filters.reach < INFINITE ? rough_weight_below(floor_) : 0);
      end_ /= max(1.0f, (rough_total_ - dropped) / ROUGHNESS);
    }
    return true;
  }

  int runners() const { return scores_.count; }

  // Lists the tokens of [from, to) that may win. The row's noise starts at the word `start`. Threads may race side by
  // side, from multiples of LANES.
  //
  // Torch makes a uniform u of the low 21 bits of a token's first word and all of its second, and E = -ln(1 - u) >= u.
  // A float's bits bound its logarithm from below. So the first word rules out nearly every token, with no `exp`.
  __attribute__((noinline)) void race(int from, int to, Twister& noise, i64 start) {
    const Scores scores = scores_;
    float end = end_;
    const float top = top_, floor = floor_, slope = sharpness_ * LOG2_E * OCTAVE;
    for (int first = from; first < to; first += LANES) {
      u32 gathered[2 * LANES], lanes;
      const u32* words = tokens_ ? gather(noise, start, first, gathered) : noise.at(start + 2 * first);
      const int last = tokens_ ? first : min(to - 1, first + noise.ready_after(words) / 2) / LANES * LANES;
      const float limit = load<int>(&end) + (21 + 0.1f) * OCTAVE;  // and its logarithm is within 0.1 of them
      F x, high;
      for (;; first += LANES, words += 2 * LANES) {
        x = scores.at(first), high = to_float(I(Twister::tempered(alternate<0>(words)) & 0x1fffff));
        lanes = lane_bits((x >= floor) & (to_float(I(high)) <= (x - top) * slope + limit));
        if (__builtin_expect(lanes || first == last, 0)) break;
      }
      if (!lanes) continue;
      const F low = to_float(I(Twister::tempered(alternate<1>(words)) >> 1)) * 0x1p-31f;
      const F times = -log1p((high + low) * -0x1p-21f) / weights(x);
      for (; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        arrivals()[__atomic_fetch_add(&arrived_, 1, __ATOMIC_RELAXED)] = {first + lane, times[lane]};
        if (tail_ == 0) end = min(end, __builtin_fabsf(times[lane]));  // with no top-p, the first to arrive wins
      }
    }
  }

  int winner() const {
    int place = earliest_above(-1);
    while (tail_ > 0 && is_in_tail(place)) place = earliest_above(place);
    return tokens_ ? tokens_[place] : place;
  }

 private:
  // The race ends when so many allowed tokens are expected to have arrived. In 4 of 10^11, none has, and the best wins.
  static constexpr float PATIENCE = 24;
  static constexpr float ROUGHNESS = 1.07f;  // a rough weight is at least the true one, and less than so many times it
  static constexpr float OCTAVE = 0x1p23f;    // doubling a float adds OCTAVE to its bits

  struct Arrival {
    int place;  // in `scores_`
    float time;
  };

  Scores scores_;                // the whole row, or after `keep_above` some of it
  const int* tokens_ = nullptr;  // whose scores those then are, in order
  int width_, room_, arrived_ = 0;
  float *scratch_, top_, sharpness_, floor_, tail_, rough_total_, end_;

  Arrival* arrivals() const { return reinterpret_cast<Arrival*>(scratch_ + 2 * room_); }
  QC_INLINE F weights(F scores) const { return exp((scores - top_) * sharpness_); }

  // Deals the tokens out to several times `rank` groups, and writes the highest score of each to the scratch. Gives
  // their number. `top_` gets the highest of all, or NaN.
  __attribute__((noinline)) int fold(int rank) {
    const Scores scores = scores_;
    const int groups = min<i64>(round_up(max(256, 4 * rank), 64), room_);
    float* highest = scratch_;
    for (int group = 0; group < groups; group += LANES) store(highest + group, splat(-INFINITE));
    I has_nan = {};
    for (int first = 0; first < scores.count; first += groups)
      for (int group = 0, end = min(groups, scores.count - first); group < end; group += LANES) {
        const F x = scores.at(first + group);
        has_nan |= x != x;
        store(highest + group, larger(x, load<F>(highest + group)));
      }
    F top = splat(-INFINITE);
    for (int group = 0; group < groups; group += LANES) top = larger(top, load<F>(highest + group));
    top_ = lane_bits(has_nan) ? __builtin_nanf("") : max_lanes(top)[0];
    return groups;
  }

  __attribute__((noinline)) void keep_above(float floor) {
    const Scores scores = scores_;
    float* kept = scratch_;
    int *tokens = reinterpret_cast<int*>(scratch_ + room_), count = 0;
    for (int first = 0; first < scores.count; first += LANES)
      for (u32 lanes = lane_bits(scores.at(first) >= floor); __builtin_expect(lanes, 0); lanes &= lanes - 1) {
        const int place = first + __builtin_ctz(lanes);
        kept[count] = scores.values[place], tokens[count++] = tokens_ ? tokens_[place] : place;
      }
    scores_ = Scores(kept, count), tokens_ = tokens;
  }

  // Whether top-p drops a token: it is not the best, and with all below it, it holds at most `tail_` of the weight.
  bool is_in_tail(int place) const {
    const float score = scores_.values[place], own = weights(splat(score))[0], cut = tail_ * rough_total_;
    if (own > cut || own + rough_weight_below(score) / ROUGHNESS > cut) return false;
    const float just_above = score + __builtin_fabsf(score) * 0x1p-22f + __FLT_MIN__;
    if (rough_weight_below(just_above) * ROUGHNESS < cut) return true;
    F below = {}, above = {};
    for (int first = 0; first < scores_.count; first += LANES) {
      const F x = scores_.at(first), weight = weights(x);
      const I is_above = (x > score) | ((x == score) & (lane_numbers() > place - first));  // as in `earliest_above`
      below += F(I(weight) & ~is_above), above += F(I(weight) & is_above);
    }
    const float lower = sum_lanes(below)[0], higher = sum_lanes(above)[0];
    return higher > 0 && lower <= tail_ * (lower + higher);
  }

  // Read as a float, the integer (127 + x) OCTAVE is the chord of 2^x between two whole numbers.
  __attribute__((noinline)) float rough_weight_below(float ceiling) const {
    const Scores scores = scores_;
    const float top = top_, slope = sharpness_ * LOG2_E * OCTAVE;
    const auto weigh = [&](F x) {
      const F bits = (x - top) * slope + 127 * OCTAVE;
      return F(__builtin_convertvector(F(I(bits) & (bits > OCTAVE) & (x < ceiling)), I));
    };
    F sum = {}, other = {};
    int first = 0;
    for (; first + 2 * LANES <= scores.count; first += 2 * LANES)
      sum += weigh(load<F>(scores.values + first)), other += weigh(load<F>(scores.values + first + LANES));
    for (; first < scores.count; first += LANES) sum += weigh(scores.at(first));
    return sum_lanes(sum + other)[0];
  }

  // The first token to arrive of those above `refused`, or of all. Of two equal scores, the later token's is above.
  int earliest_above(int refused) const {
    const float *values = scores_.values, least = refused < 0 ? -INFINITE : values[refused];
    Arrival winner = {-1, INFINITE};
    for (const Arrival* arrival = arrivals(); arrival < arrivals() + arrived_; arrival++) {
      const float score = values[arrival->place], time = arrival->time;
      const bool is_earlier = time < winner.time || (time == winner.time && arrival->place < winner.place);
      if (is_earlier && (score > least || (score == least && arrival->place > refused))) winner = *arrival;
    }
    if (winner.place < 0)  // see PATIENCE
      for (winner.place = scores_.count - 1; values[winner.place] < top_;) winner.place--;
    return winner.place;
  }

  // The words of a vector of the kept tokens.
  const u32* gather(Twister& noise, i64 start, int first, u32* words) const {
    QC_LOOP for (int lane = 0; lane < LANES; lane++)
      store(words + 2 * lane, load<u64>(noise.at(start + 2 * tokens_[min(first + lane, scores_.count - 1)])));
    return words;
  }

  // Every other one of two vectors of words.
  template <int First> static QC_INLINE U alternate(const u32* words) {
#define QC_ALTERNATE(lane) 2 * lane + First
#ifdef __clang__
    return __builtin_shufflevector(load<U>(words), load<U>(words + LANES), QC_EACH_LANE(QC_ALTERNATE));
#else
    return __builtin_shuffle(load<U>(words), load<U>(words + LANES), I{QC_EACH_LANE(QC_ALTERNATE)});
#endif
  }
};

}  // namespace qc
