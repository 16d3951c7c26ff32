// The KV cache of a sequence. It is a table of pages, each with a block of BLOCK slots for every layer and head.
// Sequences that begin alike may name the same full pages. Layers that attend in a window or a chunk have pages of
// their own, which the table need name only while they are seen.
//
// In a block, keys are a matrix [channel][slot] and values one [slot][channel]. Each is cut into *stripes* of columns,
// which lie one after another, so that a product reads it from start to end.
//
// A block may hold codes, and then its `GridRun`s, each of BLOCK bfloat16. At 4 bits, a byte of keys holds two
// neighbouring channels, and a byte of values two that lie LANES apart. At 16 bits the codes are signed, and paired as
// they are multiplied: a word of keys holds two neighbouring channels, and a word of values two slots LANES apart.
#pragma once
#include "rows.h"

namespace qc {

constexpr int BLOCK = 64, STRIPE = 16;

// The index of an element in a striped matrix of so many `lines`.
constexpr i64 striped(u32 column, i64 line, i64 lines) {
  return (column / STRIPE * lines + line) * STRIPE + column % STRIPE;
}

// What a block holds: floats of a `Type`, a scheme's codes of 8 or 4 bits, or the kernels' own codes of 16 bits.
enum class Storage : int { F32, F16, BF16, BYTES, NIBBLES, SHORTS };
enum GridRun : int { KEY_STEPS, VALUE_STEPS, KEY_LOWS, VALUE_LOWS };

constexpr int bits_of(Storage storage) {
  return storage == Storage::F32 ? 32 : storage == Storage::BYTES ? 8 : storage == Storage::NIBBLES ? 4 : 16;
}
constexpr int grid_runs(Storage storage) { return storage == Storage::SHORTS ? 2 : storage > Storage::BF16 ? 4 : 0; }

constexpr float SHORT_STEP = 1.0f / 32600;  // of the largest size. Codes still fit if the step is rounded to bfloat16

// `AttentionSpec` in spec.py, and the byte where the layer's blocks start in a page.
struct Heads {
  int queries, keys, key_width, value_width, window, chunk, bits, bias_count;
  float scale, softcap;
  i64 offset;
  const float *sinks, *slopes, *biases;

  int reach() const { return window ? window : chunk; }
  // The first slot within a query's reach. In a chunk, the query may see fewer.
  int first_key(int slot) const { return reach() ? max(0, slot + 1 - reach()) : 0; }
  int group() const { return queries / keys; }
  int padded_value_width() const { return round_up(value_width, bits == 4 ? 32 : 16); }
  i64 block_elements() const { return i64(BLOCK) * (key_width + padded_value_width()); }
  int key_bytes() const { return round_up(key_width, bits == 8 ? 1 : 2) * bits / 8; }
  int value_bytes() const { return padded_value_width() * bits / 8; }
};

// Each lane's nearest 16-bit float, ties to even, in its low half.
QC_INLINE U to_bfloat16(F value) {
  return value != value ? U{} + 0x7fc0 : (U(value) + 0x7fff + (U(value) >> 16 & 1)) >> 16;
}

QC_INLINE U to_float16(F value) {
  const F size = magnitude(value);
  const U subnormal = U(size + 0.5f) - U(splat(0.5f));
  const U normal = (U(size) - (112u << 23) + 0xfff + (U(size) >> 13 & 1)) >> 13;
  const U bits = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : size != size ? U{} + 0x7e00 : U{} + 0x7c00;
  return bits | (U(value) >> 16 & 0x8000);
}

// `cache_codes` in qcompile/ir/rounding.py, for one token of one head. A NaN among its values makes the step NaN.
struct CacheGrid {
  F low, step;
  float top;

  CacheGrid(const float* x, int width, int bits) : top(float((1 << bits) - 1)) {
    F most = splat(x[0]), least = most, poison = {};
    each_vector(width, [&](int i, int count) {
      const F value = lane_numbers() < count ? load_some(x + i, count) : splat(x[0]);
      most = larger(most, value), least = -larger(-least, -value), poison += value - value;
    });
    low = F(to_bfloat16(-max_lanes(-least)) << 16);
    step = F(to_bfloat16(larger((max_lanes(most) - low) / top, splat(1e-35f)) + sum_lanes(poison)) << 16);
  }

