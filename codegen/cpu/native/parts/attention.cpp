// The step's attention.
#include "attention.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.attend[PLAIN] = [](const Heads& heads, int sequences, u8* common, u8* own, Team& team, const Queries* queries,
                           int count, int* finished) {
    Attention(heads, sequences, common, own).run(team, count, [&](int index) { return queries[index]; }, finished);
  };
}
