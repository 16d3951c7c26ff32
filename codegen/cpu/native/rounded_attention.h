// One head of attention in which each query sees every real key, with both products in int8.
//
// With q and k centred on their means, q . k = (q - q0) . (k - k0) + q0 . (k - k0) + a term that softmax ignores. Only
// the first product is rounded, after each channel has been scaled to be as large in the queries as in the keys. A
// block's weights are bytes relative to its highest score. The centred values have a step for each block and channel.
//
// Queries lie across the lanes, so softmax needs no sum over lanes, and four keys' weights pack into a lane by shifts.
#pragma once
#include "fixed_keys.h"

namespace qc {

class RoundedAttention {
 public:
  static constexpr int WIDE = 4, QUERIES = WIDE * LANES;  // that run at a time

  // Both widths are multiples of 16. With no `memory`, it only measures.
  RoundedAttention(int key_width, int value_width, int keys, u8* memory)
      : width_(key_width), value_width_(value_width), carver_{memory} {
    const i64 rows = round_up(keys, BLOCK);
    real_ = carver_.take<int>(rows), keys_ = carver_.take<Key>(rows), key_codes_ = carver_.take<int>(rows * width_ / 4);
    value_codes_ = carver_.take<int>(rows * value_width / 4);
    value_steps_ = carver_.take<float>(rows / BLOCK * value_width);
    query_mean_ = carver_.take<float>(width_), query_factor_ = carver_.take<float>(width_);
    key_mean_ = carver_.take<float>(width_), key_factor_ = carver_.take<float>(width_);
    value_mean_ = carver_.take<float>(value_width), codes_ = carver_.take<int>(width_ / 4);
    row_ = carver_.take<float>(width_);
    query_codes_ = carver_.take<U>(WIDE * width_ / 4), sums_ = carver_.take<F>(WIDE * value_width);
  }

  i64 bytes() const { return carver_.used; }

  // Rounds the keys and values that `is_real`. False if rounding would move a score too far, or if any is not finite.
  template <class Mask> bool prepare(Matrix q, int queries, Matrix k, Matrix v, int keys, Mask is_real, float scale) {
    count_ = 0;
    for (int key = 0; key < keys; key++)
      if (is_real(key)) real_[count_++] = key;
    if (!count_) return false;
    const auto key_at = [&](int i) { return k[real_[i]]; };
    const auto value_at = [&](int i) { return v[real_[i]]; };
    moments([&](int i) { return q[i]; }, queries, width_, query_mean_, query_factor_);
    moments(key_at, count_, width_, key_mean_, key_factor_);
    moments(value_at, count_, value_width_, value_mean_, nullptr);
    float size = 0, noise = 0;  // the square of a balanced row's norm, and the sum of the squares of the keys' steps
    for (int c = 0; c < width_; c++) {
      size += query_factor_[c] * key_factor_[c];
      key_factor_[c] = __builtin_sqrtf(query_factor_[c] / key_factor_[c]), query_factor_[c] = 1 / key_factor_[c];
    }
    scale_ = scale * LOG2_E;
    for (int first = 0; first < count_; first += BLOCK) {
      for (int i = first; i < min(first + BLOCK, count_); i++) {
        fetch_row(key_at(min(i + ROWS_AHEAD, count_ - 1)), width_), fetch_row(value_at(i), value_width_);
        noise += round_key(key_at(i), i);
      }
      noise += round_values(value_at, first);
    }
    return scale * scale * size * noise / count_ * 2 / 12 < MOST_ERROR * MOST_ERROR;
  }

