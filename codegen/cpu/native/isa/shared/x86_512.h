// x86 with 32 registers of 512 bits.
#pragma once
#define QC_LANES 16
#include "isa/shared/x86.h"

namespace qc {

constexpr int REGISTERS = 32, DOTS = 16;
constexpr int LOOK_AHEAD = 3072;  // tuned on Skylake

QC_INLINE u32 lane_bits(I mask) {
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
  return bits;
}

QC_INLINE u16 first_lanes(int count) { return (1u << max(count, 0)) - 1; }

QC_INLINE F load_few(const float* from, int count) {
  F value;
  asm("vmovups %2, %0%{%1%}%{z%}" : "=v"(value) : "Yk"(first_lanes(count)),
      "m"(*reinterpret_cast<const float(*)[LANES]>(from)));
  return value;
}

QC_INLINE void store_few(float* to, F value, int count) {
  asm("vmovups %2, %0%{%1%}" : "+m"(*reinterpret_cast<float(*)[LANES]>(to)) : "Yk"(first_lanes(count)), "v"(value));
}

QC_INLINE void store_low_bytes(signed char* to, I values) {
  asm("vpmovdb %1, %0" : "=m"(*reinterpret_cast<signed char(*)[LANES]>(to)) : "v"(values));
}

QC_INLINE U choose_bytes(U flags, int bit, U clear, U set) {
  u64 mask;
  asm("vptestmb %2, %1, %0" : "=k"(mask) : "v"(flags), "v"(U{} + (0x01010101u << bit)));
  asm("vpblendmb %2, %1, %0%{%3%}" : "=v"(clear) : "v"(clear), "v"(set), "Yk"(mask));
  return clear;
}

}  // namespace qc
