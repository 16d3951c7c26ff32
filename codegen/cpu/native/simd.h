// Vectors of the target's own width, and the few operations on them that differ between instruction sets.
//
// These are GCC's and Clang's vector extensions and a little inline assembly. <immintrin.h> alone would take longer to
// parse than a generated kernel takes to build.
#pragma once

#define QC_INLINE inline __attribute__((always_inline))
#define QC_UNROLL _Pragma("GCC unroll 16")
#define QC_LOOP _Pragma("GCC unroll 1")
#define QC_EXPORT extern "C" __attribute__((visibility("default")))

namespace qc {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#if defined(QC_AVX512)
constexpr int LANES = 16;
#define QC_EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(QC_AVX2)
constexpr int LANES = 8;
#define QC_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define QC_PORTABLE
constexpr int LANES = 4;
#define QC_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

typedef float F __attribute__((vector_size(4 * LANES)));
typedef int I __attribute__((vector_size(4 * LANES)));
typedef u32 U __attribute__((vector_size(4 * LANES)));
typedef short Shorts __attribute__((vector_size(4 * LANES)));
typedef u16 UnsignedShorts __attribute__((vector_size(4 * LANES)));
typedef u16 Halves __attribute__((vector_size(2 * LANES)));
typedef signed char SignedBytes __attribute__((vector_size(4 * LANES)));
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

// A comparison's result, as a bit for each lane.
QC_INLINE u32 lane_bits(I mask) {
#if defined(QC_AVX512)
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
#elif defined(QC_AVX2)
  u32 bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
  const u32 bits = sum_lanes(mask & (1 << lane_numbers()))[0];
#endif
  return bits;
}

QC_INLINE I load_bytes(const void* from) {
#ifdef QC_PORTABLE
  return __builtin_convertvector(load<Bytes>(from), I);
#else
  I wide;
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*static_cast<const u8(*)[LANES]>(from)));
  return wide;
#endif
}

QC_INLINE U load_halves(const void* from) {
#ifdef QC_PORTABLE
  return __builtin_convertvector(load<Halves>(from), U);
#else
  U wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*static_cast<const u8(*)[2 * LANES]>(from)));
  return wide;
#endif
}

template <Type Stored> QC_INLINE F load_floats(const void* from) {
  if constexpr (Stored == Type::F32) {
    return load<F>(from);
  } else if constexpr (Stored == Type::BF16) {
    return F(load_halves(from) << 16);
  } else {
#ifdef QC_PORTABLE
    const U half = load_halves(from), exponent = half & 0x7c00, normal = ((half & 0x7fff) << 13) + (112u << 23);
    const U subnormal = U(to_float(I(half & 0x3ff)) * 0x1p-24f);
    return F((exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + (112u << 23) : normal) | (half & 0x8000) << 16);
#else
    F wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*static_cast<const u8(*)[2 * LANES]>(from)));
    return wide;
#endif
  }
}

// FP8 (E4M3) values over FP8_UNIT. Their bits are then those of a float16, with the highest of its exponent clear.
constexpr float FP8_UNIT = 256;

QC_INLINE F load_fp8(const void* from) {
#ifdef QC_PORTABLE
  const Halves codes = __builtin_convertvector(load<Bytes>(from), Halves), halves = (codes + (codes & 128)) << 7;
  return load_floats<Type::F16>(&halves);
#else
  Halves codes;
  F wide;
  asm("vpmovsxbw %1, %0" : "=v"(codes) : "m"(*static_cast<const u8(*)[LANES]>(from)));
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(codes << 7 & 0xbfff));
  return wide;
#endif
}

// table[index], from a table padded to at least 16 entries.
template <int Entries> QC_INLINE F look_up(const float* table, I index) {
  F found;
#ifndef QC_PORTABLE
  if constexpr (Entries <= 2 * LANES) {
    asm("vpermps %2, %1, %0" : "=v"(found) : "v"(index), "v"(load<F>(table)));
    if constexpr (Entries > LANES) found = index < LANES ? found : look_up<LANES>(table + LANES, index);
    return found;
  }
#endif
  QC_LOOP for (int lane = 0; lane < LANES; lane++) found[lane] = table[index[lane]];
  return found;
}

