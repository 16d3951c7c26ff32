// Runs a generated kernel on a team: a linear, a row transform or an embedding.
#pragma once
#include "gemm.h"
#include "guard.h"
#include "low_rank.h"
#include "parts.h"
#include "patches.h"
#include "team.h"

namespace qc {

// `Tiling` in tiling.py.
struct Tiling {
  int direct_rows, block_rows, chunk_spans;
};

// A kernel with one layer's tensors.
struct Layer {
  const Kernel* kernel;
  const u8* weight;
  const float* bias;
  RowOperands operands;
  Tiling tiling;
  int experts, fan;  // as in `LinearSpec`. The experts' weights follow each other.
  LowRank adapter;

  // Of a row of activations.
  i64 rounded_bytes() const { return kernel->layout.spans * kernel->layout.rounded_bytes(kernel->add_outliers); }
  int outputs() const { return kernel->layout.rows / (kernel->epilogue.gated ? 2 : 1); }
};

constexpr int SLAB_ROWS = 512;  // rows prepared at a time, which bounds the workspace

class Linear {
 public:
  // Each of many prepared rows gets at least `row_room` bytes. Layers that agree on it use the same memory for a row,
  // which then stays in one core's cache.
  Linear(const Layer& layer, int rows, u8* common, u8* own, i64 row_room = 0)
      : layer_(layer), kernel_(*layer.kernel), layout_(kernel_.layout), rows_(rows), common_{common}, own_{own} {
    const Tiling& tiling = layer.tiling;
    float_stride_ = round_up(layout_.spans * layout_.width(), 2 * SPAN) + 16;  // rows fall in different cache sets
    row_bytes_ = kernel_.rounds ? max(layer.rounded_bytes(), direct() ? 0 : row_room) : float_stride_ * sizeof(float);
    Carver& prepared = is_private() ? own_ : common_;
    inputs_ = prepared.take<u8>(padded_rows() * row_bytes_);
    if (guarded()) {
      errors_ = prepared.take<RowError>(rows);
      lists_ = prepared.take<List>(rows);
      outliers_ = prepared.take<Outlier>(i64(rows) * most_outliers(layout_));
      span_starts_ = own_.take<int>(layout_.spans + 1);
      failed_ = own_.take<int>(max(rows, BATCH));
      unrounded_ = own_.take<float>(float_stride_);
    }
    if (const LowRank& adapter = layer.adapter) {
      const int floats = adapter.slices() * adapter.ranks();
      partials_ = is_private() ? common_.take<float>(rows * floats) : own_.take<float>(floats);
      shrunk_ = prepared.take<Shrunk>(rows * adapter.blocks);
    }
    row_ = own_.take<float>(layout_.columns);
    spare_ = own_.take<float>(layout_.columns);
    const i64 runs = direct() ? padded_rows() * BATCH : round_up(min(rows, tiling.block_rows), STRIP);
    sums_ = own_.take<float>(runs * PANEL);
    const i64 span_bytes = kernel_.rounds ? sizeof(Expanded) + layout_.width() * PANEL : layout_.width() * PANEL * 4;
    panel_ = own_.take<u8>(tiling.chunk_spans * span_bytes);
  }

  // Makes room for any number of rows up to `rows`.
  static void require(const Layer& layer, int rows, Workspace& workspace, i64 row_room = 0) {
    const int direct_rows = min(rows, layer.tiling.direct_rows);
    const int counts[] = {rows, direct_rows, min(direct_rows, PRIVATE_ROWS)};
    for (const int some : counts) {
      const Linear measured(layer, some, nullptr, nullptr, row_room);
      workspace.require(measured.common_.used, measured.own_.used);
    }
  }

