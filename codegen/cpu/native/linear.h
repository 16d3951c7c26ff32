// Runs a generated kernel on a team: a linear, a row transform or an embedding.
#pragma once
#include "gemm.h"
#include "rows.h"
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
  int experts;  // whose weights follow each other, or 0
};

struct Matrix {
  float* data;
  i64 stride;

  float* operator[](i64 row) const { return data + row * stride; }
};

// The rows of a matrix, or those that start at `offsets` in it.
struct Picked {
  Matrix matrix;
  const i64* offsets;

  Picked(Matrix matrix = {}, const i64* offsets = nullptr) : matrix(matrix), offsets(offsets) {}
  float* operator[](i64 row) const { return offsets ? matrix.data + offsets[row] : matrix[row]; }
};

constexpr int SLAB_ROWS = 512;  // rows prepared at a time, which bounds the workspace

class Linear {
 public:
  Linear(const Layer& layer, int rows, u8* common, u8* own)
      : layer_(layer), kernel_(*layer.kernel), layout_(kernel_.layout), rows_(rows), common_{common}, own_{own} {
    const Tiling& tiling = layer.tiling;
    const int padded_rows = direct() ? rows : round_up(rows, STRIP);
    float_stride_ = round_up(layout_.spans * layout_.width(), 2 * SPAN) + 16;  // rows fall in different cache sets
    const i64 row_bytes = kernel_.rounds ? layout_.spans * sizeof(Rounded) : float_stride_ * sizeof(float);
    inputs_ = (direct() ? own_ : common_).take<u8>(padded_rows * row_bytes);
    row_ = own_.take<float>(layout_.columns);
    spare_ = own_.take<float>(layout_.columns);
    sums_ = own_.take<float>(round_up(min(rows, max(tiling.block_rows, tiling.direct_rows)), STRIP) * PANEL);
    const i64 span_bytes = kernel_.rounds ? sizeof(Expanded) + layout_.width() * PANEL : layout_.width() * PANEL * 4;
    panel_ = own_.take<u8>(tiling.chunk_spans * span_bytes);
  }

  // Makes room for any number of rows up to `rows`.
  static void require(const Layer& layer, int rows, Workspace& workspace) {
    const Linear most(layer, rows, nullptr, nullptr), few(layer, min(rows, layer.tiling.direct_rows), nullptr, nullptr);
    workspace.require(most.common_.used, max(most.own_.used, few.own_.used));
  }

  // Asks for what this thread will read first. It arrives during a barrier, and the prologue.
  static void warm(const Layer& layer, const Team& team) {
    const Layout& layout = layer.kernel->layout;
    const void* vectors[] = {layer.operands.gain, layer.operands.shift, layer.operands.order};
    for (const void* vector : vectors)
      for (int offset = 0; vector && offset < 4 * layout.columns; offset += LINE)
        __builtin_prefetch(static_cast<const u8*>(vector) + offset);
    for (Upcoming first = first_weights(layer, team, 0, WARM_BYTES); first.next < first.end;) first.fetch();
  }

  void run(Team& team, Picked x, Matrix residual, Picked y) {
    residual_ = residual, y_ = y;
    const i64 count = panels(layout_);
    if (direct()) {
      // Each thread prepares the few rows for itself, which is quicker than meeting at a barrier.
      for (int row = 0; row < rows_; row++) prepare(x, row, first_weights(layer_, team, WARM_BYTES, TASK_BYTES));
      const i64 run = max<i64>(1, TASK_BYTES / (2 * layout_.tile_bytes));
      if (count < 8 * run * team.size) return team.split(count, [&](i64 panel) { multiply_directly(panel); });
      return team.share(ceil_div(count, run), true, [&](i64 task) {
        for (i64 panel = task * run; panel < min(count, (task + 1) * run); panel++) multiply_directly(panel);
      });
    }
    team.split(round_up(rows_, STRIP), [&](i64 row) { prepare(x, row, {}); });
    team.barrier();
    const int block = layer_.tiling.block_rows;
    team.share(ceil_div(rows_, block) * count, true, [&](i64 task) {
      const int first = task / count * block;
      multiply_expanded(task % count, first, min(block, rows_ - first));
    });
  }

  // Whether threads share no memory but their outputs.
  bool direct() const { return rows_ <= layer_.tiling.direct_rows; }

 private:
  static constexpr int WARM_BYTES = 4096, TASK_BYTES = 1 << 16;

  const Layer& layer_;
  const Kernel& kernel_;
  const Layout& layout_;
  int rows_;
  Carver common_, own_;
  i64 float_stride_;
  u8 *inputs_, *panel_;
  float *row_, *spare_, *sums_;
  Matrix residual_;
  Picked y_;

  static int panels(const Layout& layout) { return (layout.tiles() + 1) / 2; }

  // A panel takes a tile from each half of the weight. So a gate meets its partner, and a thread reads two streams.
  static void tiles_of(const Kernel& kernel, int panel, int* tiles) {
    tiles[0] = panel;
    tiles[1] = min(panel + panels(kernel.layout), kernel.layout.tiles() - 1);
  }

  static Upcoming first_weights(const Layer& layer, const Team& team, int start, int end) {
    int tiles[2];
    const Layout& layout = layer.kernel->layout;
    tiles_of(*layer.kernel, team.first_task(panels(layout), team.id), tiles);
    const u8* tile = layer.weight + layout.tile_offset(tiles[0]);
    return {tile + start, tile + end, i64(tiles[1] - tiles[0]) * layout.tile_bytes};
  }

