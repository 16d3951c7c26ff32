// The loops that read a repacked weight. A generated kernel instantiates them for its layout, so that every shift,
// mask, offset and trip count is a constant. They do not depend on the number of rows, so kernels may share them.
#pragma once
#include "scales.h"
#include "trellis.h"

namespace qc {

template <const Layout& L> struct Weight {
  static constexpr int BUNDLES = L.spans / L.spans_per_bundle;
  static constexpr int QUADS = L.spans_per_bundle * L.quads;  // in a bundle
  static constexpr int ROW_SUMS = BATCH * PANEL;
  static constexpr bool CODES = !L.is_float(), SCALED = L.header_bytes > 0, OFFSET = L.zero == Zero::OFFSET;
  static constexpr bool TRELLIS = L.coding == Coding::TRELLIS, TABLE = L.coding == Coding::TABLE;

  // Whether the float loops read a table's bytes, which is quicker than looking floats up, and gives the same weights.
  static constexpr bool BYTES = TABLE && L.level_bits && !L.rounds_levels && L.zero == Zero::IMPLIED;

  static QC_INLINE Affine affine(const Header& header, int span) {
    return BYTES ? header.of_integers(L, span) : header.of_levels(L, span);
  }

  // The weights that some codes, a trellis's levels, or a table's BYTES stand for.
  static QC_INLINE F decode(const u8* table, I code, Affine group) {
    const float* levels = reinterpret_cast<const float*>(table);
    const F level = TABLE && !BYTES ? look_up<1 << min(L.bits, 8)>(levels, code) : to_float(code);
    if constexpr (OFFSET) return level * group.scale - group.zero;
    // With a 16-bit scale and a whole zero point, the shorter formula rounds nowhere either.
    else if constexpr (TABLE || L.zero == Zero::FLOAT || L.type == Type::F32) return (level - group.zero) * group.scale;
    else return level * group.scale - group.zero * group.scale;
  }

  // A bundle, as the LANES rows of a tile from `lane` on see it.
  struct Bundle {
    const u8 *table, *codes;
    int lane;
    Header header;
    const u8* before;  // for a trellis: where the lines before `codes` end, and the run that is being read
    TrellisRun run;

    Bundle() = default;
    QC_INLINE Bundle(const u8* weight, const u8* tile, u32 bundle, int lane)
        : table(weight), codes(tile + L.codes_offset(bundle)), lane(lane), header(L, tile, bundle, lane),
          before(lines_before(L, tile, bundle)) {}

    QC_INLINE void skip(int quads) { before = codes += quads * L.bits / 8 * LINE; }

    // Four columns' codes, a byte each. A trellis gives their levels, and its quads must be read in order.
    QC_INLINE U quad(int span, int index) {
      const u32 bit = (span * L.quads + index) * L.bits;
      const u8* line = codes + bit / 8 * LINE;
      if constexpr (!TRELLIS) return read_quad(line + 4 * lane, bit % 8, L.bits);
      if (index % RUN == 0) run = TrellisRun(L, table, line, index ? line : before, lane);
      return run.levels(index % RUN);
    }

    // If a quad is the first to reach the line in which it ends, loads that for these rows and the next LANES.
    QC_INLINE void load_pair(int span, int index) const {
      const int bit = (span * L.quads + index) * L.bits, line = (bit + L.bits - 1) / 8;
      if (!TRELLIS && 8 * line >= bit) load_together<U>(codes + line * LINE + 4 * lane);
    }

    // Four columns' levels, as unsigned bytes, each XOR `flip`.
    QC_INLINE U integers(int span, int index, u32 flip = 0) {
      const U codes = quad(span, index);
      return TABLE ? look_up_bytes(load<U>(table + LINE) ^ flip * ONES, codes) : codes ^ flip * ONES;
    }

    // Four times `integers`, for 2-bit codes that lie just above those of an even quad, and so share their shift.
    QC_INLINE U lifted(int span, int index) const {
      const u32 bit = (span * L.quads + index - 1) * L.bits;
      return load<U>(codes + bit / 8 * LINE + 4 * lane) >> bit % 8 & 0x0c0c0c0c;
    }

    // The weights of a column of the bundle, given its quad.
    QC_INLINE F column(U quad, int index, Affine group) const {
      const u8* floats = codes + (index * TILE + lane) * (L.bits / 8);
      if constexpr (CODES) return decode(table, I(quad >> index % 4 * 8 & 255), group);
      else if constexpr (L.coding == Coding::FP8) return load_fp8(floats) * (group.scale * FP8_UNIT);
      else return load_floats<L.type>(floats);
    }
  };

  static QC_INLINE const u8* tile_of(const u8* weight, Tiles panel, int half) {
    return weight + L.tile_offset(half ? panel.second : panel.first);
  }

  // Asks for as many lines as some quads of a bundle take. Requests that are spread out hold the arithmetic up less.
  static QC_INLINE void look_ahead(const Bundle& bundle, int first, int quads, i64 lead) {
    if constexpr (LOOK_AHEAD == 0) return;
    constexpr int LINES = ceil_div(L.bundle_bytes + L.spans_per_bundle * L.header_bytes, LINE);
    constexpr int DISTANCE = TRELLIS ? max(LOOK_AHEAD, 2048) : LOOK_AHEAD;  // a busy core hides less of a wait
    QC_UNROLL for (int line = first * LINES / QUADS; line < (first + quads) * LINES / QUADS; line++)
      __builtin_prefetch(bundle.codes + lead + DISTANCE + line * LINE);
  }

  static QC_INLINE void clear(float* sums) {
    QC_UNROLL for (int lane = 0; lane < PANEL; lane += LANES) store(sums + lane, F{});
  }

  template <bool Guarded>
  static void multiply_rounded(const u8* weight, Tiles panel, u8* rows, int count, float* sums, Lead lead) {
    for (int some; count; count -= some, rows += some * L.spans * L.rounded_bytes(Guarded), sums += some * ROW_SUMS) {
      some = count == 1 ? 1 : min(count, count == 2 ? 2 : FEW);
      if (some == 1) multiply_rows<Guarded, 1>(weight, panel, rows, sums, lead);
      else if (some == 2) multiply_rows<Guarded, 2>(weight, panel, rows, sums, lead);
      else multiply_rows<Guarded, FEW>(weight, panel, rows, sums, lead);
    }
  }

  // Whether one row sums the odd quads of 2-bit codes apart, and four times as large, which saves their shifts.
  static constexpr bool lifts(int rows) {
    return rows == 1 && !HAS_DOT && L.bits == 2 && L.coding == Coding::PLAIN && L.quads % 2 == 0;
  }

  // The vectors of a panel whose sums with so many rows are in registers together.
  static constexpr int parts_for(int rows) {
    if (lifts(rows) && PANEL == 4 * LANES) return 4;
    if (!HAS_DOT || 4 * rows > DOTS) return 2;
    return min(PANEL / LANES, rows == 1 && DOTS >= 16 && !TRELLIS ? 8 : 4);
  }

  // Whether a sum starts at what it owes to its zero point. That takes ARM fewer instructions, and is exact either way.
  static constexpr bool PREPAID = QUADS_AT_ONCE > 1 && L.has_whole_zeros();

  // Each code is unpacked once for all the rows.
  template <bool Guarded, int Rows>
  __attribute__((noinline)) static void multiply_rows(const u8* weight, Tiles panel, u8* rows, float* sums, Lead lead) {
    constexpr int PARTS = parts_for(Rows);
    constexpr bool HOLDS = Rows == 1 && PARTS * LANES == PANEL;  // the whole panel's sums in registers
    constexpr Term TERM = PREPAID ? Term::NONE : L.term(Guarded);
    RoundedSpans spans = {rows, L.rounded_bytes(Guarded)};
    const u8* const both[] = {tile_of(weight, panel, 0), tile_of(weight, panel, 1)};
    F held[PARTS] = {};
    if constexpr (!HOLDS) QC_UNROLL for (int row = 0; row < Rows; row++) clear(sums + row * ROW_SUMS);
    QC_LOOP for (u32 number = 0; number < BUNDLES; number++, spans = spans.from(L.spans_per_bundle)) {
      lead.shrink(L.spans_per_bundle);
      QC_LOOP for (u32 first = 0; first < PANEL; first += PARTS * LANES) {  // neighbours, so that a line is read once
        const int lane = PARTS * LANES < TILE ? first % TILE : 0;  // Clang does not see for itself when this is 0
        Bundle bundles[PARTS];
        QC_UNROLL for (int part = 0; part < PARTS; part++)
          bundles[part] = {weight, both[part * LANES < TILE ? first / TILE : 1], number, (lane + part * LANES) % TILE};
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++) {
          I dots[Rows][PARTS];
          multiply_span<Guarded>(bundles, span, spans, lead.bytes, dots);
          Affine groups[PARTS];
          QC_UNROLL for (int part = 0; part < PARTS; part++)
            groups[part] = bundles[part].header.of_integers(L, span, L.origin(Guarded));
          QC_UNROLL for (int part = 0; part < PARTS; part++) {
            QC_UNROLL for (int row = 0; row < Rows; row++) {
              const Rounded& x = spans[row * L.spans + span];
              const auto [scale, zero] = groups[part];
              const F share = less_zero<TERM>(to_float(dots[row][part]), zero, x);
              float* sum = sums + row * ROW_SUMS + first + part * LANES;
              if constexpr (HOLDS) held[part] = add_span<TERM>(held[part], share, scale, zero, x);
              else store(sum, add_span<TERM>(load<F>(sum), share, scale, zero, x));
            }
          }
        }
      }
    }
    if constexpr (HOLDS) QC_UNROLL for (int part = 0; part < PARTS; part++) store(sums + part * LANES, held[part]);
  }