  // Asks for what this thread will read first. It arrives during a barrier, and the prologue.
  static void warm(const Layer& layer, const Team& team) {
    const Layout& layout = layer.kernel->layout;
    const auto fetch = [&](const void* vector, int size) {
      for (int offset = 0; vector && offset < size * layout.columns; offset += LINE)
        __builtin_prefetch(static_cast<const u8*>(vector) + offset);
    };
    const RowOperands& operands = layer.operands;
    fetch(operands.gain, 4), fetch(operands.shift, 4);
    operands.short_order ? fetch(operands.short_order, 2) : fetch(operands.order, 4);
    for (i64 offset = layout.profile_offset(); offset < layout.bytes() + LINE - 1; offset += LINE)
      __builtin_prefetch(layer.weight + offset);
    if (layer.adapter) layer.adapter.fetch_slice(team.first_task(layer.adapter.slices(), team.id));
    for (Upcoming first = first_weights(layer, team, 0, WARM_BYTES); first.next < first.end;) first.fetch();
  }

  // Makes `run` take its rows from `pictures`, from patch number `first` on, and not from its `x`.
  void read(const Pictures* pictures, i64 first) { pictures_ = pictures, first_patch_ = first; }

  void run(Team& team, Picked x, Matrix residual, Picked y) {
    x_ = x, residual_ = residual, y_ = y, team_ = &team, block_ = direct() ? 1 : block_rows(team.size);
    const i64 count = layout_.panels();
    Upcoming upcoming = direct() ? first_weights(layer_, team, WARM_BYTES, TASK_BYTES) : Upcoming{};
    const u8* const warmed = upcoming.next;
    if (is_private()) {
      prepare(0, rows_, upcoming);
      // The threads do share an adapter's first product, but need its result only when their first panels are done.
      if ((is_shrinking_ = bool(layer_.adapter))) team.arrive();
    } else {
      prepare(team.first_task(padded_rows(), team.id), team.first_task(padded_rows(), team.id + 1), upcoming);
      team.barrier();
    }
    if (direct()) {
      // The lead is gone by the end of the thread's share, past which nothing is wanted, and sooner in a long one.
      const i64 own = max<i64>(1, team.first_task(count, team.id + 1) - team.first_task(count, team.id));
      const i64 ahead = upcoming.next - warmed, least_step = layout_.tile_bytes / layout_.spans / 12;
      lead_ = {ahead, max(ceil_div(ahead, own * layout_.spans), least_step)};
      const i64 run = round_up(max<i64>(1, TASK_BYTES / (2 * layout_.tile_bytes)), batch());
      const i64 start = team.clock();
      i64 done = 0;
      const auto multiply = [&](i64 first, i64 end) { multiply_directly(first, end), done += end - first; };
      const auto task = [&](i64 number) { multiply(number * run, min(count, (number + 1) * run)); };
      if (count >= 8 * run * team.size) team.share(ceil_div(count, run), true, task);
      else multiply(team.first_task(count, team.id), team.first_task(count, team.id + 1));
      team.worked(done * rows_ * layout_.tile_bytes, start);
      if (is_shrinking_) team.wait();
      return;
    }
    const i64 start = team.clock();
    i64 done = 0;
    const auto multiply = [&](i64 task) {
      const int first = task / count * block_, rows = min(block_, rows_ - first);
      multiply_expanded(task % count, first, rows), done += rows;
    };
    // To take over a task of another block, a thread must fetch that block's rows, which costs about two tasks.
    team.share(ceil_div(rows_, block_) * count, true, multiply, rows_ > block_ ? 2 : 0);
    team.worked(done * layout_.tile_bytes, start);
  }

  // Whether each thread prepares the rows for itself, which for one or two is quicker than meeting at a barrier. The
  // threads then share no memory but their outputs, and an adapter's partial sums.
  bool is_private() const { return direct() && rows_ <= PRIVATE_ROWS; }

 private:
  static constexpr int WARM_BYTES = max(LOOK_AHEAD, 1024), TASK_BYTES = 1 << 16, PRIVATE_ROWS = 2, LEAST_BLOCK = 48;

  // The outliers of the rows from this list's own up to `end_row`: a direct row, or one thread's share of a block.
  struct List {
    Outlier *begin, *end;
    int end_row;
  };

