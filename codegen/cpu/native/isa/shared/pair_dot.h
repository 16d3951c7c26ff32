// The int8 dot product of the instruction sets that multiply pairs of bytes into 16 bits.
#pragma once

namespace qc {

constexpr bool HAS_DOT = false;  // whether one instruction adds four products of bytes to 32 bits

// `Dot` is, in each lane, a running sum of four unsigned codes of `Bits` bits times four signed bytes. Call `settle`
// after at most BURST calls of `add`, and before reading `total`.
//
// Products pass through 16 bits here. Narrow codes can be summed there for a while; 8-bit ones go a half at a time.
template <int Bits> struct Dot {
  static constexpr int BURST = Bits == 8 ? 8 : min(16, 32767 / (2 * 127 * ((1 << Bits) - 1)));
  I total = {};
  Shorts low = {}, high = {};
  QC_INLINE void start(I pairs) { low = Shorts(pairs); }  // of a burst. Its sums may wrap round on their way
  QC_INLINE void add(U codes, I x) {
    low = Shorts(UnsignedShorts(low) + UnsignedShorts(pair_products(Bits == 8 ? codes & 0x0f0f0f0f : codes, x)));
    if constexpr (Bits == 8) high += pair_products(codes >> 4 & 0x0f0f0f0f, x);
    pin(low);  // keeps GCC from putting off every sum until the end, and spilling the products
    if constexpr (Bits == 8) pin(high);
  }
  QC_INLINE void settle() {
    total += add_pairs(low, 1);
    if constexpr (Bits == 8) total += add_pairs(high, 16);
    pin(total);  // as in `add`
    low = high = Shorts{};
  }
};

}  // namespace qc
