// Vectors of the target's own width, and the few operations on them that differ between instruction sets.
//
// An instruction set is the header in isa/ that QC_ISA names. It defines what isa/portable.h describes, in
// GCC's and Clang's vector extensions and a little inline assembly. <immintrin.h> alone would take longer to parse than
// a generated kernel takes to build.
#pragma once

#ifndef QC_ISA
#define QC_ISA portable
#endif
#define QC_QUOTE(text) #text
#define QC_PATH(text) QC_QUOTE(text)
#include QC_PATH(isa/QC_ISA.h)

namespace qc {

template <Type Stored> QC_INLINE F load_floats(const void* from) {
  if constexpr (Stored == Type::F32) return load<F>(from);
  else if constexpr (Stored == Type::BF16) return F(load_halves(from) << 16);
  else return load_float16(from);
}

// Fewer than LANES floats. An instruction set with masks has overloads, which are much less code to compile.
template <class Float> QC_INLINE F load_few(const Float* from, int count) {
  float lanes[LANES] = {};
  QC_LOOP for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane];
  return load<F>(lanes);
}

template <class Float> QC_INLINE void store_few(Float* to, F value, int count) {
  float lanes[LANES];
  store(lanes, value);
  QC_LOOP for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

// An instruction set may have a quicker overload for four vectors.
template <int Count> QC_INLINE void store_low_bytes(signed char* to, const U (&values)[Count]) {
  if constexpr (Count > 4)
    QC_UNROLL for (int v = 0; v < Count; v += 4)
      store_low_bytes(to + v * LANES, {values[v], values[v + 1], values[v + 2], values[v + 3]});
  else QC_UNROLL for (int v = 0; v < Count; v++) store_low_bytes(to + v * LANES, I(values[v]));
}

// So many `bits` of each byte, from bit `shift` up. Those past its end come from the same byte of `above`.
QC_INLINE U byte_fields(U bytes, int shift, int bits, U above = U{}) {
  const u32 all = 0x01010101u * ((1u << bits) - 1), here = all & 0x01010101u * (255u >> shift);
  if constexpr (SHIFTS_BYTES) {
    const UnsignedBytes low = UnsignedBytes(bytes) >> u8(shift);
    return shift + bits == 8 ? U(low) : U(here == all ? low : low + (UnsignedBytes(above) << u8(8 - shift))) & all;
  }
  const U low = bytes >> shift & here;
  return here == all ? low : low | (above << (8 - shift) & (all ^ here));
}

// Adds the products of QUADS_AT_ONCE quads of codes, and the activations at `x`.
template <class Sum> QC_INLINE void add_quads(Sum& dot, const U (&codes)[QUADS_AT_ONCE], const signed char* x) {
  if constexpr (QUADS_AT_ONCE == 1) dot.add(codes[0], I{} + load<int>(x));
  else dot.add(codes, load<I>(x));
}

constexpr float FP8_UNIT = 256;  // see `load_fp8`

// table[index], from a table padded to at least 16 entries.
template <int Entries> QC_INLINE F look_up(const float* table, I index) {
  if constexpr (Entries <= SMALL_TABLE) {
    return look_up_small<Entries>(table, index);
  } else {
    F found;
    QC_LOOP for (int lane = 0; lane < LANES; lane++) found[lane] = table[index[lane]];
    return found;
  }
}

}  // namespace qc