  // The integer products of one span of each bundle with each row.
  template <bool Guarded, int Rows, int Parts>
  static QC_INLINE void multiply_span(Bundle (&bundles)[Parts], int span, RoundedSpans spans, i64 lead,
                                      I (&out)[Rows][Parts]) {
    constexpr bool LIFTS = lifts(Rows);
    constexpr int CHAINS = LIFTS || (HAS_DOT && Rows * Parts == 2) ? 2 : 1;  // two hide a dot instruction's latency
    using Sum = Dot<L.dot_bits(Guarded)>;
    Sum dots[Rows][Parts][CHAINS];
    QC_UNROLL for (int part = 0; part < Parts * PREPAID; part++) {
      const I zeros = bundles[part].header.whole_zeros(L, span) - L.flip();
      QC_UNROLL for (int row = 0; row < Rows; row++)
        dots[row][part][0].total = zeros * -int(spans[row * L.spans + span].sum);
    }
    QC_UNROLL for (int index = 0; index < L.quads; index += QUADS_AT_ONCE) {
      const bool is_last = index + CHAINS * QUADS_AT_ONCE >= L.quads;  // of its chain
      QC_UNROLL for (int pair = 0; pair < Parts; pair += 2) {
        U codes[2][QUADS_AT_ONCE] = {};
        QC_UNROLL for (int i = 0; i < QUADS_AT_ONCE; i++) {
          const int quad = index + i;
          if (quad >= L.quads) continue;
          bundles[pair].load_pair(span, quad);
          QC_UNROLL for (int side = 0; side < 2; side++) {
            Bundle& bundle = bundles[pair + side];
            constexpr int EVERY = TRELLIS ? 2 : 1;  // a step's two quads share work, but under Clang not across a prefetch
            if (bundle.lane == 0 && quad % EVERY == 0) look_ahead(bundle, span * L.quads + quad, EVERY, lead);
            codes[side][i] = LIFTS && quad % 2 ? bundle.lifted(span, quad) : bundle.integers(span, quad, L.flip());
          }
        }
        QC_UNROLL for (int row = 0; row < Rows; row++) {
          const Rounded& x = spans[row * L.spans + span];
          QC_UNROLL for (int side = 0; side < 2; side++) {
            Sum& dot = dots[row][pair + side][index % CHAINS];
            if constexpr (L.centre(Guarded) != 0)
              if (index % CENTRED_QUADS == 0) dot.start(x.starts(L.quads, index));
            add_quads(dot, codes[side], x.codes + 4 * index);
            if (!LIFTS && (is_last || (index / CHAINS + QUADS_AT_ONCE) % Sum::BURST == 0)) dot.settle();
          }
        }
      }
    }
    QC_UNROLL for (int row = 0; row < Rows; row++) {
      QC_UNROLL for (int part = 0; part < Parts; part++) {
        if constexpr (LIFTS) dots[row][part][0].low += dots[row][part][1].low >> 2, dots[row][part][0].settle();
        out[row][part] = dots[row][part][0].total;
        if constexpr (CHAINS == 2 && !LIFTS) out[row][part] += dots[row][part][1].total;
      }
    }
  }

