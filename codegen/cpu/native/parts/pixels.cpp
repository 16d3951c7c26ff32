// The rounding of a convolution's pixels.
#include "patches.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.round_pixels = [](Pictures& pictures, Team& team, u8* memory) { pictures.round_pixels(team, memory); };
}
