// What all of 64-bit ARM's instruction sets share.
#pragma once
#define QC_LANES 4
#include "isa/shared/vectors.h"

namespace qc {

constexpr int REGISTERS = 32;
constexpr int LOOK_AHEAD = 0;  // streams are left to the processor's prefetcher
constexpr bool SHIFTS_BYTES = true;
constexpr int QUADS_AT_ONCE = 4;

// GCC takes a `memcpy` of 16 bytes for an integer's, and then joins no two of them in one instruction.
#define QC_AS_VECTOR(V)                                                                           \
  typedef V Unaligned##V __attribute__((aligned(1), may_alias));                                  \
  template <> QC_INLINE V load(const void* from) { return *static_cast<const Unaligned##V*>(from); } \
  template <> QC_INLINE void store(void* to, V value) { *static_cast<Unaligned##V*>(to) = value; }
QC_AS_VECTOR(F)
QC_AS_VECTOR(I)
QC_AS_VECTOR(U)

QC_INLINE void relax() { asm volatile("isb"); }

template <class V> QC_INLINE void pin(V&) {}

// GCC joins two loads into one instruction only if nothing stands between them. Clang needs no hint.
template <class V> QC_INLINE void load_together(const void* from) {
#ifndef __clang__
  const V first = load<V>(from), second = load<V>(static_cast<const V*>(from) + 1);
  asm("" : : "w"(first), "w"(second));
#endif
}

QC_INLINE u32 lane_bits(I mask) {
  I bits;
  asm("addv %s0, %1.4s" : "=w"(bits) : "w"(mask & (1 << lane_numbers())));
  return bits[0];
}

// The bytes of `table` that `index` names, and zero where it is 16 or more.
template <class V> QC_INLINE U look_up_bytes(V table, U index) {
  U found;
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(found) : "w"(table), "w"(index));
  return found;
}

// A `float` stands for four bytes here, so that they are loaded straight into a vector register.
QC_INLINE I load_bytes(const void* from) { return I(look_up_bytes(load<float>(from), U(lane_numbers() - 256))); }

QC_INLINE U load_halves(const void* from) {
  U wide;
  asm("uxtl %0.4s, %1.4h" : "=w"(wide) : "w"(load<double>(from)));
  return wide;
}

QC_INLINE void store_low_bytes(signed char* to, I values) { store(to, F(look_up_bytes(values, U{0x0c080400}))[0]); }

QC_INLINE void store_low_bytes(signed char* to, const U (&four)[4]) {
  U low, high;
  asm("uzp1 %0.8h, %1.8h, %2.8h" : "=w"(low) : "w"(four[0]), "w"(four[1]));
  asm("uzp1 %0.8h, %1.8h, %2.8h" : "=w"(high) : "w"(four[2]), "w"(four[3]));
  asm("uzp1 %0.16b, %0.16b, %1.16b" : "+w"(low) : "w"(high));
  store(to, low);
}

template <class V> QC_INLINE F widen_float16(V halves) {
  F wide;
  asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(halves));
  return wide;
}

QC_INLINE F load_float16(const void* from) { return widen_float16(load<double>(from)); }

QC_INLINE F load_fp8(const void* from) {
  UnsignedShorts halves;
  asm("sshll %0.8h, %1.8b, #7" : "=w"(halves) : "w"(load<float>(from)));
  return widen_float16(halves & 0xbfff);
}

constexpr int SMALL_TABLE = 16;

template <int Entries> QC_INLINE F look_up_small(const float* table, I index) {
  const U bytes = U(index) * 0x04040404 + 0x03020100;
  U found = look_up_bytes(load<U>(table), bytes);
  QC_UNROLL for (int first = LANES; first < Entries; first += LANES) {
    const UnsignedBytes rest = UnsignedBytes(bytes) - u8(4 * first);
    asm("tbx %0.16b, {%1.16b}, %2.16b" : "+w"(found) : "w"(load<U>(table + first)), "w"(rest));
  }
  return F(found);
}

QC_INLINE U choose_bytes(U flags, int bit, U clear, U set) {
  return U((UnsignedBytes(flags) & u8(1 << bit)) != 0 ? UnsignedBytes(set) : UnsignedBytes(clear));
}

QC_INLINE U fill_bytes_unless(U flags, int bit, u32 value) {
  return choose_bytes(flags, bit, U{} + 0x01010101u * value, U{});
}

}  // namespace qc

// Adds the products of four quads' `codes` and the four lanes of `x`. As four statements, GCC would copy `sum` about.
#define QC_BY_LANE(instruction, sum, codes, x)                                                                \
  asm(instruction " %0.4s, %2.16b, %1.4b[0]\n" instruction " %0.4s, %3.16b, %1.4b[1]\n"                       \
      instruction " %0.4s, %4.16b, %1.4b[2]\n" instruction " %0.4s, %5.16b, %1.4b[3]"                         \
      : "+&w"(sum) : "w"(x), "w"(codes[0]), "w"(codes[1]), "w"(codes[2]), "w"(codes[3]))
