// Scans, in the step and outside it.
#include "recurrence.h"
#include "parts.h"

using namespace qc;

QC_EXPORT void qc_link(Parts& table) {
  table.scan = [](const Recurrence& op, Advance advance, const ScanOperands& operands, const Team& team) {
    Scan(op, advance, operands).run(team);
  };
}
