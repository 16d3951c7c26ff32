// The KV cache. It is a list of pages, each with BLOCK slots of every layer, sequence and head, so the memory in use
// grows with the text and not with the capacity. In a block, keys lie as [channel][slot] and values as [slot][channel].
#pragma once
#include "rows.h"

namespace qc {

constexpr int BLOCK = 64;

// `AttentionSpec` in spec.py, and where the layer's blocks start in a page that holds one sequence.
struct Heads {
  int queries, keys, key_width, value_width, window;
  float scale, softcap;
  i64 offset;

  int group() const { return queries / keys; }
  int padded_value_width() const { return round_up(value_width, 16); }
  i64 block_elements() const { return i64(BLOCK) * (key_width + padded_value_width()); }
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

struct Cache {
  u8* pages;
  i64 page_elements;  // for one sequence
  u8* real;           // [batch][capacity]: 0 where a slot holds padding
  int batch, capacity;
  Type type;

  i64 block_bytes(const Heads& heads) const { return heads.block_elements() * size_of(type); }

  u8* block(const Heads& heads, int sequence, int head, int page) const {
    const i64 start = (page * page_elements + heads.offset) * batch;
    return pages + (start + (i64(sequence) * heads.keys + head) * heads.block_elements()) * size_of(type);
  }

  void append(const Heads& heads, int sequence, int head, int slot, const float* key, const float* value) const {
    u8* to = block(heads, sequence, head, slot / BLOCK);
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
