// A convolution's patches, and the rounding of its pixels.
#include "patches.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.round_pixels = [](Pictures& pictures, Team& team, u8* memory) { pictures.round_pixels(team, memory); };
  table.gather = [](const Pictures& pictures, i64 row, float* out) { return pictures.gather(row, out); };
  table.gather_rounded = [](const Pictures& pictures, i64 row, RowRounder& rounder, RoundedSpans out) {
    return pictures.gather_rounded(row, rounder, out);
  };
}
