// NEON alone, which every 64-bit ARM processor has: the Raspberry Pi 3 and 4, and the first Graviton.
#pragma once
#include "isa/shared/arm.h"

namespace qc {

constexpr bool HAS_DOT = true;  // as far as its callers can tell: it needs no help from the rounding or the layout
constexpr bool SIGNED_CODES = true, HAS_BLOCKS = false;
constexpr int DOTS = 8;

// Narrow codes' products are summed in 16 bits for a burst. Those of 7 or 8 bits are widened as they come.
template <int Bits> struct Dot {
  static constexpr int BURST = Bits > 6 ? 16 : min(16, 256 >> Bits);
  I total = {}, low = {}, high = {};  // the last two have the products of two lanes each

  QC_INLINE void add(const U (&codes)[4], I x) {
    QC_UNROLL for (int lane = 0; lane < 4; lane++) add(codes[lane], I{} + x[lane]);
  }
  QC_INLINE void add(U codes, I x) {
    I first = low, last = high;  // GCC keeps a member in memory if it is an operand
    if constexpr (Bits > 6) {
      I lower, upper;
      asm("smull %0.8h, %2.8b, %3.8b\nsmull2 %1.8h, %2.16b, %3.16b" : "=&w"(lower), "=w"(upper) : "w"(codes), "w"(x));
      asm("sadalp %0.4s, %2.8h\nsadalp %1.4s, %3.8h" : "+&w"(first), "+w"(last) : "w"(lower), "w"(upper));
    } else {
      asm("smlal %0.8h, %2.8b, %3.8b\nsmlal2 %1.8h, %2.16b, %3.16b" : "+&w"(first), "+w"(last) : "w"(codes), "w"(x));
    }
    low = first, high = last;
  }
  QC_INLINE void start(I) {}
  QC_INLINE void settle() {
    I first = low, last = high;
    if constexpr (Bits <= 6) asm("saddlp %0.4s, %0.8h\nsaddlp %1.4s, %1.8h" : "+w"(first), "+w"(last));
    asm("addp %0.4s, %0.4s, %1.4s" : "+w"(first) : "w"(last));
    total += first, low = high = I{};
  }
};

}  // namespace qc