  // Attends with `count` queries, which is at most QUERIES.
  void attend(Matrix q, int count, Matrix out) {
    F steps[WIDE], top[WIDE], mass[WIDE] = {}, keep[WIDE], factor[WIDE], scores[BLOCK][WIDE];
    U weights[BLOCK / 4][WIDE];
    for (int i = 0; i < QUERIES; i++) {
      fetch_row(q[min(i + ROWS_AHEAD, count - 1)], width_);
      steps[i / LANES][i % LANES] = round_row(q[min(i, count - 1)], query_mean_, query_factor_, codes_) * scale_;
      for (int quad = 0; quad < width_ / 4; quad++)
        query_codes_[quad * WIDE + i / LANES][i % LANES] = codes_[quad] ^ SIGNS;
    }
    for (int i = 0; i < WIDE * value_width_; i++) sums_[i] = F{};
    for (F& highest : top) highest = splat(LOWEST);
    for (int first = 0; first < count_; first += BLOCK) {
      const int live = min(BLOCK, count_ - first), quads = ceil_div(live, 4);
      for (int key = 0; key < live; key += 4) score(first + key, steps, scores + key);
      for (int w = 0; w < WIDE; w++) {
        for (int key = live; key < 4 * quads; key++) scores[key][w] = splat(LOWEST);
        F highest = splat(LOWEST);
        for (int key = 0; key < 4 * quads; key += 4)
          highest = larger(highest, larger(larger(scores[key][w], scores[key + 1][w]),
                                           larger(scores[key + 2][w], scores[key + 3][w])));
        Dot<8> total;
        for (int quad = 0; quad < quads; quad++) {
          U packed = U{} - 0x8b400000u;  // what the shifts below leave of ROUNDER
          QC_UNROLL for (int i = 0; i < 4; i++) packed += weight_code(scores[4 * quad + i][w] - highest) << 8 * i;
          total.add(weights[quad][w] = packed, I{} + 0x01010101), total.settle();
        }
        const F next = larger(top[w], highest);
        keep[w] = exp((top[w] - next) * (1 / LOG2_E)), factor[w] = exp((highest - next) * (1 / LOG2_E));
        mass[w] = mass[w] * keep[w] + to_float(total.total) * factor[w], top[w] = next;
      }
      for (int channel = 0; channel < value_width_; channel += 4) mix(first, quads, channel, weights, keep, factor);
    }
    for (int i = 0; i < WIDE * value_width_; i++) sums_[i] = sums_[i] / mass[i % WIDE] + value_mean_[i / WIDE];
    for (int i = 0; i < count; i++)
      for (int c = 0; c < value_width_; c++) out[i][c] = sums_[c * WIDE + i / LANES][i % LANES];
  }

 private:
  static constexpr float LOWEST = -1e30f, TINY = 1e-15f;
  static constexpr int SAMPLE = 128;
  static constexpr float MOST_ERROR = 0.05f;  // of a typical score
  static constexpr u32 SIGNS = 0x80808080;    // adding 128 to each byte makes the queries' codes unsigned

  struct Key {
    float step, bias;
    int offset;  // which takes that 128 out again
  };

  int width_, value_width_, count_;
  float scale_;
  Carver carver_;
  int *real_, *key_codes_, *value_codes_, *codes_;  // codes are four to a word: channels of keys, and keys of values
  Key* keys_;
  float *value_steps_, *query_mean_, *key_mean_, *query_factor_, *key_factor_, *row_, *value_mean_;
  U* query_codes_;  // [quad][WIDE]
  F* sums_;         // [channel][WIDE]

  // Each channel's mean and deviation, on a sample of the rows. Any mean and any factors give the same exact result.
  template <class Rows> static void moments(Rows row, int count, int width, float* mean, float* deviation) {
    const int step = ceil_div(count, SAMPLE);
    const float share = 1.0f / ceil_div(count, step);
    for (int c = 0; c < width; c += LANES) {
      F sum = {}, squares = {};
      for (int i = 0; i < count; i += step) sum += load<F>(row(i) + c) * share;
      store(mean + c, sum);
      if (!deviation) continue;
      for (int i = 0; i < count; i += step) squares += (load<F>(row(i) + c) - sum) * (load<F>(row(i) + c) - sum);
      for (int lane = 0; lane < LANES; lane++) deviation[c + lane] = __builtin_sqrtf(squares[lane] * share) + TINY;
    }
  }

  // Writes the codes of (x - mean) * factor, and gives their step, which is NaN if they are not all finite.
  float round_row(const float* x, const float* mean, const float* factor, int* codes) const {
    F most = splat(TINY), poison = {};
    for (int c = 0; c < width_; c += LANES) {
      const F value = (load<F>(x + c) - load<F>(mean + c)) * load<F>(factor + c);
      store(row_ + c, value), most = larger(most, magnitude(value)), poison += value * 0.0f;
    }
    const F inverse = 127.0f / (most = max_lanes(most));
    for (int c = 0; c < width_; c += LANES)
      store_low_bytes(reinterpret_cast<signed char*>(codes + c / 4), nearest(load<F>(row_ + c) * inverse, -127, 127));
    return most[0] * (1.0f / 127) + sum_lanes(poison)[0];
  }

