// The step's choice of keys for sparse attention.
#include "indexer.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.choose_keys = [](const Heads& heads, int count, u8* common, u8* own, Team& team, const IndexerQuery* queries,
                         int rows) {
    Indexer(heads, count, common, own).run(team, rows, [&](int row) { return queries[row]; });
  };
}
