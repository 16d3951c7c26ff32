// An adapter's first product.
#include "low_rank.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.shrink = [](const LowRank& adapter, const float* x, int width, int first, int end, float* partials) {
    adapter.shrink(x, width, first, end, partials);
  };
}
