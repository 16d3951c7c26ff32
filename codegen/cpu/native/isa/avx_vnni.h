// AVX2 with VNNI at 256 bits: Intel's laptops and desktops since Alder Lake.
#pragma once
#include "isa/shared/x86_256.h"

namespace qc {

QC_INLINE I add_products(I sum, U codes, I x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));  // the usual encoding is AVX-512's
  return sum;
}

QC_INLINE I add_short_products(I sum, I a, I b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

}  // namespace qc

#include "isa/shared/whole_dot.h"
