// Measures the memory's bandwidth.
#include "kernel.h"
#include "launch.h"

using namespace qc;

// Reads memory as the one-row kernels do, in `streams` streams a thread, with nothing to compute. It asks for
// each line `ahead` bytes before it needs it.
QC_EXPORT void qc_read(const u8* memory, i64 bytes, int streams, int ahead, int threads) {
  constexpr int PIECE = 8 * LINE;
  Team::launch(threads, [&](Team& team) {
    U seen = {};
    team.split(bytes / streams / PIECE, [&](i64 piece) {
      for (int stream = 0; stream < streams; stream++) {
        const u8* from = memory + bytes / streams * stream + piece * PIECE;
        QC_UNROLL for (int offset = 0; offset < PIECE; offset += LINE) {
          __builtin_prefetch(from + offset + ahead);
          seen |= load<U>(from + offset);
        }
      }
    });
    volatile u32 kept = sum_lanes(seen)[0];
    (void)kept;
  });
}
