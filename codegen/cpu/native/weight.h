// The loops that read a repacked weight. A generated kernel instantiates them for its layout, so that every shift,
// mask, offset and trip count is a constant.
#pragma once
#include "kernel.h"

namespace qc {

template <const Layout& L> struct Weight {
  static constexpr int BUNDLES = L.spans / L.spans_per_bundle;
  static constexpr bool QUANTIZED = L.bits <= 8;
  static constexpr int LOOK_AHEAD = 4096;  // bytes: the processor's own prefetcher does not run far enough ahead

  // A bundle, as the LANES rows of a tile from `lane` on see it.
  struct Bundle {
    const u8 *headers, *codes;
    int lane;

    QC_INLINE Bundle(const u8* tile, u32 bundle, int lane)
        : headers(tile + L.header_offset(bundle)), codes(tile + L.codes_offset(bundle)), lane(lane) {}

    QC_INLINE F scale(int span) const {
      return load_floats<L.type>(headers + span * L.header_bytes + lane * size_of(L.type));
    }

    QC_INLINE F zero(int span) const {
      const u8* zeros = headers + span * L.header_bytes + TILE * size_of(L.type);
      if constexpr (L.zero == Zero::INTEGER) return to_float(load_bytes(zeros + lane));
      else if constexpr (L.zero == Zero::FLOAT) return load_floats<L.type>(zeros + lane * size_of(L.type));
      else return splat(L.table_bytes ? 0.0f : (1 << L.bits) / 2 - (L.bits == 1 ? 0.5f : 0.0f));
    }

    // Four columns' codes, a byte each.
    QC_INLINE U quad(int span, int index) const {
      const int bit = (span * L.quads + index) * L.bits, shift = bit % 8;
      const u8* line = codes + bit / 8 * LINE + 4 * lane;
      const u32 all = 0x01010101u * ((1u << L.bits) - 1), here = all & 0x01010101u * (255u >> shift);
      const U low = load<U>(line) >> shift & here;
      return here == all ? low : low | (load<U>(line + LINE) << (8 - shift) & (all ^ here));
    }

    // A column's weights, short of their scale.
    QC_INLINE F column(int span, int index, int byte, F zero, const float* table) const {
      if constexpr (QUANTIZED) {
        const I code = I(quad(span, index) >> 8 * byte & 255);
        if constexpr (L.table_bytes != 0) return look_up<1 << L.bits>(table, code) - zero;
        else return to_float(code) - zero;
      } else {
        return load_floats<L.type>(codes + ((4 * index + byte) * TILE + lane) * size_of(L.type));
      }
    }
  };

  static QC_INLINE void look_ahead(const u8* tile, u32 bundle) {
    constexpr int BYTES = L.bundle_bytes + L.spans_per_bundle * L.header_bytes;
    const u8* ahead = tile + L.codes_offset(bundle) + LOOK_AHEAD;
    QC_UNROLL for (int offset = 0; offset < BYTES; offset += LINE) __builtin_prefetch(ahead + offset);
  }

  static void multiply_rounded(const u8* weight, const int* tiles, const void* row, int stride, float* sums) {
    F total[PANEL / LANES] = {};
    const Rounded* spans = static_cast<const Rounded*>(row);
    QC_LOOP for (u32 number = 0; number < BUNDLES; number++, spans += L.spans_per_bundle * stride) {
      QC_LOOP for (u32 part = 0; part < PANEL / LANES; part++) {
        const u8* tile = weight + L.tile_offset(tiles[part * LANES / TILE]);
        const Bundle bundle(tile, number, part * LANES % TILE);
        if (bundle.lane == 0) look_ahead(tile, number);
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++) {
          const Rounded& x = spans[span * stride];
          Dot<L.bits> dots[2];  // two chains hide the multiplier's latency
          QC_UNROLL for (int index = 0; index < L.quads; index++) {
            dots[index % 2].add(bundle.quad(span, index), I{} + load<int>(x.codes + 4 * index));
            if ((index / 2 + 1) % Dot<L.bits>::BURST == 0 || index + 2 >= L.quads) dots[index % 2].settle();
          }
          total[part] = add_span(total[part], dots[0].total + dots[1].total, bundle.scale(span), bundle.zero(span), x);
        }
      }
    }
    __builtin_memcpy(sums, total, sizeof total);
  }

