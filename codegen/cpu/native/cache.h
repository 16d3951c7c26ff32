// The KV cache of a sequence. It is a table of pages, each with BLOCK slots of every layer and head. Sequences that
// begin alike may name the same full pages. In a block, keys lie as [channel][slot] and values as [slot][channel].
// Layers that attend in a window or a chunk have pages of their own, which the table need name only while they are seen.
//
// A packed block holds codes in their place, and then four runs of BLOCK bfloat16: the keys' lows and steps, and the
// values'. At 4 bits, a byte of keys holds two neighbouring channels, and a byte of values two that lie 16 apart.
#pragma once
#include "rows.h"

namespace qc {

constexpr int BLOCK = 64;

// `AttentionSpec` in spec.py, and the byte where the layer's blocks start in a page.
struct Heads {
  int queries, keys, key_width, value_width, window, chunk, bits, bias_count;
  float scale, softcap;
  i64 offset;
  const float *sinks, *slopes, *biases;

  int reach() const { return window ? window : chunk; }
  int group() const { return queries / keys; }
  int padded_value_width() const { return round_up(value_width, bits == 4 ? 32 : 16); }
  i64 block_elements() const { return i64(BLOCK) * (key_width + padded_value_width()); }
  int key_bytes() const { return ceil_div(key_width * bits, 8); }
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

  void write(u16* to) const { to[0] = U(low)[0] >> 16, to[BLOCK] = U(step)[0] >> 16; }
};

inline void pack_token(const Heads& heads, u8* block, int slot, const float* key, const float* value) {
  u8 *keys = block + slot, *values = block + BLOCK * heads.key_bytes() + slot * heads.value_bytes();
  u16* grids = reinterpret_cast<u16*>(block + BLOCK * (heads.key_bytes() + heads.value_bytes())) + slot;
  const CacheGrid key_grid(key, heads.key_width, heads.bits), value_grid(value, heads.value_width, heads.bits);
  key_grid.write(grids), value_grid.write(grids + 2 * BLOCK);
  if (heads.bits == 8) {
    key_grid.each_code(key, heads.key_width, [&](int channel, int code) { keys[channel * BLOCK] = code; });
    value_grid.each_code(value, heads.value_width, [&](int channel, int code) { values[channel] = code; });
    return;
  }
  const auto put = [](u8& byte, bool high, int code) { byte = high ? byte | code << 4 : code; };
  key_grid.each_code(key, heads.key_width, [&](int i, int code) { put(keys[i / 2 * BLOCK], i & 1, code); });
  value_grid.each_code(value, heads.value_width, [&](int i, int code) {
    put(values[i / 32 * 16 + i % 16], i & 16, code);
  });
}

// The first `slots` slots of a packed block, as floats that lie like those of a block in float32.
template <int Bits, class Idle>
QC_INLINE void unpack_block(const Heads& heads, const u8* block, int slots, float* to, Idle idle) {
  const int key_bytes = heads.key_bytes(), value_bytes = heads.value_bytes(), width = heads.padded_value_width();
  const u8 *values = block + BLOCK * key_bytes, *grids = values + BLOCK * value_bytes;
  const auto unpack = [](const u8* bytes, F low, F step, float* first, int apart) {
    const I codes = load_bytes(bytes);
    store(first, to_float(Bits == 4 ? codes & 15 : codes) * step + low);
    if constexpr (Bits == 4) store(first + apart, to_float(codes >> 4) * step + low);
  };
  for (int slot = 0; slot < slots; slot += LANES) {
    const F low = load_floats<Type::BF16>(grids + 2 * slot), step = load_floats<Type::BF16>(grids + 2 * (BLOCK + slot));
    for (int i = 0; i < key_bytes; i++)
      unpack(block + i * BLOCK + slot, low, step, to + i * (8 / Bits) * BLOCK + slot, BLOCK);
  }
  float lows[BLOCK], steps[BLOCK];
  for (int slot = 0; slot < slots; slot += LANES) {
    store(lows + slot, load_floats<Type::BF16>(grids + 2 * (2 * BLOCK + slot)));
    store(steps + slot, load_floats<Type::BF16>(grids + 2 * (3 * BLOCK + slot)));
  }
  to += BLOCK * heads.key_width;
  for (int slot = 0; slot < slots; slot++, values += value_bytes, to += width) {
    const F low = splat(lows[slot]), step = splat(steps[slot]);
    for (int run = 0; run < value_bytes; run += 16)
      QC_UNROLL for (int i = 0; i < 16; i += LANES) unpack(values + run + i, low, step, to + run * (8 / Bits) + i, 16);
    idle();
  }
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

  i64 block_bytes(const Heads& heads) const {
    return heads.bits ? BLOCK * (heads.key_bytes() + heads.value_bytes() + 8) : heads.block_elements() * size_of(type);
  }

  u8* block(const Heads& heads, int head, int page) const {
    return (heads.reach() ? windows : pages)[page] + heads.offset + head * block_bytes(heads);
  }

  void append(const Heads& heads, int head, int slot, const float* key, const float* value) const {
    u8* to = block(heads, head, slot / BLOCK);
    if (heads.bits) return pack_token(heads, to, slot % BLOCK, key, value);
    const i64 value_start = i64(BLOCK) * heads.key_width + slot % BLOCK * heads.padded_value_width();
    if (type == Type::F32) {
      float* floats = reinterpret_cast<float*>(to);
      for (int i = 0; i < heads.key_width; i++) floats[i * BLOCK + slot % BLOCK] = key[i];
      __builtin_memcpy(floats + value_start, value, heads.value_width * sizeof(float));
      return;
    }
    u16* halves = reinterpret_cast<u16*>(to);
    const auto narrow = [&](F wide) { return type == Type::BF16 ? to_bfloat16(wide) : to_float16(wide); };
    each_vector(heads.key_width, [&](int i, int count) {
      u32 lanes[LANES];
      store(lanes, narrow(load_some(key + i, count)));
      for (int lane = 0; lane < count; lane++) halves[(i + lane) * BLOCK + slot % BLOCK] = lanes[lane];
    });
    each_vector(heads.value_width, [&](int i, int count) {
      store(halves + value_start + i, __builtin_convertvector(narrow(load_some(value + i, count)), Halves));
    });
  }
};

}  // namespace qc
