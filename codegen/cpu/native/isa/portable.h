// Any processor, in the compiler's own vector operations. This file also says what every instruction set must define.
#pragma once
#define QC_LANES 4
#include "isa/shared/vectors.h"

namespace qc {

constexpr int REGISTERS = 16;         // of vectors
constexpr int DOTS = 12;              // that can be summed in those at a time
constexpr int LOOK_AHEAD = 3072;      // in bytes, for weights, or 0 to leave them to the processor's own prefetcher
constexpr bool SHIFTS_BYTES = false;  // whether one instruction shifts each byte by itself
constexpr bool SIGNED_CODES = false;  // whether `Dot` reads codes as signed bytes. See `Layout::flip`
constexpr int QUADS_AT_ONCE = 1;      // or 4, if `Dot` also has an `add` that takes each from a lane of one vector
constexpr bool HAS_BLOCKS = false;    // whether `Dot` has the `add_blocks` and `to_blocks` of isa/neon_i8mm.h

// Spends a moment in a loop that waits for another thread.
QC_INLINE void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// A hint that two successive values are about to be loaded.
template <class V> QC_INLINE void load_together(const void*) {}

// A comparison's result, as a bit for each lane.
QC_INLINE u32 lane_bits(I mask) { return sum_lanes(mask & (1 << lane_numbers()))[0]; }

// LANES unsigned values of 8 or 16 bits, one to a lane.
QC_INLINE I load_bytes(const void* from) { return __builtin_convertvector(load<Bytes>(from), I); }
QC_INLINE U load_halves(const void* from) { return __builtin_convertvector(load<Halves>(from), U); }

// Stores lanes that each fit a signed byte.
QC_INLINE void store_low_bytes(signed char* to, I values) { store(to, __builtin_convertvector(values, Bytes)); }

QC_INLINE F load_float16(const void* from) {
  const U half = load_halves(from), exponent = half & 0x7c00, normal = ((half & 0x7fff) << 13) + (112u << 23);
  const U subnormal = U(to_float(I(half & 0x3ff)) * 0x1p-24f);
  return F((exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + (112u << 23) : normal) | (half & 0x8000) << 16);
}

// FP8 (E4M3) values over FP8_UNIT. Their bits are then those of a float16, with the highest of its exponent clear.
QC_INLINE F load_fp8(const void* from) {
  const Halves codes = __builtin_convertvector(load<Bytes>(from), Halves), halves = (codes + (codes & 128)) << 7;
  return load_float16(&halves);
}

// `look_up` in simd.h, for the tables of up to SMALL_TABLE floats that a shuffle can read.
constexpr int SMALL_TABLE = 0;
template <int Entries> F look_up_small(const float* table, I index);

// For each byte of `index`, which is below 16, that entry of a table that repeats every 16 bytes.
#ifdef __x86_64__
__attribute__((noinline))  // SSE2 has no such instruction, and many copies of the scalar code would slow the build
#endif
inline U look_up_bytes(U table, U index) {
#ifdef __clang__
  return U(__builtin_shufflevector(SignedBytes(table), SignedBytes(index)));
#else
  return U(__builtin_shuffle(SignedBytes(table), SignedBytes(index)));
#endif
}

// Each byte of `set` where that byte of `flags` has the bit numbered `bit`, and otherwise of `clear`.
QC_INLINE U choose_bytes(U flags, int bit, U clear, U set) {
  return U(SignedBytes(flags & 0x01010101u << bit) != 0 ? SignedBytes(set) : SignedBytes(clear));
}

// Like `choose_bytes`, for `value` where the bit is clear and zero where it is set.
QC_INLINE U fill_bytes_unless(U flags, int bit, u32 value) {
  return choose_bytes(flags, bit, U{} + 0x01010101u * value, U{});
}

// The rest is what isa/shared/pair_dot.h makes a `Dot` of. A set with a dot instruction defines its own `Dot`.

// The sums of two neighbouring products of unsigned `codes` and signed bytes.
QC_INLINE Shorts pair_products(U codes, I x) {
  const UnsignedShorts both = UnsignedShorts(codes);
  return Shorts(both & 255) * (Shorts(UnsignedShorts(x) << 8) >> 8) + Shorts(both >> 8) * (Shorts(x) >> 8);
}

QC_INLINE I add_pairs(Shorts pairs, short factor) { return ((I(U(pairs) << 16) >> 16) + (I(pairs) >> 16)) * factor; }

// Makes the compiler compute a value here, into a register.
template <class V> QC_INLINE void pin(V&) {}

}  // namespace qc

#include "isa/shared/pair_dot.h"