  // The codes of an outlier's column, or a trellis's levels, in each lane's lowest bits.
  static QC_INLINE U codes_of(const Outlier& outlier, const u8* weight, const u8* tile, int lane) {
    if constexpr (TRELLIS) {
      const u32 quad = outlier.place % SPAN / 4;
      return run_of(L, weight, tile, outlier.place / SPAN, quad, lane).levels(quad % RUN) >> outlier.place % 4 * 8;
    }
    const u8* line = tile + outlier.line + 4 * lane;
    const U low = load<U>(line) >> outlier.shift;
    if constexpr (8 % L.bits == 0) return low;
    const u32 bit = outlier.shift % 8;  // whether a code runs on into the next line is too hard to predict for a branch
    return (low & 255u >> bit) | load<U>(line + (bit + L.bits > 8) * LINE) >> (outlier.shift - bit) << (8 - bit);
  }

  static void add_outliers(const u8* weight, Tiles panel, const Outlier* x, const Outlier* end, int first_row,
                           float* sums) {
    constexpr u32 MASK = (1 << (TRELLIS ? L.level_bits : L.bits)) - 1;
    const u8* const both[] = {tile_of(weight, panel, 0), tile_of(weight, panel, 1)};
    while (x < end) {  // successive outliers of one span share its header
      const u32 span = x->place / SPAN;
      Affine groups[PANEL / LANES];
      QC_UNROLL for (int lane = 0; lane < PANEL; lane += LANES) {
        const Header header(L, both[lane / TILE], span / L.spans_per_bundle, lane % TILE);
        groups[lane / LANES] = affine(header, span % L.spans_per_bundle);
      }
      do {
        const Outlier outlier = *x;
        float* row = sums + (outlier.row - first_row) * PANEL;
        QC_UNROLL for (int lane = 0; lane < PANEL; lane += LANES) {
          U codes = codes_of(outlier, weight, both[lane / TILE], lane % TILE) & MASK;
          if constexpr (BYTES) codes = look_up_bytes(load<U>(weight + LINE), codes) & 255;
          store(row + lane, load<F>(row + lane) + decode(weight, I(codes), groups[lane / LANES]) * outlier.value);
        }
      } while (++x < end && x->place / SPAN == span);
    }
  }

