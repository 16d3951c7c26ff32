// Repacks a weight for the kernels, or with `restore` gives back its stored tensors. A PLAIN build only repacks.
#include "gains.h"
#include "launch.h"
#include "repack.h"

using namespace qc;

QC_EXPORT bool qc_repack(const Layout* layout, const Stored* stored, u8* weight, bool restore, int threads) {
  const bool measures = !restore && layout->level_bits;  // it multiplies in int8
  Workspace workspace = {};
  workspace.require(measures * i64(layout->tiles()) * layout->spans * sizeof(float), restore * layout->tile_bytes);
  if (!PLAIN && !restore && layout->coding == Coding::TRELLIS) store_trellis_tables(*layout, stored->levels, weight);
  return launch_with(workspace, threads_for(i64(layout->rows) * layout->columns, threads), [&](Team& team) {
    float* squares = reinterpret_cast<float*>(workspace.common());
    team.share(layout->tiles(), true, [&](i64 tile) {
      Repacker repacker(*layout, *stored, weight, tile);
      !PLAIN && restore ? repacker.restore(workspace.own(team)) : repacker.repack();
      if (measures) TileMeter(*layout, weight, tile).measure(squares + tile * layout->spans);
    });
    team.barrier();
    if (measures && team.id == 0) store_profile(*layout, squares, weight);
  });
}
