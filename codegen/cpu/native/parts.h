// Few models need all of the library, and GCC takes about a second for each 40 KB of it. So each file of parts/ is built
// on its own, when a model first needs it. A part exports entry points for Python, or else `qc_link`, which enters its
// functions in the table through which library.cpp calls them.
#pragma once
#include "product_kind.h"

namespace qc {

// Whether this build of a part leaves out the rarer cases: tables and trellises.
#ifdef QC_PLAIN
constexpr bool PLAIN = true;
#else
constexpr bool PLAIN = false;
#endif

class Pictures;
class RowRounder;
class Team;
struct Advance;
struct Heads;
struct IndexerQuery;
struct LowRank;
struct Queries;
struct Recurrence;
struct ScanOperands;
union Shrunk;

// The functions of gemm.h for one `ProductKind`: for a whole strip of rows, and for half of one.
struct Product {
  void (*codes[2])(const u8* panel, int spans, u8* rows, float* sums, Upcoming& upcoming);
  void (*floats[2])(const float* panel, int columns, const float* x, i64 stride, float* sums, Upcoming& upcoming);
  RowError (RowRounder::*round)(const float* x, RoundedSpans out, Upcoming& upcoming);  // for spans of its size
};

struct Parts {
  // One for each `Storage` of cache.h.
  void (*attend[6])(const Heads& heads, int sequences, u8* common, u8* own, Team& team, const Queries* queries,
                    int count, int* finished);
  void (*choose_keys)(const Heads& heads, int count, u8* common, u8* own, Team& team, const IndexerQuery* queries,
                      int rows);
  void (*scan)(const Recurrence& op, Advance advance, const ScanOperands& operands, const Team& team);
  void (*round_pixels)(Pictures& pictures, Team& team, u8* memory);
  const float* (*gather)(const Pictures& pictures, i64 row, float* out);
  RowError (*gather_rounded)(const Pictures& pictures, i64 row, RowRounder& rounder, RoundedSpans out);
  void (*total)(const LowRank& adapter, const float* partials, Shrunk* shrunk);
  void (*expand)(const LowRank& adapter, const Layout& layout, const Shrunk* shrunk, const Sums& sums, Upcoming upcoming);
  void (*shrink)(const LowRank& adapter, const float* x, int width, int first, int end, float* partials);
  Product products[ProductKind::COUNT];
};
inline Parts parts;

}  // namespace qc
