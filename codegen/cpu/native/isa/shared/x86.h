// What all of x86's instruction sets share, at either width.
#pragma once
#include "isa/shared/vectors.h"

namespace qc {

constexpr bool SHIFTS_BYTES = false, SIGNED_CODES = false, HAS_BLOCKS = false;
constexpr int QUADS_AT_ONCE = 1;

QC_INLINE void relax() { asm volatile("pause"); }

template <class V> QC_INLINE void pin(V& value) { asm("" : "+v"(value)); }

template <class V> QC_INLINE void load_together(const void*) {}

QC_INLINE I load_bytes(const void* from) {
  I wide;
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*static_cast<const u8(*)[LANES]>(from)));
  return wide;
}

QC_INLINE U load_halves(const void* from) {
  U wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*static_cast<const u8(*)[2 * LANES]>(from)));
  return wide;
}

QC_INLINE F load_float16(const void* from) {
  F wide;
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*static_cast<const u8(*)[2 * LANES]>(from)));
  return wide;
}

QC_INLINE F load_fp8(const void* from) {
  Halves codes;
  F wide;
  asm("vpmovsxbw %1, %0" : "=v"(codes) : "m"(*static_cast<const u8(*)[LANES]>(from)));
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(codes << 7 & 0xbfff));
  return wide;
}

constexpr int SMALL_TABLE = 2 * LANES;

template <int Entries> QC_INLINE F look_up_small(const float* table, I index) {
  F found;
  asm("vpermps %2, %1, %0" : "=v"(found) : "v"(index), "v"(load<F>(table)));
  if constexpr (Entries > LANES) found = index < LANES ? found : look_up_small<LANES>(table + LANES, index);
  return found;
}

QC_INLINE U look_up_bytes(U table, U index) {
  U found;
  asm("vpshufb %2, %1, %0" : "=v"(found) : "v"(table), "v"(index));
  return found;
}

QC_INLINE U fill_bytes_unless(U flags, int bit, u32 value) {
  return look_up_bytes(U{} + 0x01010101u * value, flags << (7 - bit));  // which gives zero where the top bit is set
}

QC_INLINE Shorts pair_products(U codes, I x) {
  Shorts pairs;
  asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(codes), "v"(x));
  return pairs;
}

// The sums of two neighbouring products of 16-bit integers.
template <class V> QC_INLINE I short_products(V a, V b) {
  I sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
  return sums;
}

// For attention in 16-bit integers, which only x86 runs. A set with VNNI overloads it.
template <class V> QC_INLINE V add_short_products(V sum, V a, V b) {
  sum += short_products(a, b);
  pin(sum);
  return sum;
}

QC_INLINE I add_pairs(Shorts pairs, short factor) { return short_products(pairs, Shorts{} + factor); }

}  // namespace qc