  // Rounded rows lie as [strip][span][row in the strip].
  int strip_rows() const { return direct() ? 1 : STRIP; }
  Rounded* rounded(int row) const {
    const int within = direct() ? 0 : row % STRIP;
    return reinterpret_cast<Rounded*>(inputs_) + i64(row - within) * layout_.spans + within;
  }
  float* floats(int row) const { return reinterpret_cast<float*>(inputs_) + row * float_stride_; }

  void prepare(Picked x, int row, Upcoming upcoming) {
    if (row >= rows_) {  // the rest of the last strip is computed and dropped; stale bits could be slow denormals
      if (!kernel_.rounds) __builtin_memset(floats(row), 0, float_stride_ * sizeof(float));
      else for (int span = 0; span < layout_.spans; span++) rounded(row)[span * STRIP] = {};
      return;
    }
    const float* values =
        transform_row(kernel_.prologue, layer_.operands, x[row], layout_.columns, spare_, row_, upcoming);
    const Rounding& rounding = kernel_.prologue.rounding;
    if (!kernel_.rounds) pad_row(layout_, as_rounded(rounding, values, layout_.columns, row_), floats(row));
    else if (rounding.top) round_row(layout_, rounding, values, rounded(row), strip_rows());
    else round_row(layout_, values, rounded(row), strip_rows());
  }

  void multiply_directly(int panel) {
    int tiles[2];
    tiles_of(kernel_, panel, tiles);
    for (int row = 0; row < rows_; row++) {
      const void* input = kernel_.rounds ? static_cast<void*>(rounded(row)) : floats(row);
      kernel_.multiply(layer_.weight, tiles, input, 1, sums_ + row * PANEL);
    }
    finish(panel, 0, rows_);
  }

  void multiply_expanded(int panel, int first_row, int rows) {
    int tiles[2];
    tiles_of(kernel_, panel, tiles);
    __builtin_memset(sums_, 0, round_up(rows, STRIP) * PANEL * sizeof(float));
    const u8* tile = layer_.weight + layout_.tile_offset(tiles[0]);
    const i64 span_bytes = layout_.tile_bytes / layout_.spans + 1;
    for (int first = 0; first < layout_.spans; first += layer_.tiling.chunk_spans) {
      const int spans = min(layer_.tiling.chunk_spans, layout_.spans - first), end = first + spans;
      for (int half = 0; half < 2; half++) kernel_.expand(layer_.weight, tiles[half], first, end, panel_, half);
      Upcoming upcoming = {tile + end * span_bytes - LINE, tile + (end + layer_.tiling.chunk_spans) * span_bytes,
                           i64(tiles[1] - tiles[0]) * layout_.tile_bytes};
      for (int row = 0; row < rows; row += STRIP) {
        const bool half = rows - row <= STRIP / 2;
        float* sums = sums_ + row * PANEL;
        if (end == layout_.spans) fetch_outputs(panel, first_row + row, min(STRIP, rows - row));
        if (kernel_.rounds) {
          const Rounded* x = rounded(first_row + row) + first * STRIP;
          codes_product(layout_.bits, half)(panel_, spans, layout_.quads, x, sums, upcoming);
        } else {
          const float *x = floats(first_row + row) + first * layout_.width(), *w = reinterpret_cast<float*>(panel_);
          const auto product = half ? multiply_floats<STRIP / 2> : multiply_floats<STRIP>;
          product(w, spans * layout_.width(), x, float_stride_, sums, upcoming);
        }
      }
    }
    finish(panel, first_row, rows);
  }

  // A panel touches one line in each of many rows, a pattern that the processor does not foresee.
  void fetch_outputs(int panel, int first_row, int rows) const {
    for (int half = 0; half < (kernel_.gated ? 1 : 2); half++) {
      const int column = (panel + half * panels(layout_)) * TILE;
      for (int row = first_row; row < first_row + rows; row++) {
        __builtin_prefetch(y_[row] + column, 1, 2);
        if (kernel_.residual) __builtin_prefetch(residual_[row] + column, 0, 2);
      }
    }
  }

  // Bias, activation, gate and residual.
  void finish(int panel, int first_row, int rows) const {
    const int second = panels(layout_) * TILE, outputs = kernel_.gated ? second : layout_.rows;
    const Activation activation = kernel_.activation;
    const bool gated = kernel_.gated, residual = kernel_.residual;
    for (int lane = 0; lane < (gated ? TILE : PANEL); lane += LANES) {
      const int column = panel * TILE + lane % TILE + lane / TILE * second, count = outputs - column;
      if (count <= 0) continue;
      const F bias = kernel_.bias ? load_some(layer_.bias + column, count) : F{};
      const F gate_bias = kernel_.bias && gated ? load<F>(layer_.bias + second + column) : F{};
      for (int row = 0; row < rows; row++) {
        F value = activate(activation, load<F>(sums_ + row * PANEL + lane) + bias);
        if (gated) value *= load<F>(sums_ + row * PANEL + TILE + lane) + gate_bias;
        if (residual) value += load_some(residual_[first_row + row] + column, count);
        store_some(y_[first_row + row] + column, value, count);
      }
    }
  }
};

// A row transform's kernel has a layout that gives only its width. `spare` holds that many floats.
inline void transform(const Layer& layer, const float* x, float* spare, float* y) {
  const int width = layer.kernel->layout.columns;
  const Transform& steps = layer.kernel->prologue;
  if (as_rounded(steps.rounding, transform_row(steps, layer.operands, x, width, spare, y), width, y) != y)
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