  static void expand_codes(const u8* weight, int tile, int first_span, int end_span, void* panel, int half) {
    constexpr int STRIDE = sizeof(Expanded) + L.quads * 2 * LINE;
    u8* out = static_cast<u8*>(panel);
    QC_LOOP for (u32 first = first_span; first < u32(end_span); first += L.spans_per_bundle) {
      QC_LOOP for (int lane = 0; lane < TILE; lane += LANES) {
        const Bundle bundle(weight + L.tile_offset(tile), first / L.spans_per_bundle, lane);
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++) {
          u8* to = out + span * STRIDE + half * LINE + 4 * lane;
          store(to, bundle.scale(span));
          store(to + 2 * LINE, bundle.zero(span));
          QC_UNROLL for (int index = 0; index < L.quads; index++)
            store(to + sizeof(Expanded) + index * 2 * LINE, bundle.quad(span, index));
        }
      }
      out += L.spans_per_bundle * STRIDE;
    }
  }

  // The quads after which the codes' shifts repeat. Unrolling the float loops any further would only slow the build.
  static constexpr int PERIOD = !QUANTIZED || L.bits == 8 ? 1 : L.bits == 4 ? 2 : L.bits % 2 == 0 ? 4 : 8;

  static void multiply_floats(const u8* weight, const int* tiles, const void* row, int, float* sums) {
    const float *table = reinterpret_cast<const float*>(weight), *x = static_cast<const float*>(row);
    F total[PANEL / LANES] = {};
    QC_LOOP for (u32 number = 0; number < BUNDLES; number++, x += L.spans_per_bundle * L.width()) {
      QC_LOOP for (u32 part = 0; part < PANEL / LANES; part++) {
        const u8* tile = weight + L.tile_offset(tiles[part * LANES / TILE]);
        Bundle bundle(tile, number, part * LANES % TILE);
        if (bundle.lane == 0) look_ahead(tile, number);
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++) {
          F dots[4] = {};
          each_column(bundle, span, table, [&](int column, int byte, F w) { dots[byte] += w * x[column]; });
          const F dot = (dots[0] + dots[1]) + (dots[2] + dots[3]);
          total[part] += QUANTIZED ? dot * bundle.scale(span) : dot;
        }
      }
    }
    __builtin_memcpy(sums, total, sizeof total);
  }

  static void expand_floats(const u8* weight, int tile, int first_span, int end_span, void* panel, int half) {
    const float* table = reinterpret_cast<const float*>(weight);
    float* out = static_cast<float*>(panel) + half * TILE;
    QC_LOOP for (u32 first = first_span; first < u32(end_span); first += L.spans_per_bundle) {
      QC_LOOP for (int lane = 0; lane < TILE; lane += LANES) {
        Bundle bundle(weight + L.tile_offset(tile), first / L.spans_per_bundle, lane);
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++) {
          const F scale = QUANTIZED ? bundle.scale(span) : splat(1);
          each_column(bundle, span, table, [&](int column, int, F w) {
            store(out + column * PANEL + lane, w * scale);
          });
        }
      }
      out += L.spans_per_bundle * L.width() * PANEL;
    }
  }

  // Calls `use(column in the bundle, column in its quad, unscaled weights)` for each column of a span.
  template <class Use> static QC_INLINE void each_column(Bundle bundle, int span, const float* table, Use use) {
    F zero = {};
    if constexpr (QUANTIZED) zero = bundle.zero(span);
    QC_LOOP for (int first = 0; first < L.quads; first += PERIOD, bundle.codes += PERIOD * L.bits / 8 * LINE) {
      QC_UNROLL for (int index = 0; index < min(PERIOD, L.quads); index++) {
        if (L.quads % PERIOD != 0 && first + index >= L.quads) break;
        QC_UNROLL for (int byte = 0; byte < 4; byte++)
          use(4 * (span * L.quads + first + index) + byte, byte, bundle.column(span, index, byte, zero, table));
      }
    }
  }
};

}  // namespace qc
