// Which of the products in gemm.h a layout takes. Each is built once, for all the kernels that take it.
#pragma once
#include "kernel.h"

namespace qc {

// The template arguments of `multiply_codes`. With no `bits`, the product is `multiply_floats`.
struct ProductKind {
  static constexpr int COUNT = 3 << 9;

  int bits, quads;
  bool centred;
  Term term;

  constexpr int number() const { return bits | max(quads - 1, 0) << 4 | centred << 8 | int(term) << 9; }
  static constexpr ProductKind numbered(int number) {
    return {number & 15, (number >> 4 & 15) + 1, bool(number >> 8 & 1), Term(number >> 9)};
  }

  // Codes whose span fits one burst all take the widest `Dot` in which it does.
  static constexpr ProductKind of_codes(const Layout& layout, bool guarded) {
    const Term term = layout.term(guarded);
    if (sizeof(Dot<8>) == sizeof(I)) return {8, layout.quads, false, term};  // it sums in 32 bits alone
    if (layout.centre(guarded)) return {CENTRED_BITS, layout.quads, true, term};
    return {max(layout.quads > 8 ? 3 : 4, layout.dot_bits(guarded)), layout.quads, false, term};
  }
};

}  // namespace qc