  const Layer& layer_;
  const Kernel& kernel_;
  const Layout& layout_;
  int rows_, block_;
  Carver common_, own_;
  i64 float_stride_, row_bytes_;
  u8 *inputs_, *panel_;
  float *row_, *spare_, *sums_;
  RowError* errors_;
  List* lists_;
  Outlier* outliers_;
  int *span_starts_, *failed_;
  float* unrounded_;
  int unrounded_row_ = -1;
  float* partials_;  // of an adapter's first product
  Shrunk* shrunk_;
  bool is_shrinking_ = false;
  Team* team_;
  Matrix residual_;
  Picked x_, y_;
  const Pictures* pictures_ = nullptr;
  i64 first_patch_ = 0;
  Lead lead_;

  bool direct() const { return rows_ <= layer_.tiling.direct_rows; }  // the rows read the packed codes
  int padded_rows() const { return direct() ? rows_ + (rows_ % FEW == FEW - 1) : round_up(rows_, STRIP); }
  bool guarded() const { return kernel_.add_outliers; }

  // With enough rows, each thread gets blocks of its own, at the price of expanding every panel. It then multiplies the
  // rows that it has prepared, and prepares those that it has written, so that few pass between the cores' caches.
  int block_rows(int threads) const {
    const int blocks = ceil_div(rows_, layer_.tiling.block_rows), own = round_up(blocks, threads);
    return round_up(ceil_div(rows_, rows_ >= own * LEAST_BLOCK ? own : blocks), STRIP);
  }

  static i64 between_tiles(const Layout& layout, int panel) {
    return i64(layout.tile_of(panel, 1) - panel) * layout.tile_bytes;
  }

  static Upcoming first_weights(const Layer& layer, const Team& team, int start, int end) {
    const Layout& layout = layer.kernel->layout;
    const int panel = team.first_task(layout.panels(), team.id);
    const u8* tile = layer.weight + layout.tile_offset(panel);
    return {tile + start, tile + end, between_tiles(layout, panel)};
  }

  // Rounded rows lie as [strip][span][row in the strip].
  RoundedSpans rounded(int row) const {
    const int within = direct() ? 0 : row % STRIP, bytes = layout_.rounded_bytes(guarded());
    return {inputs_ + (row - within) * row_bytes_ + within * bytes, (direct() ? 1 : STRIP) * bytes};
  }
  float* floats(int row) const { return reinterpret_cast<float*>(inputs_) + row * float_stride_; }

  const float* transformed(int row, Upcoming& upcoming) const {
    const float* x = pictures_ ? parts.gather(*pictures_, first_patch_ + row, spare_) : x_[row];
    return transform_row(kernel_.prologue, layer_.operands, x, layout_.columns, spare_, row_, upcoming);
  }

  void prepare(int first, int end, Upcoming& upcoming) {
    const Rounding& rounding = kernel_.prologue.rounding;
    List* list = nullptr;
    for (int row = first; row < min(end, rows_); row++) {
      const bool is_rounded = pictures_ && pictures_->rounds_pixels() && !layer_.adapter;
      const float* values = is_rounded ? nullptr : transformed(row, upcoming);
      if (layer_.adapter) shrink(row, values);
      if (guarded()) {
        if (!list || row == list->end_row) {
          Outlier* const room = outliers_ + i64(row) * most_outliers(layout_);
          *(list = lists_ + row) = {room, room, min(min(end, rows_), (row / block_ + 1) * block_)};
        }
        RowRounder rounder(layout_, layer_.weight, row, list->end);
        errors_[row] = values ? (rounder.*parts.products[kernel_.product].round)(values, rounded(row), upcoming)
                              : parts.gather_rounded(*pictures_, first_patch_ + row, rounder, rounded(row));
        list->end = rounder.end();
        if (row + 1 == list->end_row && !direct()) sort(*list);
      } else if (kernel_.rounds) {
        round_row(layout_, rounding, values, rounded(row));
      } else {
        pad_row(layout_, as_rounded(rounding, values, layout_.columns, row_), floats(row));
      }
    }
    // The rest of the last strip is computed and dropped; stale bits could be slow denormals.
    for (int row = max(first, rows_); row < end; row++) {
      if (!kernel_.rounds) __builtin_memset(floats(row), 0, float_stride_ * sizeof(float));
      else for (int span = 0; span < layout_.spans; span++)
        __builtin_memset(&rounded(row)[span], 0, layout_.rounded_bytes(guarded()));
    }
  }

