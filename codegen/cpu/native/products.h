// Attention's two products, for a strip of a few rows against the keys or the values of one block of the cache.
//
// Each output is summed in the order of the depth, whatever the tile, so its bits do not depend on the other rows.
#pragma once
#include "cache.h"

namespace qc {

constexpr int QUERY_STRIP = 6;  // the most rows in a product

// Asks for what comes next while products read a block: `pace` bytes for each LINE bytes that they read. Spreading the
// requests over all the strips keeps the memory and the arithmetic busy at the same time. Requests alternate between
// two places, since a core reads two streams faster than one.
struct Stream {
  const u8 *one, *other;
  u32 pace;
};

// A block's keys or values: stripes that lie `stride` bytes apart, each with a line for each step of a product's depth.
struct Lines {
  const u8* data;
  int stride;
};

// How a line's columns become vectors. Codes are read as they are, and their grids are applied to the sums.
template <Storage Stored, bool HasTwoDepths = false> struct Reader {
  static constexpr bool IN_PAIRS = Stored == Storage::SHORTS;
  static constexpr int DEPTHS = HasTwoDepths ? 2 : 1;  // the words of a row that a line is multiplied by
  static constexpr int COLUMN_BITS = bits_of(Stored) * (IN_PAIRS ? 2 : DEPTHS);
  static constexpr int LINE_VECTORS = (COLUMN_BITS == 4 ? 2 * STRIPE : STRIPE) / LANES;
  static constexpr int VECTOR_BYTES = LANES * COLUMN_BITS / 8, LINE_BYTES = LINE_VECTORS * VECTOR_BYTES;

  // A float's sum waits four cycles for the one before it, so a few rows of floats take more columns at a time.
  static constexpr int vectors(int rows) { return REGISTERS == 32 || (rows <= 2 && !IN_PAIRS) ? 4 : 2; }

  // The lines from the column at which a vector starts.
  static QC_INLINE Lines from(Lines lines, u32 vector) {
    lines.data += i64(vector / LINE_VECTORS) * lines.stride + vector % LINE_VECTORS * VECTOR_BYTES;
    return lines;
  }

  static QC_INLINE auto at(Lines lines, int vector, int depth) {
    const u8* line = lines.data + i64(vector / LINE_VECTORS) * lines.stride;
    vector %= LINE_VECTORS;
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

// c = a b, or with `factors` c += factors[row] * a b, for the vectors [first, end) of c and `depth` lines of b.
template <class Read, int Rows, int Vectors>
void multiply_tiles(int first, int end, int depth, Matrix a, Lines b, Matrix c, const float* factors, Stream& stream) {
  using V = decltype(Read::at(b, 0, 0));
  constexpr int BYTES = Vectors * Read::VECTOR_BYTES;
  const i64 step = (stream.pace * BYTES + LINE - 1) / LINE;
  const u8 *one = stream.one, *other = stream.other;
  QC_LOOP for (; first < end; first += Vectors) {
    V sums[Rows][Vectors] = {};
    Lines line = Read::from(b, first);
    QC_LOOP for (i64 k = 0; k < depth * Read::DEPTHS; k += Read::DEPTHS, line.data += Read::LINE_BYTES) {
      QC_UNROLL for (int i = 0; i < Read::DEPTHS; i++) {
        V columns[Vectors];
        QC_UNROLL for (int v = 0; v < Vectors; v++) columns[v] = Read::at(line, v, i);
        QC_UNROLL for (int row = 0; row < Rows; row++)
          QC_UNROLL for (int v = 0; v < Vectors; v++)
            sums[row][v] = Read::add_product(sums[row][v], columns[v], a[row] + k + i);
      }
      QC_UNROLL for (int i = 0; i < BYTES; i += LINE) __builtin_prefetch(one + i, 0, 2);
      const u8* next = one + step;
      one = other, other = next;
    }
    QC_UNROLL for (int row = 0; row < Rows; row++)
      QC_UNROLL for (int v = 0; v < Vectors; v++) {
        const F sum = __builtin_convertvector(sums[row][v], F);
        float* to = c[row] + (first + v) * LANES;
        store(to, factors ? load<F>(to) + sum * factors[row] : sum);
      }
  }
  stream.one = one, stream.other = other;
}

// `multiply_tiles` for 1 to QUERY_STRIP `rows`, and for at least so many `columns`.
template <class Read, int Rows = QUERY_STRIP>
QC_INLINE void multiply(int rows, int columns, int depth, Matrix a, Lines b, Matrix c, const float* factors,
                        Stream& stream) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply<Read, Rows - 1>(rows, columns, depth, a, b, c, factors, stream);
  constexpr int WIDE = Read::vectors(Rows), NARROW = min(WIDE, Read::LINE_VECTORS);
  const u32 end = ceil_div(u32(columns), NARROW * LANES) * NARROW, wide = end / WIDE * WIDE;
  multiply_tiles<Read, Rows, WIDE>(0, wide, depth, a, b, c, factors, stream);
  if (wide < end) multiply_tiles<Read, Rows, NARROW>(wide, end, depth, a, b, c, factors, stream);
}

// Writes `depth` lines as floats, which pays where many strips then read them. Codes stay codes.
template <class Read> Lines widen(Lines from, int columns, int depth, float* to) {
  const int lines = depth * Read::DEPTHS;
  for (u32 first = 0; first < columns; first += Read::LINE_VECTORS * LANES, from.data += from.stride)
    for (int k = 0; k < depth; k++)
      QC_UNROLL for (int i = 0; i < Read::DEPTHS; i++)
        QC_UNROLL for (int v = 0; v < Read::LINE_VECTORS; v++) {
          const F wide = Read::at({from.data + k * Read::LINE_BYTES}, v, i);
          store(to + i64(first) * lines + striped(v * LANES, k * Read::DEPTHS + i, lines), wide);
        }
  return {reinterpret_cast<const u8*>(to), lines * STRIPE * int(sizeof(float))};
}

}  // namespace qc