  template <bool Guarded>
  static void expand_codes(const u8* weight, int tile, int first_span, int end_span, void* panel, int half) {
    constexpr int STRIDE = sizeof(Expanded) + L.quads * 2 * LINE;
    u8* out = static_cast<u8*>(panel);
    QC_LOOP for (u32 first = first_span; first < u32(end_span); first += L.spans_per_bundle) {
      QC_LOOP for (int lane = 0; lane < TILE; lane += LANES) {
        Bundle bundle(weight, weight + L.tile_offset(tile), first / L.spans_per_bundle, lane);
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++) {
          u8* to = out + span * STRIDE + half * LINE + 4 * lane;
          const Affine group = bundle.header.of_integers(L, span, L.origin(Guarded));
          store(to, group.scale), store(to + 2 * LINE, group.zero);
          constexpr int STEP = multiplies_blocks(L.quads) ? 2 : 1;
          QC_UNROLL for (int index = 0; index < L.quads; index += STEP) {
            U quads[STEP];
            QC_UNROLL for (int i = 0; i < STEP; i++) quads[i] = bundle.integers(span, index + i, L.flip());
            if constexpr (STEP == 2) Dot<L.bits>::to_blocks(quads);
            QC_UNROLL for (int i = 0; i < STEP; i++) store(to + sizeof(Expanded) + (index + i) * 2 * LINE, quads[i]);
          }
        }
      }
      out += L.spans_per_bundle * STRIDE;
    }
  }

  // The quads after which the codes' shifts repeat. Unrolling the float loops any further would only slow the build.
  static constexpr int PERIOD =
      TRELLIS ? RUN : L.bits >= 8 ? 1 : L.bits == 4 ? 2 : L.bits % 2 == 0 ? 4 : 8;

  // Each sum takes its columns in order, as in gemm.h. So a row has the same bits however many rows are run with it.
  static void multiply_floats(const u8* weight, Tiles panel, const float* x, float* sums) {
    // These parts' sums are in registers together, to hide the latency. Decoding a trellis hides some of it.
    constexpr int PARTS = min(PANEL / LANES, TRELLIS ? max(TILE / LANES, 2) : 4);
    const u8* const both[] = {tile_of(weight, panel, 0), tile_of(weight, panel, 1)};
    QC_LOOP for (int first = 0; first < PANEL; first += PARTS * LANES) {
      F dots[PARTS] = {};
      const float* row = x;
      QC_LOOP for (u32 number = 0; number < BUNDLES; number++, row += L.spans_per_bundle * L.width()) {
        const auto bundle_of = [&](int part) __attribute__((always_inline)) {
          return Bundle(weight, both[(first + part * LANES) / TILE], number, part * LANES % TILE);
        };
        QC_UNROLL for (int part = 0; part < PARTS; part += ceil_div(TILE, LANES)) look_ahead(bundle_of(part), 0, QUADS, 0);
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++)
          each_column<PARTS>(bundle_of, span, [&](int column, int part, F w) QC_LAMBDA {
            pin(dots[part] += w * row[column]);  // or GCC spills the sums, and not the scales
          });
      }
      QC_UNROLL for (int part = 0; part < PARTS; part++) store(sums + first + part * LANES, dots[part]);
    }
  }

  static void expand_floats(const u8* weight, int tile, int first_span, int end_span, void* panel, int half) {
    float* out = static_cast<float*>(panel) + half * TILE;
    QC_LOOP for (u32 first = first_span; first < u32(end_span); first += L.spans_per_bundle) {
      QC_LOOP for (int lane = 0; lane < TILE; lane += LANES) {
        const Bundle bundle(weight, weight + L.tile_offset(tile), first / L.spans_per_bundle, lane);
        const auto bundle_of = [&](int) { return bundle; };
        QC_UNROLL for (int span = 0; span < L.spans_per_bundle; span++)
          each_column<1>(bundle_of, span, [&](int column, int, F w) { store(out + column * PANEL + lane, w); });
      }
      out += L.spans_per_bundle * L.width() * PANEL;
    }
  }

  // Calls `use(column in the bundle, part, weights)` for each column of a span, and each of `bundle_of(part)`.
  template <int Parts, class BundleOf, class Use>
  static QC_INLINE void each_column(BundleOf bundle_of, int span, Use use) {
    constexpr int UNROLLED = min(PERIOD, L.quads);
    Bundle bundles[Parts];
    Affine groups[Parts] = {};
    QC_UNROLL for (int part = 0; part < Parts; part++) {
      bundles[part] = bundle_of(part);
      if constexpr (SCALED) groups[part] = affine(bundles[part].header, span);
    }
    QC_LOOP for (int first = 0; first < L.quads; first += PERIOD) {
      QC_UNROLL for (int index = 0; index < UNROLLED; index++) {
        if (L.quads % PERIOD != 0 && first + index >= L.quads) break;
        U quads[Parts] = {};
        if constexpr (CODES)
          QC_UNROLL for (int part = 0; part < Parts; part++)
            quads[part] = BYTES ? bundles[part].integers(span, index) : bundles[part].quad(span, index);
        QC_UNROLL for (int byte = 0; byte < 4; byte++) {
          QC_UNROLL for (int part = 0; part < Parts; part++) {
            const F w = bundles[part].column(quads[part], 4 * (span * L.quads + index) + byte, groups[part]);
            use(4 * (span * L.quads + first + index) + byte, part, w);
          }
        }
      }
      QC_UNROLL for (int part = 0; part < Parts; part++) bundles[part].skip(PERIOD);
    }
  }
};

}  // namespace qc
