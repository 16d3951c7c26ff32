// Follows a generated kernel's source. Runs each of its inner loops once, with a call of `mark` before and after each.
#include <stdio.h>

#define QC_PRODUCT PRODUCT
#include "parts/product.cpp"

extern "C" __attribute__((noinline)) void mark() { asm volatile("" ::: "memory"); }

alignas(LINE) u8 weight[LAYOUT.bytes()], panel[4 * PANEL * LAYOUT.spans * SPAN], rows[4 * STRIP * LAYOUT.spans * SPAN];
alignas(LINE) float sums[FEW * BATCH * PANEL];
Upcoming upcoming;

int main() {
  const Kernel* volatile kernel = &qc_kernel;
  const volatile auto on_codes = product<PRODUCT>().codes[0];
  const volatile auto on_floats = product<PRODUCT>().floats[0];
  const float *floats = reinterpret_cast<float*>(rows), *expanded = reinterpret_cast<float*>(panel);
  mark();
  if (qc_kernel.rounds) kernel->multiply_rounded(weight, LAYOUT.tiles_of(0), rows, 1, sums, {});
  else kernel->multiply_floats(weight, LAYOUT.tiles_of(0), floats, sums);
  mark();
  for (int half = 0; half < 2; half++) kernel->expand(weight, half, 0, LAYOUT.spans, panel, half);
  mark();
  if (qc_kernel.rounds) on_codes(panel, LAYOUT.spans, rows, sums, upcoming);
  else on_floats(expanded, LAYOUT.columns, floats, LAYOUT.columns, sums, upcoming);
  mark();
  printf("%d\n", STRIP);
}