  // Gives the square of the key's step.
  float round_key(const float* key, int index) {
    int* codes = key_codes_ + i64(index) * (width_ / 4);
    const float step = round_row(key, key_mean_, key_factor_, codes);
    F bias = {};
    I total = {};
    for (int c = 0; c < width_; c += LANES) {
      bias += (load<F>(key + c) - load<F>(key_mean_ + c)) * load<F>(query_mean_ + c);
      total += (load_bytes(codes + c / 4) ^ 128) - 128;
    }
    keys_[index] = {step, sum_lanes(bias)[0] * scale_, -128 * sum_lanes(total)[0]};
    return step * step;
  }

  // Rounds a block. Gives 0, or NaN if a value is not finite.
  template <class Rows> float round_values(Rows row, int first) {
    F poison = {};
    const int end = min(first + BLOCK, count_);
    for (int c = 0; c < value_width_; c += LANES) {
      const auto centred = [&](int i) { return i < end ? load<F>(row(i) + c) - load<F>(value_mean_ + c) : F{}; };
      F most = splat(TINY);
      for (int i = first; i < end; i++) most = larger(most, magnitude(centred(i))), poison += centred(i) * 0.0f;
      store(value_steps_ + i64(first / BLOCK) * value_width_ + c, most / 127.0f);
      const F inverse = 127.0f / most;
      for (int i = first; i < end; i += 4) {
        U packed = {};
        QC_UNROLL for (int j = 0; j < 4; j++)
          packed |= (U(nearest(centred(i + j) * inverse, -127, 127)) & 255) << 8 * j;
        store(value_codes_ + i64(i / 4) * value_width_ + c, packed);
      }
    }
    return sum_lanes(poison)[0];
  }

  // sums[i][w] += the product of `codes` [count][WIDE] and the words `words[i * apart + step * quad]`.
  static QC_INLINE void product(Dot<8> (&sums)[4][WIDE], const U* codes, int count, const int* words, int apart,
                                int step) {
    QC_LOOP for (int quad = 0; quad < count; quad++, codes += WIDE, words += step) {
      QC_UNROLL for (int i = 0; i < 4; i++)
        QC_UNROLL for (int w = 0; w < WIDE; w++) sums[i][w].add(codes[w], I{} + words[i * apart]), sums[i][w].settle();
    }
  }

  // The scores of four keys, as powers of 2.
  QC_INLINE void score(int first, const F* steps, F (*scores)[WIDE]) const {
    const Key* keys = keys_ + first;
    Dot<8> sums[4][WIDE];
    QC_UNROLL for (int i = 0; i < 4; i++)
      QC_UNROLL for (int w = 0; w < WIDE; w++) sums[i][w].total = I{} + keys[i].offset;
    product(sums, query_codes_, width_ / 4, key_codes_ + i64(first) * (width_ / 4), width_ / 4, 1);
    QC_UNROLL for (int i = 0; i < 4; i++)
      QC_UNROLL for (int w = 0; w < WIDE; w++)
        scores[i][w] = to_float(sums[i][w].total) * keys[i].step * steps[w] + keys[i].bias;
  }

  // ROUNDER plus the nearest integer to 255 * 2^x, for x <= 0.
  static QC_INLINE U weight_code(F x) {
    const F bounded = larger(x, splat(-10)), shifted = bounded + ROUNDER, rest = bounded - (shifted - ROUNDER);
    const F power = ((rest * (255 * 0.0555f) + 255 * 0.2423f) * rest + 255 * 0.6931f) * rest + 255.0f;
    return U(F(U(power) + (U(shifted) << 23)) + ROUNDER);
  }

  // Adds a block's weighted values to the sums of four channels.
  QC_INLINE void mix(int first, int quads, int channel, const U (*weights)[WIDE], const F* keep, const F* factor) {
    Dot<8> sums[4][WIDE];
    product(sums, weights[0], quads, value_codes_ + i64(first / 4) * value_width_ + channel, 1, value_width_);
    const float* steps = value_steps_ + i64(first / BLOCK) * value_width_ + channel;
    F* results = sums_ + channel * WIDE;
    QC_UNROLL for (int i = 0; i < 4; i++)
      QC_UNROLL for (int w = 0; w < WIDE; w++)
        results[i * WIDE + w] = results[i * WIDE + w] * keep[w] + to_float(sums[i][w].total) * steps[i] * factor[w];
  }
};

}  // namespace qc
