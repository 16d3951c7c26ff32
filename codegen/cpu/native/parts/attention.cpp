// The step's attention, for one `Storage`.
#include "attention.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.attend[int(BUILT_FOR)] = [](const Heads& heads, int sequences, u8* common, u8* own, Team& team,
                                    const Queries* queries, int count, int* finished) {
    Attention<BUILT_FOR>(heads, sequences, common, own).run(team, queries, count, finished);
  };
}
