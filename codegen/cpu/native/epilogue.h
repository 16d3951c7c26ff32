// From a panel's sums to the layer's outputs: bias, activation, gate and residual. A generated kernel instantiates it.
#pragma once
#include "functions.h"

namespace qc {

template <const Layout& L, const Epilogue& E> struct Outputs {
  static constexpr int SECOND = L.panels() * TILE;  // the first row of the weight's second half
  static constexpr int WIDTH = E.gated ? SECOND : L.rows;

  static void finish(const float* bias, const Matrix& residual, const Picked& y, const Sums& sums) {
    const Sums all = sums;  // a copy, which no store can change
    QC_LOOP for (int half = 0; half < (E.gated ? 1 : 2); half++) {
      QC_LOOP for (int index = 0; index < all.panels; index++) {
        const int column = (all.panel + index) * TILE + half * SECOND;
        const float* tile = all.data + index * PANEL + half * TILE;
        if (column + TILE <= WIDTH) finish_tile<TILE>(bias, column, residual, y, all.row, all.rows, tile);
        else if (column < WIDTH) finish_tile<WIDTH % TILE>(bias, column, residual, y, all.row, all.rows, tile);
      }
    }
  }

  template <int Count>
  static QC_INLINE void finish_tile(const float* bias, int column, Matrix residual, Picked y, int first_row, int rows,
                                    const float* sums) {
    QC_LOOP for (int row = first_row; row < first_row + rows; row++, sums += PANEL) {
      float* out = y[row] + column;
      QC_LOOP for (int lane = 0; lane < Count; lane += LANES) {
        const int count = Count == TILE ? LANES : Count - lane;
        F value = load<F>(sums + lane);
        if (E.bias) value += load_some(bias + column + lane, count);
        if (E.residual_first) value += load_some(residual[row] + column + lane, count);
        if (E.activation != Activation::NONE) value = activate(E.activation, value);
        if (E.gated && E.bias) value *= load<F>(sums + TILE + lane) + load<F>(bias + SECOND + column + lane);
        else if (E.gated) value *= load<F>(sums + TILE + lane);
        if (E.residual && !E.residual_first) value += load_some(residual[row] + column + lane, count);
        store_some(out + lane, value, count);
      }
    }
  }
};

}  // namespace qc