  // Calls `use(channel, code)` for each channel, in order.
  template <class Use> QC_INLINE void each_code(const float* x, int width, Use use) const {
    each_vector(width, [&](int i, int count) {
      int codes[LANES];
      store(codes, nearest((load_some(x + i, count) - low) / step, 0, top));
      for (int lane = 0; lane < count; lane++) use(i + lane, codes[lane]);
    });
  }

  void write(u16* steps, u16* lows) const { *steps = U(step)[0] >> 16, *lows = U(low)[0] >> 16; }
};

inline void pack_token(const Heads& heads, u8* block, int slot, const float* key, const float* value) {
  u8 *keys = block + striped(slot, 0, heads.key_bytes()), *values = block + BLOCK * heads.key_bytes();
  u16* grids = reinterpret_cast<u16*>(block + BLOCK * (heads.key_bytes() + heads.value_bytes())) + slot;
  const CacheGrid key_grid(key, heads.key_width, heads.bits), value_grid(value, heads.value_width, heads.bits);
  key_grid.write(grids + KEY_STEPS * BLOCK, grids + KEY_LOWS * BLOCK);
  value_grid.write(grids + VALUE_STEPS * BLOCK, grids + VALUE_LOWS * BLOCK);
  if (heads.bits == 8) {
    key_grid.each_code(key, heads.key_width, [&](int channel, int code) { keys[channel * STRIPE] = code; });
    value_grid.each_code(value, heads.value_width, [&](int i, int code) { values[striped(i, slot, BLOCK)] = code; });
    return;
  }
  const auto put = [](u8& byte, bool high, int code) { byte = high ? byte | code << 4 : code; };
  key_grid.each_code(key, heads.key_width, [&](int i, int code) { put(keys[i / 2 * STRIPE], i & 1, code); });
  value_grid.each_code(value, heads.value_width, [&](int i, int code) {
    put(values[striped(i / (2 * LANES) * LANES + i % LANES, slot, BLOCK)], i & LANES, code);
  });
}

// Rounds a query or a key to 16 bits, with a step that bounds the codes' norm. By the Cauchy-Schwarz inequality, the
// product of two such rows then fits 32 bits. The step is NaN unless the row is finite.
QC_INLINE F step_by_norm(const float* x, int width) {
  F squares = {};
  for (int i = 0; i < width; i += LANES) {
    const F some = load_some(x + i, width - i);
    squares += some * some;
  }
  const float norm = __builtin_sqrtf(sum_lanes(squares)[0]);
  return splat(norm * SHORT_STEP + 1e-18f + (norm - norm));
}

// Calls `use(channel, channels left, codes)` for each vector of a row's 16-bit codes. Past its end they are 0.
template <class Use> QC_INLINE void each_short(const float* x, int width, F step, Use use) {
  const F inverse = 1.0f / step;
  for (int i = 0; i < width; i += LANES)
    use(i, width - i, __builtin_convertvector(U(load_some(x + i, width - i) * inverse + ROUNDER), Halves));
}

// The line of values that holds a slot, as SHORTS. The first `slots` slots lie in `pair_lines(slots)` lines.
constexpr int pair_line(u32 slot) { return slot / (2 * LANES) * LANES + slot % LANES; }
constexpr int pair_lines(u32 slots) { return slots / (2 * LANES) * LANES + min<u32>(slots % (2 * LANES), LANES); }

// A value that is not finite spoils the key's step, so that it reaches only the queries that see it. Threads append
// neighbouring slots at once, so a value's partner in its word is never read or written.
inline void round_token(const Heads& heads, u8* block, int slot, const float* key, const float* value) {
  u32* keys = reinterpret_cast<u32*>(block) + striped(slot, 0, heads.key_bytes() / 4);
  for (int i = 0; i < heads.key_bytes() / 4; i++) __builtin_prefetch(keys + i * STRIPE, 1);  // or stores miss in turn
  I sizes = {};
  for (int i = 0; i < heads.value_width; i += LANES)
    sizes = larger(sizes, I(magnitude(load_some(value + i, heads.value_width - i))));
  const F most = F(max_lanes(sizes));
  const U key_step = to_bfloat16(step_by_norm(key, heads.key_width) + (most - most));
  const U value_step = to_bfloat16(most - most == 0 ? most * SHORT_STEP + 1e-20f : splat(1));
  u16* values = reinterpret_cast<u16*>(block + BLOCK * heads.key_bytes());
  u16* grids = values + BLOCK * heads.padded_value_width() + slot;
  grids[KEY_STEPS * BLOCK] = key_step[0], grids[VALUE_STEPS * BLOCK] = value_step[0];
  each_short(key, heads.key_width, F(key_step << 16), [&](int i, int count, Halves codes) {
    QC_UNROLL for (int j = 0; j < LANES / 2; j++)
      if (2 * j < count) keys[(i / 2 + j) * STRIPE] = load<u32>(reinterpret_cast<u32*>(&codes) + j);
  });
  each_short(value, heads.value_width, F(value_step << 16), [&](int i, int, Halves codes) {
    u16* to = values + 2 * striped(i, pair_line(slot), BLOCK / 2) + slot / LANES % 2;
    QC_UNROLL for (int lane = 0; lane < LANES; lane++) to[2 * lane] = codes[lane];
  });
}

// The start of each of `Cache::pages`.
struct PageHeader {
  u8 real[BLOCK];       // 0 where a slot holds padding
  float counts[BLOCK];  // the real tokens up to and with a slot
};

struct Cache {
  Type type;
  u8* const* pages;
  u8* const* windows;

