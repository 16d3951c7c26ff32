// An adapter's two products.
#include "low_rank.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.shrink = [](const LowRank& adapter, const float* x, int width, int first, int end, float* partials) {
    adapter.shrink(x, width, first, end, partials);
  };
  table.total = [](const LowRank& adapter, const float* partials, Shrunk* shrunk) { adapter.total(partials, shrunk); };
  table.expand = [](const LowRank& adapter, const Layout& layout, const Shrunk* shrunk, const Sums& sums,
                    Upcoming upcoming) { adapter.expand(layout, shrunk, sums, upcoming); };
}
