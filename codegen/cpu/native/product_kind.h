// Which of the products in gemm.h a layout takes. Each is built once, for all the kernels that take it.
#pragma once
#include "kernel.h"

namespace qc {

// The template arguments of `multiply_codes`. With no `bits`, the product is `multiply_floats`.
struct ProductKind {
  static constexpr int COUNT = 512;

  int bits, quads;
  bool centred;

  constexpr int number() const { return bits | quads / 4 << 4 | centred << 7; }
  static constexpr ProductKind numbered(int number) { return {number & 15, (number >> 4 & 7) * 4, bool(number >> 7)}; }

  // The commonest spans are unrolled.
  static constexpr ProductKind of_codes(const Layout& layout, bool guarded) {
    if (HAS_DOT) return {8, 0};
    const int bits = max(4, layout.dot_bits(guarded)), quads = layout.quads;
    if (layout.centre(guarded)) return {CENTRED_BITS, quads == 4 || quads == 8 ? quads : 0, true};
    if (quads == 16 || (quads == 8 && (bits <= 5 || bits == 8))) return {bits, quads};
    if (quads == 4 && bits <= 5) return {5, 4};
    return {bits == 5 ? 6 : bits, 0};
  }
};

}  // namespace qc