// For each byte of `index`, which is below 16, that entry of a table that repeats every 16 bytes.
#ifndef QC_PORTABLE
QC_INLINE U look_up_bytes(U table, U index) {
  U found;
  asm("vpshufb %2, %1, %0" : "=v"(found) : "v"(table), "v"(index));
  return found;
}
#else
#ifdef __x86_64__
__attribute__((noinline))  // SSE2 has no such instruction, and many copies of the scalar code would slow the build
#endif
inline U look_up_bytes(U table, U index) {
#ifdef __clang__
  return U(__builtin_shufflevector(SignedBytes(table), SignedBytes(index)));
#else
  return U(__builtin_shuffle(SignedBytes(table), SignedBytes(index)));
#endif
}
#endif

// Each byte of `set` where that byte of `flags` has the bit numbered `bit`, and otherwise of `clear`.
QC_INLINE U choose_bytes(U flags, int bit, U clear, U set) {
#if defined(QC_AVX512)
  u64 mask;
  asm("vptestmb %2, %1, %0" : "=k"(mask) : "v"(flags), "v"(U{} + (0x01010101u << bit)));
  asm("vpblendmb %2, %1, %0%{%3%}" : "=v"(clear) : "v"(clear), "v"(set), "Yk"(mask));
  return clear;
#elif defined(QC_AVX2)
  asm("vpblendvb %3, %2, %1, %0" : "=x"(clear) : "x"(clear), "x"(set), "x"(flags << (7 - bit)));
  return clear;
#else
  return U(SignedBytes(flags & 0x01010101u << bit) != 0 ? SignedBytes(set) : SignedBytes(clear));
#endif
}

// Like `choose_bytes`, for `value` where the bit is clear and zero where it is set.
QC_INLINE U fill_bytes_unless(U flags, int bit, u32 value) {
#ifdef QC_PORTABLE
  return choose_bytes(flags, bit, U{} + 0x01010101u * value, U{});
#else
  return look_up_bytes(U{} + 0x01010101u * value, flags << (7 - bit));  // which gives zero where the top bit is set
#endif
}

// `Dot` is, in each lane, a running sum of four unsigned codes of `Bits` bits times four signed bytes. Call `settle`
// after at most BURST calls of `add`, and before reading `total`.
#ifdef QC_VNNI
constexpr bool VNNI = true;

template <int Bits> struct Dot {
  static constexpr int BURST = 16;
  I total = {};
  QC_INLINE void add(U codes, I x) {
    I sum = total;  // GCC copies a member in and out of the instruction, but not a local
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
    total = sum;
  }
  QC_INLINE void start(I) {}  // no layout is centred
  QC_INLINE void settle() {}
};
#else
constexpr bool VNNI = false;

QC_INLINE Shorts pair_products(U codes, I x) {
#ifndef QC_PORTABLE
  Shorts pairs;
  asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(codes), "v"(x));
  return pairs;
#else
  const UnsignedShorts both = UnsignedShorts(codes);
  return Shorts(both & 255) * (Shorts(UnsignedShorts(x) << 8) >> 8) + Shorts(both >> 8) * (Shorts(x) >> 8);
#endif
}

QC_INLINE I add_pairs(Shorts pairs, short factor) {
#ifndef QC_PORTABLE
  I sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(pairs), "v"(Shorts{} + factor));
  return sums;
#else
  return ((I(U(pairs) << 16) >> 16) + (I(pairs) >> 16)) * factor;
#endif
}

// Products pass through 16 bits here. Narrow codes can be summed there for a while; 8-bit ones go a half at a time.
template <int Bits> struct Dot {
  static constexpr int BURST = Bits == 8 ? 8 : min(16, 32767 / (2 * 127 * ((1 << Bits) - 1)));
  I total = {};
  Shorts low = {}, high = {};
  QC_INLINE void start(I pairs) { low = Shorts(pairs); }  // of a burst. Its sums may wrap round on their way
  QC_INLINE void add(U codes, I x) {
    low = Shorts(UnsignedShorts(low) + UnsignedShorts(pair_products(Bits == 8 ? codes & 0x0f0f0f0f : codes, x)));
    if constexpr (Bits == 8) high += pair_products(codes >> 4 & 0x0f0f0f0f, x);
#ifndef QC_PORTABLE
    asm("" : "+v"(low));  // keeps GCC from putting off every sum until the end, and spilling the products
    if constexpr (Bits == 8) asm("" : "+v"(high));
#endif
  }
  QC_INLINE void settle() {
    total += add_pairs(low, 1);
    if constexpr (Bits == 8) total += add_pairs(high, 16);
#ifndef QC_PORTABLE
    asm("" : "+v"(total));  // as in `add`
#endif
    low = high = Shorts{};
  }
};
#endif

}  // namespace qc
