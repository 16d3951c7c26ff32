// Keys and values that are stored once, and that every query sees: an encoder's own, or those that a decoder reads of
// the encoder's result. They lie as in a `Cache` that is full.
#pragma once
#include "cache.h"

namespace qc {

// A view of a float32 tensor [batch][heads][positions][width], whose last axis is contiguous.
struct Floats {
  float* data;
  i64 sequence_stride, head_stride, position_stride;

  float* at(i64 sequence, i64 head, i64 position) const {
    return data + sequence * sequence_stride + head * head_stride + position * position_stride;
  }
};

// One head's rows lie too far apart for the processor to foresee them.
constexpr int ROWS_AHEAD = 8;

QC_INLINE void fetch_row(const float* row, int width) {
  for (int i = 0; i < width; i += 16) __builtin_prefetch(row + i);
}

struct FixedKeys {
  u8* const* tables;  // [batch][pages]
  Type type;
  int batch, length;

  int pages() const { return ceil_div(length, BLOCK); }
  Cache cache(i64 sequence) const { return {type, tables + sequence * pages()}; }

  // Stores one block of a layer. There is one for each sequence, page and head.
  void store_block(const Heads& heads, i64 index, Floats keys, Floats values) const {
    const int head = index % heads.keys, first = index / heads.keys % pages() * BLOCK;
    const int sequence = index / heads.keys / pages();
    const Cache to = cache(sequence);
    for (int slot = first; slot < min(first + BLOCK, length); slot++) {
      fetch_row(keys.at(sequence, head, min(slot + ROWS_AHEAD, length - 1)), heads.key_width);
      fetch_row(values.at(sequence, head, min(slot + ROWS_AHEAD, length - 1)), heads.value_width);
      to.append(heads, head, slot, keys.at(sequence, head, slot), values.at(sequence, head, slot));
    }
  }
};

}  // namespace qc
