// Vectors of QC_LANES lanes of 32 bits, which is 4, 8 or 16, and what is the same for every instruction set.
#pragma once

#define QC_INLINE inline __attribute__((always_inline))
#define QC_LAMBDA __attribute__((always_inline))
#define QC_UNROLL _Pragma("GCC unroll 16")
#define QC_LOOP _Pragma("GCC unroll 1")
#ifdef _WIN32
#define QC_EXPORT extern "C" __declspec(dllexport)
#else
#define QC_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace qc {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int LANES = QC_LANES;

typedef float F __attribute__((vector_size(4 * LANES)));
typedef int I __attribute__((vector_size(4 * LANES)));
typedef u32 U __attribute__((vector_size(4 * LANES)));
typedef short Shorts __attribute__((vector_size(4 * LANES)));
typedef u16 UnsignedShorts __attribute__((vector_size(4 * LANES)));
typedef u16 Halves __attribute__((vector_size(2 * LANES)));
typedef signed char SignedBytes __attribute__((vector_size(4 * LANES)));
typedef u8 UnsignedBytes __attribute__((vector_size(4 * LANES)));
typedef u8 Bytes __attribute__((vector_size(LANES)));

enum class Type : int { F32, F16, BF16 };

constexpr int size_of(Type type) { return type == Type::F32 ? 4 : 2; }
template <class T> constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class T> QC_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T> QC_INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

QC_INLINE F splat(float value) { return value - F{}; }
QC_INLINE F to_float(I value) { return __builtin_convertvector(value, F); }

#define QC_LANES_4(f) f(0), f(1), f(2), f(3)
#define QC_LANES_8(f) QC_LANES_4(f), f(4), f(5), f(6), f(7)
#define QC_LANES_16(f) QC_LANES_8(f), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#define QC_JOIN(a, b) a##b
#define QC_LANE_LIST(lanes) QC_JOIN(QC_LANES_, lanes)
#define QC_EACH_LANE(f) QC_LANE_LIST(QC_LANES)(f)

QC_INLINE I lane_numbers() {
#define QC_SAME(lane) lane
  return I{QC_EACH_LANE(QC_SAME)};
}

// Lane i takes lane i ^ Distance.
template <int Distance, class V> QC_INLINE V swap_lanes(V value) {
#define QC_PARTNER(lane) (lane ^ Distance) % LANES
#ifdef __clang__
  return __builtin_shufflevector(value, value, QC_EACH_LANE(QC_PARTNER));
#else
  return __builtin_shuffle(value, I{QC_EACH_LANE(QC_PARTNER)});
#endif
}

template <class V> QC_INLINE V larger(V a, V b) { return a > b ? a : b; }

// The sum, or the largest, of all lanes, in every lane.
template <class V, int Distance = LANES / 2> QC_INLINE V sum_lanes(V value) {
  if constexpr (Distance == 0) return value;
  else return sum_lanes<V, Distance / 2>(value + swap_lanes<Distance>(value));
}

template <class V, int Distance = LANES / 2> QC_INLINE V max_lanes(V value) {
  if constexpr (Distance == 0) return value;
  else return max_lanes<V, Distance / 2>(larger(value, swap_lanes<Distance>(value)));
}

}  // namespace qc
