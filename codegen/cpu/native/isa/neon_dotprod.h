// NEON with the dot product: Apple's M1, Graviton 2 and the Raspberry Pi 5.
#pragma once
#include "isa/shared/arm.h"

// Each compiler spells the flag for an extension in its own way, but all their assemblers take this directive.
#ifdef __ARM_FEATURE_DOTPROD
#define QC_ARCH
#else
#define QC_ARCH ".arch armv8.2-a+dotprod\n"
#endif

namespace qc {

constexpr bool SIGNED_CODES = true, HAS_BLOCKS = false;
constexpr int DOTS = 16;

QC_INLINE I add_products(I sum, const U (&codes)[4], I x) {
  QC_BY_LANE(QC_ARCH "sdot", sum, codes, x);
  return sum;
}

QC_INLINE I add_products(I sum, U codes, I x) {
  asm(QC_ARCH "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(x));
  return sum;
}

}  // namespace qc

#include "isa/shared/whole_dot.h"
