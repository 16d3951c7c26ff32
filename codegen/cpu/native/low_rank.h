// An adapter beside a linear: sums += up (gains * (down x) + offsets). ../low_rank.py lays it out.
//
// No sum's order depends on the number of rows or of threads.
#pragma once
#include "functions.h"

namespace qc {

constexpr int SLICES = 8;  // of a row, whose products with `down` are separate tasks

struct LowRank {
  // `down` is [block of TILE ranks][chunk of TILE columns]: a scale for each column, then [column][rank].
  // `up` is [tile]: the first rank that it uses and their count, a scale for each output, then [rank][output].
  const u8 *down, *up;
  const float* affine;  // the gains, then the offsets
  int blocks, chunks, chunk_bytes, tile_bytes;

  static constexpr int SCALES = TILE * 2, RANGE = 2 * sizeof(int), PARTS = TILE / LANES;

  explicit operator bool() const { return down; }
  int ranks() const { return blocks * TILE; }
  int tasks() const { return blocks * SLICES; }

  // Tasks [first, end) of a row of `width` values. Each gives TILE of the `partials`.
  void shrink(const float* x, int width, int first, int end, float* partials) const {
    for (int task = first; task < end; task++) {
      if (is_int8()) run_task<signed char>(x, width, task, partials + task * TILE);
      else run_task<float>(x, width, task, partials + task * TILE);
    }
  }

  // From all of a row's partials to its `ranks()` values.
  void total(const float* partials, float* shrunk) const {
    for (int rank = 0; rank < ranks(); rank += LANES) {
      const float* from = partials + rank / TILE * SLICES * TILE + rank % TILE;
      F sum = {};
      QC_UNROLL for (int slice = 0; slice < SLICES; slice++) sum += load<F>(from + slice * TILE);
      store(shrunk + rank, sum * load<F>(affine + rank) + load<F>(affine + ranks() + rank));
    }
  }

  // Adds to one tile's sums, which are PANEL apart for successive rows.
  void expand(int tile, const float* shrunk, int rows, float* sums) const {
    if (is_int8()) add_tile<signed char>(up + i64(tile) * tile_bytes, shrunk, rows, sums);
    else add_tile<float>(up + i64(tile) * tile_bytes, shrunk, rows, sums);
  }

  void fetch_tasks(int first, int end) const { fetch(chunk_of(first), min(chunk_of(end), chunk_of(first) + AHEAD)); }
  void fetch_tile(int tile) const { fetch(up + i64(tile) * tile_bytes, up + i64(tile + 1) * tile_bytes); }

 private:
  static constexpr int AHEAD = 4096;  // bytes

  bool is_int8() const { return chunk_bytes == SCALES + TILE * TILE; }
  int first_chunk(int slice) const { return slice * chunks / SLICES; }
  const u8* chunk_of(int task) const {
    return down + (i64(task / SLICES) * chunks + first_chunk(task % SLICES)) * chunk_bytes;
  }

  static QC_INLINE void fetch(const u8* from, const u8* end) {
    for (; from < end; from += LINE) __builtin_prefetch(from);
  }

  template <class Code> static QC_INLINE F widened(const u8* from) {
    if constexpr (sizeof(Code) == sizeof(float)) {
      return load<F>(from);
    } else {
#ifdef QC_PORTABLE
      typedef signed char Codes __attribute__((vector_size(LANES)));
      return to_float(__builtin_convertvector(load<Codes>(from), I));
#else
      I wide;
      asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const u8(*)[LANES]>(from)));
      return to_float(wide);
#endif
    }
  }

  // Lines of TILE codes, each times one number. Four sums take turns, which hides the latency of adding.
  template <class Code> struct Sum {
    F turns[4][PARTS] = {};

    QC_INLINE void add_four(const u8* lines, const float* x) {
      QC_UNROLL for (int turn = 0; turn < 4; turn++)
        QC_UNROLL for (int part = 0; part < PARTS; part++)
          turns[turn][part] += widened<Code>(lines + (turn * TILE + part * LANES) * sizeof(Code)) * x[turn];
    }
    QC_INLINE F of(int part) const { return (turns[0][part] + turns[1][part]) + (turns[2][part] + turns[3][part]); }
  };

  template <class Code> void run_task(const float* x, int width, int task, float* partial) const {
    constexpr int LINE_BYTES = TILE * sizeof(Code), BYTES = SCALES + TILE * LINE_BYTES;
    const int slice = task % SLICES, end = first_chunk(slice + 1) * TILE;
    const u8* chunk = chunk_of(task);
    Sum<Code> sum;
    QC_LOOP for (int column = first_chunk(slice) * TILE; column < end; column += TILE, chunk += BYTES) {
      float scaled[TILE];
      QC_UNROLL for (int i = 0; i < TILE; i += LANES)
        store(scaled + i, load_some(x + column + i, width - column - i) * load_floats<Type::BF16>(chunk + 2 * i));
      asm volatile("" : "+m"(scaled));  // so that each is broadcast by a load, and not by a shuffle
      QC_UNROLL for (int offset = 0; offset < BYTES; offset += LINE) __builtin_prefetch(chunk + AHEAD + offset);
      QC_UNROLL for (int i = 0; i < TILE; i += 4) sum.add_four(chunk + SCALES + i * LINE_BYTES, scaled + i);
    }
    QC_UNROLL for (int part = 0; part < PARTS; part++) store(partial + part * LANES, sum.of(part));
  }

  template <class Code> void add_tile(const u8* tile, const float* shrunk, int rows, float* sums) const {
    const int first = load<int>(tile), count = load<int>(tile + sizeof(int));  // multiples of 4
    QC_LOOP for (int row = 0; count && row < rows; row++, shrunk += ranks(), sums += PANEL) {
      Sum<Code> sum;
      QC_LOOP for (int i = 0; i < count; i += 4)
        sum.add_four(tile + RANGE + SCALES + i * TILE * sizeof(Code), shrunk + first + i);
      QC_UNROLL for (int part = 0; part < PARTS; part++) {
        const F scales = load_floats<Type::BF16>(tile + RANGE + 2 * part * LANES);
        store(sums + part * LANES, load<F>(sums + part * LANES) + sum.of(part) * scales);
      }
    }
  }
};

}  // namespace qc
