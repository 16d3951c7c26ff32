// Attention's two products, for a strip of a few rows against the keys or the values of one block of the cache.
//
// Each output is summed in the order of the depth, whatever the tile, so its bits do not depend on the other rows.
#pragma once
#include "cache.h"

namespace qc {

constexpr int QUERY_STRIP = 6;  // the most rows in a product

// Asks for the next block while products read this one: `pace` bytes for each LINE bytes that they read. Spreading the
// requests over all the strips keeps the memory and the arithmetic busy at the same time.
struct Stream {
  const u8* next;
  int pace;
};

// A block's keys or values: a line of columns for each step of a product's depth.
struct Lines {
  const u8* data;
  int stride;
};

// How a line's columns become vectors. Codes are read as they are, and their grids are applied to the sums.
template <Storage Stored, bool HasTwoDepths = false> struct Reader {
  static constexpr bool IN_PAIRS = Stored == Storage::SHORTS;
  static constexpr int DEPTHS = HasTwoDepths ? 2 : 1;  // the words of a row that a line is multiplied by
  static constexpr int COLUMN_BITS = bits_of(Stored) * (IN_PAIRS ? 2 : DEPTHS);
  static constexpr int VECTOR_BYTES = LANES * COLUMN_BITS / 8;
  static constexpr int NARROW = max(16 / LANES, COLUMN_BITS == 4 ? 2 : 1);  // vectors that divide any line

  // A float's sum waits four cycles for the one before it, so a few rows of floats take more columns at a time.
  static constexpr int vectors(int rows) { return REGISTERS == 32 || (rows <= 3 && !IN_PAIRS) ? 4 : NARROW; }

  static QC_INLINE auto at(const u8* line, int vector, int depth) {
    if constexpr (Stored == Storage::SHORTS) {
      return load<I>(line + vector * VECTOR_BYTES);
    } else if constexpr (Stored == Storage::BYTES) {
      return to_float(load_bytes(line + vector * LANES));
    } else if constexpr (Stored == Storage::NIBBLES) {
      const I bytes = load_bytes(line + (HasTwoDepths ? vector : vector / 2) * LANES);
      return to_float((HasTwoDepths ? depth : vector % 2) ? bytes >> 4 : bytes & 15);
    } else {
      return load_floats<Type(Stored)>(line + vector * VECTOR_BYTES);
    }
  }

  template <class V> static QC_INLINE V add_product(V sum, V columns, const float* word) {
    if constexpr (IN_PAIRS) return add_short_products(sum, columns, V{} + load<int>(word));
    else return sum + columns * *word;
  }
};

template <Storage Stored> using KeyReader = Reader<Stored, Stored == Storage::NIBBLES>;

// c = a b, or with `factors` c += factors[row] * a b, for so many `tiles` side by side and `depth` lines of b.
template <class Read, int Rows, int Vectors>
void multiply_tiles(int tiles, int depth, Matrix a, Lines b, Matrix c, const float* factors, Stream& stream) {
  using V = decltype(Read::at(nullptr, 0, 0));
  constexpr int BYTES = Vectors * Read::VECTOR_BYTES, FETCHES = ceil_div(BYTES, LINE);
  const i64 step = ceil_div(stream.pace * BYTES, LINE * FETCHES);
  const u8* ahead = stream.next;
  QC_LOOP for (; tiles; tiles--, b.data += BYTES, c.data += Vectors * LANES) {
    V sums[Rows][Vectors] = {};
    const u8* line = b.data;
    QC_LOOP for (i64 k = 0; k < depth * Read::DEPTHS; k += Read::DEPTHS, line += b.stride) {
      QC_UNROLL for (int i = 0; i < Read::DEPTHS; i++) {
        V columns[Vectors];
        QC_UNROLL for (int v = 0; v < Vectors; v++) columns[v] = Read::at(line, v, i);
        QC_UNROLL for (int n = 0; n < Rows * Vectors; n++) {  // the shorter side of the tile stays in registers
          const int row = Rows < Vectors ? n % Rows : n / Vectors, v = Rows < Vectors ? n / Rows : n % Vectors;
          sums[row][v] = Read::add_product(sums[row][v], columns[v], a[row] + k + i);
        }
      }
      QC_UNROLL for (int i = 0; i < FETCHES; i++) __builtin_prefetch(ahead, 0, 2), ahead += step;
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int v = 0; v < Vectors; v++) {
        const F sum = __builtin_convertvector(sums[row][v], F);
        store(c[row] + v * LANES, factors ? load<F>(c[row] + v * LANES) + sum * factors[row] : sum);
      }
  }
  stream.next = ahead;
}

// `multiply_tiles` for 1 to QUERY_STRIP `rows`, and for at least so many `columns`.
template <class Read, int Rows = QUERY_STRIP>
QC_INLINE void multiply(int rows, int columns, int depth, Matrix a, Lines b, Matrix c, const float* factors,
                        Stream& stream) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply<Read, Rows - 1>(rows, columns, depth, a, b, c, factors, stream);
  constexpr int WIDE = Read::vectors(Rows), NARROW = Read::NARROW;
  const u32 vectors = ceil_div(u32(columns), NARROW * LANES) * NARROW, done = vectors / WIDE * WIDE;
  multiply_tiles<Read, Rows, WIDE>(vectors / WIDE, depth, a, b, c, factors, stream);
  if (WIDE == NARROW || done == vectors) return;
  b.data += done * Read::VECTOR_BYTES, c.data += done * LANES;
  multiply_tiles<Read, Rows, NARROW>((vectors - done) / NARROW, depth, a, b, c, factors, stream);
}

// Writes `depth` lines as floats, which pays where many strips then read them. Codes stay codes.
template <class Read> Lines widen(Lines from, int columns, int depth, float* to) {
  float* next = to;
  for (int k = 0; k < depth; k++, from.data += from.stride, next += Read::DEPTHS * columns)
    for (int first = 0; first < columns / LANES; first += Read::NARROW)
      QC_UNROLL for (int i = 0; i < Read::DEPTHS; i++)
        QC_UNROLL for (int v = 0; v < Read::NARROW; v++)
          store(next + i * columns + (first + v) * LANES, Read::at(from.data + first * Read::VECTOR_BYTES, v, i));
  return {reinterpret_cast<const u8*>(to), columns * int(sizeof(float))};
}

}  // namespace qc
