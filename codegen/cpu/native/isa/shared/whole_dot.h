// The `Dot` of isa/shared/pair_dot.h, for the instruction sets whose `add_products` adds four products to 32 bits.
#pragma once

namespace qc {

constexpr bool HAS_DOT = true;

template <int Bits> struct Dot {
  static constexpr int BURST = 16;
  I total = {};
  template <class Codes> QC_INLINE void add(const Codes& codes, I x) { total = add_products(total, codes, x); }
  QC_INLINE void start(I) {}  // no layout is centred
  QC_INLINE void settle() {}
};

}  // namespace qc
