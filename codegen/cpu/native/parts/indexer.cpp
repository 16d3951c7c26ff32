// The step's choice of keys for sparse attention.
#include "indexer.h"

#include <algorithm>

#include "parts.h"

using namespace qc;

void Indexer::choose(const Query& query, Team* team) {
  const int length = query.length;
  const auto sees = [&](int slot) { return slot <= query.slot && query.cache.is_real(slot); };
  const auto is_higher = [](Ranked a, Ranked b) {
    return a.score > b.score || (a.score != a.score && b.score == b.score);
  };
  const bool selects = !team || !team->id, is_sparse = query.slot >= count_;
  const bool has_heap = length >= i64(count_) * HEAP_FROM;
  float* scores = team ? shared_scores_ : own_scores_;
  for (int first = 0; is_sparse && first < length; first += SPAN) {
    const int pages = ceil_div(max(0, min(SPAN, query.slot + 1 - first)), BLOCK);
    const auto score_page = [&](i64 page) { score(query, first / BLOCK + page, scores + page * BLOCK); };
    if (team) team->split(pages, score_page), team->barrier();
    else for (int page = 0; page < pages; page++) score_page(page);
    for (int slot = first; selects && slot < min(first + SPAN, length); slot++) {
      const Ranked key = {sees(slot) ? scores[slot - first] : -__builtin_inff(), slot};
      ranked_[has_heap ? min(slot, count_) : slot] = key;
      if (has_heap && slot + 1 == count_) std::make_heap(ranked_, ranked_ + count_, is_higher);
      if (has_heap && slot >= count_ && is_higher(key, *ranked_))
        std::pop_heap(ranked_, ranked_ + count_ + 1, is_higher);  // which puts the last in the place of the lowest
    }
    if (team) team->barrier();
  }
  if (!selects) return;
  if (is_sparse && !has_heap) std::nth_element(ranked_, ranked_ + count_ - 1, ranked_ + length, is_higher);
  float *slots = query.choice + 1, *end = slots;
  for (int i = 0; i < min(count_, query.slot + 1); i++)
    if (const int slot = is_sparse ? ranked_[i].slot : i; sees(slot)) *end++ = slot;
  if (is_sparse) std::sort(slots, end, [](float a, float b) { return a < b; });  // the plain one needs libc++
  *query.choice = end - slots;
}

QC_EXPORT void qc_link(Parts& table) {
  table.choose_keys = [](const Heads& heads, int count, u8* common, u8* own, Team& team, const IndexerQuery* queries,
                         int rows) {
    Indexer(heads, count, common, own).run(team, rows, [&](int row) { return queries[row]; });
  };
}
