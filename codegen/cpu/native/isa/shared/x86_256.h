// x86 with 16 registers of 256 bits.
#pragma once
#define QC_LANES 8
#include "isa/shared/x86.h"

namespace qc {

constexpr int REGISTERS = 16, DOTS = 12;
constexpr int LOOK_AHEAD = 1024;  // tuned on Zen 3

QC_INLINE u32 lane_bits(I mask) {
  u32 bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
  return bits;
}

QC_INLINE F load_few(const float* from, int count) {
  F value;
  asm("vmaskmovps %2, %1, %0" : "=x"(value) : "x"(lane_numbers() < count),
      "m"(*reinterpret_cast<const float(*)[LANES]>(from)));
  return value;
}

QC_INLINE void store_few(float* to, F value, int count) {
  asm("vmaskmovps %2, %1, %0" : "+m"(*reinterpret_cast<float(*)[LANES]>(to))
      : "x"(lane_numbers() < count), "x"(value));
}

QC_INLINE void store_low_bytes(signed char* to, I values) {
  asm("vpackssdw %0, %0, %0; vpacksswb %0, %0, %0" : "+x"(values));
  store(to, values[0]), store(to + 4, values[4]);
}

QC_INLINE void store_low_bytes(signed char* to, const U (&four)[4]) {
  U low, high;
  asm("vpackssdw %2, %1, %0" : "=x"(low) : "x"(four[0]), "x"(four[1]));
  asm("vpackssdw %2, %1, %0" : "=x"(high) : "x"(four[2]), "x"(four[3]));
  asm("vpacksswb %1, %0, %0; vpermd %0, %2, %0" : "+&x"(low) : "x"(high), "x"(U{0, 4, 1, 5, 2, 6, 3, 7}));
  store(to, low);
}

QC_INLINE U choose_bytes(U flags, int bit, U clear, U set) {
  asm("vpblendvb %3, %2, %1, %0" : "=x"(clear) : "x"(clear), "x"(set), "x"(flags << (7 - bit)));
  return clear;
}

}  // namespace qc
