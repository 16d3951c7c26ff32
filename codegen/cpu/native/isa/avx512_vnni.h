// AVX-512 with VNNI: Intel's servers since Cascade Lake, and AMD's processors since Zen 4.
#pragma once
#include "isa/shared/x86_512.h"

namespace qc {

QC_INLINE I add_products(I sum, U codes, I x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  return sum;
}

QC_INLINE I add_short_products(I sum, I a, I b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace qc

#include "isa/shared/whole_dot.h"
