// The input of a convolution. Each row is gathered as it is needed, so the patches are never all in memory.
#pragma once
#include "guard.h"
#include "team.h"

namespace qc {

// A batch of pictures [batch][depth][height][width][channels], with a row for each patch.
//
// Where patches overlap, each pixel is rounded once, and a row is put together from the spans of its pixels.
class Pictures {
 public:
  Pictures(const Kernel& kernel, const float* data, i64 batch, const i64* sizes)
      : layout_(kernel.layout), patches_(kernel.patches), data_(data), pixels_(batch), rows_(batch) {
    i64 taps = 1, skipped = 1;
    for (int axis = 0; axis < 3; axis++) {
      pixels_ *= sizes_[axis] = sizes[axis], rows_ *= positions_[axis] = patches_.positions(axis, sizes[axis]);
      taps *= patches_.kernel[axis], skipped *= patches_.stride[axis];
    }
    const Transform& prologue = kernel.prologue;
    const bool is_plain = kernel.add_outliers && prologue.norm == Norm::NONE && !prologue.hadamard && !prologue.permute;
    const int width = layout_.width();
    const bool is_aligned = patches_.channels % width == 0 && layout_.group_size % width == 0;
    spans_ = is_plain && is_aligned && taps > skipped ? patches_.channels / width : 0;
  }

  i64 rows() const { return rows_; }
  bool rounds_pixels() const { return spans_; }
  i64 rounded_bytes() const { return pixels_ * spans_ * sizeof(PixelSpan); }

  // Copies patch number `row` to `out`, and returns that.
  const float* gather(i64 row, float* out) const {
    const int channels = patches_.channels;
    each_tap(row, [&](int tap, i64 pixel) {
      if (pixel < 0) __builtin_memset(out + tap * channels, 0, channels * sizeof(float));
      else __builtin_memcpy(out + tap * channels, data_ + pixel * channels, channels * sizeof(float));
    });
    return out;
  }

  // Rounds all pixels into `memory`, which has `rounded_bytes`. Each thread calls this on its own copy.
  void round_pixels(Team& team, u8* memory) {
    rounded_ = reinterpret_cast<PixelSpan*>(memory);
    const int width = layout_.width();
    team.split(pixels_, [&](i64 pixel) {
      const float* x = data_ + pixel * patches_.channels;
      Upcoming none = {};
      const float limit = outlier_limit(x, patches_.channels, Guard::of(layout_).outlier, none);
      for (PixelSpan *to = rounded_ + pixel * spans_, *end = to + spans_; to < end; to++, x += width) {
        const SpanError error = width > 32   ? round_span<span_vectors(16)>(layout_, x, width, limit, to->rounded)
                                : width > 16 ? round_span<span_vectors(8)>(layout_, x, width, limit, to->rounded)
                                             : round_span<span_vectors(4)>(layout_, x, width, limit, to->rounded);
        to->noise = sum_lanes(error.noise(1.0f))[0], to->drift = sum_lanes(error.drift)[0];
        to->outliers = error.outliers;
      }
    });
    team.barrier();
  }

  // What `RowRounder::round` does, for patch number `row`, from the rounded pixels.
  RowError gather_rounded(i64 row, RowRounder& rounder, RoundedSpans out) const {
    constexpr int HALF = sizeof(Rounded) - SPAN / 2;  // the commonest sizes are copied without a call
    float noise = 0, drift = 0;
    const int spans = spans_, width = layout_.width(), bytes = layout_.rounded_bytes(true);
    each_tap(row, [&](int tap, i64 pixel) __attribute__((always_inline)) {
      const PixelSpan* from = pixel < 0 ? &PADDING : rounded_ + pixel * spans;
      for (int index = 0, span = tap * spans; index < spans; index++, span++, from += pixel >= 0) {
        if (bytes == sizeof(Rounded)) out[span] = from->rounded;
        else if (bytes == HALF) __builtin_memcpy(&out[span], &from->rounded, HALF);
        else __builtin_memcpy(&out[span], &from->rounded, bytes);
        noise += from->noise * rounder.profile(span), drift += from->drift;
        if (from->outliers) rounder.list(data_ + (pixel * spans + index) * width, span, from->outliers);
      }
    });
    for (int span = layout_.columns / width; span < layout_.spans; span++) __builtin_memset(&out[span], 0, bytes);
    return RowRounder::error(noise, drift);
  }

 private:
  struct PixelSpan {
    Rounded rounded;
    float noise, drift;
    u64 outliers;
  };
  static constexpr PixelSpan PADDING = {};

  const Layout& layout_;
  const Patches& patches_;
  const float* data_;
  i64 pixels_, rows_, sizes_[3], positions_[3];
  int spans_;  // of a rounded pixel, or 0 if whole patches are rounded
  PixelSpan* rounded_ = nullptr;

  // Calls `visit(tap, pixel)` for each tap of a patch, in order. The pixel is -1 in the padding.
  template <class Visit> QC_INLINE void each_tap(i64 row, Visit visit) const {
    const Patches& p = patches_;
    i64 corner[3];
    for (int axis = 3; axis--; row /= positions_[axis])
      corner[axis] = row % positions_[axis] * p.stride[axis] - p.before[axis];
    // From the number of a picture, a plane or a line to that of a plane, a line or a pixel in it.
    const auto within = [&](i64 outer, int axis, i64 tap) {
      const i64 at = corner[axis] + tap * p.dilation[axis];
      return outer < 0 || at < 0 || at >= sizes_[axis] ? -1 : outer * sizes_[axis] + at;
    };
    for (int i = 0, tap = 0; i < p.kernel[0]; i++) {
      for (int j = 0; j < p.kernel[1]; j++) {
        const i64 line = within(within(row, 0, i), 1, j);
        for (int k = 0; k < p.kernel[2]; k++) visit(tap++, within(line, 2, k));
      }
    }
  }
};

}  // namespace qc