  PageHeader& header(int page) const { return *reinterpret_cast<PageHeader*>(pages[page]); }
  bool is_real(int slot) const { return header(slot / BLOCK).real[slot % BLOCK]; }
  float count(int end) const { return end ? header((end - 1) / BLOCK).counts[(end - 1) % BLOCK] : 0; }
  bool has_padding(int end) const { return count(end) != end; }

  // Records which of `slots` slots from `first` on hold tokens. With no `real`, all do.
  void mark(int first, int slots, const u8* real) const {
    float total = count(first);
    for (int slot = first; slot < first + slots; slot++) {
      PageHeader& to = header(slot / BLOCK);
      to.real[slot % BLOCK] = !real || real[slot - first];
      to.counts[slot % BLOCK] = total += to.real[slot % BLOCK];
    }
  }

  Storage storage(const Heads& heads) const {
    if (!heads.bits) return Storage(type);
    return heads.bits == 16 ? Storage::SHORTS : heads.bits == 8 ? Storage::BYTES : Storage::NIBBLES;
  }

  i64 block_bytes(const Heads& heads) const {
    if (!heads.bits) return heads.block_elements() * size_of(type);
    return BLOCK * (heads.key_bytes() + heads.value_bytes() + 2 * grid_runs(storage(heads)));
  }

  u8* block(const Heads& heads, int head, int page) const {
    return (heads.reach() ? windows : pages)[page] + heads.offset + head * block_bytes(heads);
  }

  void append(const Heads& heads, int head, int slot, const float* key, const float* value) const {
    u8* to = block(heads, head, slot / BLOCK);
    if (heads.bits) return (heads.bits == 16 ? round_token : pack_token)(heads, to, slot % BLOCK, key, value);
    const auto key_at = [&](int i) { return striped(slot % BLOCK, i, heads.key_width); };
    const auto value_at = [&](int i) { return i64(BLOCK) * heads.key_width + striped(i, slot % BLOCK, BLOCK); };
    if (type == Type::F32) {
      float* floats = reinterpret_cast<float*>(to);
      for (int i = 0; i < heads.key_width; i++) floats[key_at(i)] = key[i];
      for (int i = 0; i < heads.value_width; i += LANES)
        store(floats + value_at(i), load_some(value + i, heads.value_width - i));
      return;
    }
    u16* halves = reinterpret_cast<u16*>(to);
    const auto narrow = [&](F wide) { return type == Type::BF16 ? to_bfloat16(wide) : to_float16(wide); };
    each_vector(heads.key_width, [&](int i, int count) {
      u32 lanes[LANES];
      store(lanes, narrow(load_some(key + i, count)));
      for (int lane = 0; lane < count; lane++) halves[key_at(i + lane)] = lanes[lane];
    });
    each_vector(heads.value_width, [&](int i, int count) {
      store(halves + value_at(i), __builtin_convertvector(narrow(load_some(value + i, count)), Halves));
    });
  }
};

}  // namespace qc