  // The sorted copy follows the list, if the rows' room holds both.
  void sort(List& list) {
    Outlier* const end = list.end + (list.end - list.begin);
    if (end == list.end || end > outliers_ + i64(list.end_row) * most_outliers(layout_)) return;
    sort_by_span(list.begin, list.end, layout_.spans, span_starts_, list.end);
    list.begin = list.end, list.end = end;
  }

  float* partials(int row) const { return partials_ + row * layer_.adapter.slices() * layer_.adapter.ranks(); }

  void shrink(int row, const float* values) {
    const LowRank& adapter = layer_.adapter;
    const int slices = adapter.slices(), first = team_->first_task(slices, team_->id);
    const int end = team_->first_task(slices, team_->id + 1);
    if (is_private()) return parts.shrink(adapter, values, layout_.columns, first, end, partials(row));
    parts.shrink(adapter, values, layout_.columns, 0, slices, partials_);
    parts.total(adapter, partials_, shrunk_ + row * adapter.blocks);
  }

  void add_adapter(const Sums& sums) {
    const LowRank& adapter = layer_.adapter;
    if (is_shrinking_) {
      team_->wait(), is_shrinking_ = false;
      for (int row = 0; row < rows_; row++) parts.total(adapter, partials(row), shrunk_ + row * adapter.blocks);
    }
    const int next = sums.panel + sums.panels;
    const u8* ahead = layer_.weight + layout_.tile_offset(next) + LOOK_AHEAD;
    const bool goes_on = direct() && sums.row == 0 && next < layout_.panels();
    const Upcoming upcoming = {ahead, ahead + goes_on * 4096, between_tiles(layout_, next)};
    parts.expand(adapter, layout_, shrunk_ + sums.row * adapter.blocks, sums, upcoming);
  }

  // Short panels are checked and finished several at a time, since each of those steps waits for the one before it.
  int batch() const { return 2 * BATCH * i64(layout_.tile_bytes) <= 4 * TASK_BYTES ? BATCH : 1; }

  void multiply_directly(int first, int end) {
    for (int panels; first < end; first += panels) {
      panels = min(batch(), end - first);
      for (int half = 0; half < 2; half++)
        __builtin_prefetch(layer_.weight + layout_.gains_offset(first + panels - 1 + half * layout_.panels()));
      for (int index = 0; index < panels; index++) {
        for (int half = 0; layer_.adapter && half < 2; half++)
          layer_.adapter.fetch_tile(layout_.tile_of(first + index, half));
        if (kernel_.rounds)
          kernel_.multiply_rounded(layer_.weight, layout_.tiles_of(first + index), inputs_, rows_,
                                   sums_ + index * PANEL, lead_);
        lead_.shrink(layout_.spans);
        for (int row = 0; row < rows_; row++) {
          float* sums = sums_ + (row * BATCH + index) * PANEL;
          if (!kernel_.rounds)
            kernel_.multiply_floats(layer_.weight, layout_.tiles_of(first + index), floats(row), sums);
          if (guarded()) add_outliers(first + index, lists_[row], row, sums);
        }
      }
      for (int row = 0; row < rows_; row++) finish({sums_ + row * BATCH * PANEL, row, 1, first, panels});
    }
  }

