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
