// Measures a repacked weight, for guard.h: each tile's gains, and the profile.
#pragma once
#include "parts.h"
#include "scales.h"
#include "trellis.h"

namespace qc {

class TileMeter {
 public:
  TileMeter(const Layout& layout, u8* weight, int tile)
      : layout_(layout), weight_(weight), tile_(weight + layout.tile_offset(tile)),
        gains_(weight + layout.gains_offset(tile)) {}

  // Stores the tile's gains. `squares` gets the sum of its squared weights in each span.
  void measure(float* squares) const {
    __builtin_memset(squares, 0, layout_.spans * sizeof(float));
    const float columns = float(layout_.columns);
    F drift = {};
    for (int lane = 0; lane < TILE; lane += LANES) {
      if (!PLAIN && layout_.rounds_levels) centre_levels(lane, squares);
      F row_sums = {};
      for (int span = 0; span < layout_.spans; span++) {
        const Affine group = header(span, lane).of_integers(layout_, span % layout_.spans_per_bundle);
        const F zero = layout_.zero == Zero::OFFSET ? F{} : group.zero, offset = group.zero - zero;
        F sum = {}, squared = {};
        each_column(span, lane, !PLAIN && layout_.coding == Coding::TABLE, [&](I level) {
          const F weight = (to_float(level) - zero) * group.scale - offset;
          sum += weight, squared += weight * weight;
        });
        row_sums += sum, squares[span] += sum_lanes(squared)[0];
      }
      drift += (row_sums / columns) * (row_sums / columns);
    }
    float all_squares = 0;
    for (int span = 0; span < layout_.spans; span++) all_squares += squares[span];
    store(gains_, TileGains{all_squares / columns, sum_lanes(drift)[0]});
  }

 private:
  const Layout& layout_;
  u8 *weight_, *tile_, *gains_;

  Header header(int span, int lane) const { return {layout_, tile_, u32(span / layout_.spans_per_bundle), lane}; }

  // The errors of a table's bytes would add up along a row where the activations have a mean. So each row gets the zero
  // point that cancels its mean error. What is left counts as weights that would pass as much error on: a rounded
  // activation is about TYPICAL steps large, and its own error has a mean square of a twelfth of a step's.
  void centre_levels(int lane, float* squares) const {
    constexpr float TYPICAL = HAS_DOT ? 48 : 28;
    float errors[16];  // in units
    for (int code = 0; code < 16; code++)
      errors[code] = load<float>(weight_ + 4 * code) / layout_.level_unit + layout_.level_zero - weight_[LINE + code];
    // Calls `use(span, squared scale, sum, sum of squares)` with the errors of each span, less `mean`.
    const auto each_span = [&](F mean, auto use) {
      for (int span = 0; span < layout_.spans; span++) {
        const F scale = header(span, lane).of_integers(layout_, span % layout_.spans_per_bundle).scale;
        F sum = {}, squared = {};
        each_column(span, lane, false, [&](I code) {
          const F error = look_up<16>(errors, code) - mean;
          sum += error, squared += error * error;
        });
        use(span, scale * scale, sum, squared);
      }
    };
    F total = {}, count = splat(1e-37f);
    each_span(F{}, [&](int span, F share, F sum, F) {
      total += share * sum, count += share * float(layout_.columns_in(span));
    });
    store(tile_ + 4 * lane, layout_.level_zero - total / count);
    each_span(total / count, [&](int span, F share, F, F squared) {
      squares[span] += 12 * TYPICAL * TYPICAL * sum_lanes(share * squared)[0];
    });
  }

  // Calls `body` with each column of a span: its codes, or a trellis's levels, or the table's bytes if it `looks_up`.
  template <class Body> QC_INLINE void each_column(int span, int lane, bool looks_up, Body body) const {
    const bool is_trellis = !PLAIN && layout_.coding == Coding::TRELLIS;
    const u8* codes = tile_ + layout_.codes_offset(span / layout_.spans_per_bundle) + 4 * lane;
    const int count = layout_.columns_in(span), bits = layout_.bits;
    TrellisRun run = {};
    for (int column = 0, bit = span % layout_.spans_per_bundle * layout_.quads * bits; column < count; bit += bits) {
      if (is_trellis && column % (4 * RUN) == 0) run = run_of(layout_, weight_, tile_, span, column / 4, lane);
      U quad = is_trellis ? run.levels(column / 4 % RUN) : read_quad(codes + bit / 8 * LINE, bit % 8, bits);
      if (looks_up) quad = look_up_bytes(load<U>(weight_ + LINE), quad);
      for (const int end = min(count, column + 4); column < end; column++, quad >>= 8) body(I(quad & 255));
    }
  }
};

// Stores a weight's profile, from the `squares` [tile][span] that `TileMeter::measure` gave. It overwrites them.
inline void store_profile(const Layout& layout, float* squares, u8* weight) {
  for (i64 tile = 1; tile < layout.tiles(); tile++)
    for (int span = 0; span < layout.spans; span++) squares[span] += squares[tile * layout.spans + span];
  float mean = 0;
  for (int span = 0; span < layout.spans; span++) mean += squares[span] / float(layout.columns);
  for (int span = 0; span < layout.spans; span++) {
    const float share = squares[span] > 0 ? squares[span] / float(layout.columns_in(span)) / mean : 0;
    store(weight + layout.profile_offset() + span * sizeof(float), share);
  }
}

}  // namespace qc