  void multiply_expanded(int panel, int first_row, int rows) {
    __builtin_memset(sums_, 0, round_up(rows, STRIP) * PANEL * sizeof(float));
    const u8* tile = layer_.weight + layout_.tile_offset(panel);
    const i64 span_bytes = layout_.tile_bytes / layout_.spans + 1;
    const Product product = parts.products[kernel_.product];
    for (int first = 0; first < layout_.spans; first += layer_.tiling.chunk_spans) {
      const int spans = min(layer_.tiling.chunk_spans, layout_.spans - first), end = first + spans;
      for (int half = 0; half < 2; half++)
        kernel_.expand(layer_.weight, layout_.tile_of(panel, half), first, end, panel_, half);
      Upcoming upcoming = {tile + end * span_bytes - LINE, tile + (end + layer_.tiling.chunk_spans) * span_bytes,
                           between_tiles(layout_, panel)};
      for (int row = 0; row < rows; row += STRIP) {
        const bool half = rows - row <= STRIP / 2;
        float* sums = sums_ + row * PANEL;
        if (end == layout_.spans) fetch_outputs(panel, first_row + row, min(STRIP, rows - row));
        if (kernel_.rounds) {
          u8* x = rounded(first_row + row).from(first).first;
          product.codes[half](panel_, spans, x, sums, upcoming);
        } else {
          const float *x = floats(first_row + row) + first * layout_.width(), *w = reinterpret_cast<float*>(panel_);
          product.floats[half](w, spans * layout_.width(), x, float_stride_, sums, upcoming);
        }
      }
    }
    for (int row = first_row; guarded() && row < first_row + rows; row = lists_[row].end_row)
      add_outliers(panel, lists_[row], first_row, sums_);
    finish({sums_, first_row, rows, panel, 1});
  }

  // `sums` starts at `first_row`.
  QC_INLINE void add_outliers(int panel, const List& list, int first_row, float* sums) const {
    if (list.begin != list.end)
      kernel_.add_outliers(layer_.weight, layout_.tiles_of(panel), list.begin, list.end, first_row, sums);
  }

  void finish(const Sums& sums) {
    if (guarded()) redo_failures(sums);
    if (layer_.adapter) add_adapter(sums);
    kernel_.finish(layer_.bias, residual_, y_, sums);
  }

  // Multiplies again, in float, where the rounding's error is too large.
  void redo_failures(const Sums& sums) {
    const int count = kernel_.check(layer_.weight, layer_.bias, errors_, sums, failed_);
    for (const int* run = failed_; run < failed_ + count; run++) {
      const float* row = unrounded(sums.row + *run / sums.panels);
      const Tiles panel = layout_.tiles_of(sums.panel + *run % sums.panels);
      kernel_.multiply_floats(layer_.weight, panel, row, sums.data + *run * PANEL);
    }
  }

  // The padded floats of a row that was rounded. They are seldom needed, so only the latest are kept.
  const float* unrounded(int row) {
    Upcoming none = {};
    if (unrounded_row_ != row) pad_row(layout_, transformed(row, none), unrounded_);
    unrounded_row_ = row;
    return unrounded_;
  }

  // A panel touches one line in each of many rows, a pattern that the processor does not foresee.
  void fetch_outputs(int panel, int first_row, int rows) const {
    for (int half = 0; half < (kernel_.epilogue.gated ? 1 : 2); half++) {
      const int column = (panel + half * layout_.panels()) * TILE;
      for (int row = first_row; row < first_row + rows; row++) {
        __builtin_prefetch(y_[row] + column, 1, 2);
        if (kernel_.epilogue.residual) __builtin_prefetch(residual_[row] + column, 0, 2);
      }
    }
  }
};

// A row transform's kernel has a layout that gives only its width. `spare` holds that many floats.
inline void transform(const Layer& layer, const float* x, float* spare, float* y) {
  const int width = layer.kernel->layout.columns;
  const Transform& steps = layer.kernel->prologue;
  Upcoming none = {};
  if (as_rounded(steps.rounding, transform_row(steps, layer.operands, x, width, spare, y, none), width, y) != y)
    __builtin_memcpy(y, x, width * sizeof(float));
}

inline void embed(const Layer& layer, i64 index, float* y) {
  const Layout& layout = layer.kernel->layout;
  const int bundle = layout.spans_per_bundle;
  float panel[2 * SPAN * PANEL];
  each_span(layout, [&](int span, int first, int count) {
    if (span % bundle == 0) layer.kernel->expand(layer.weight, index / TILE, span, span + bundle, panel, 0);
    const float* column = panel + span % bundle * layout.width() * PANEL + index % TILE;
    for (int i = 0; i < count; i++) y[first + i] = column[i * PANEL];
  });
}

}  // namespace qc
