// Which of the products in gemm.h a layout takes. Each is built once, for all the kernels that take it.
#pragma once
#include "kernel.h"

namespace qc {

// The template arguments of `multiply_codes`. With no `bits`, the product is `multiply_floats`.
struct ProductKind {
  static constexpr int COUNT = 512;

  int bits, quads;
  bool centred;

  constexpr int number() const { return bits | max(quads - 1, 0) << 4 | centred << 8; }
  static constexpr ProductKind numbered(int number) { return {number & 15, (number >> 4 & 15) + 1, bool(number >> 8)}; }

  // Codes whose span fits one burst all take the widest `Dot` in which it does.
  static constexpr ProductKind of_codes(const Layout& layout, bool guarded) {
    if (HAS_DOT) return {8, layout.quads};
    if (layout.centre(guarded)) return {CENTRED_BITS, layout.quads, true};
    return {max(layout.quads > 8 ? 3 : 4, layout.dot_bits(guarded)), layout.quads};
  }
};

}  // namespace qc
