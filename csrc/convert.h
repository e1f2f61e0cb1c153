// Element casts, written with integer operations so that the CPU and the GPU give the same bits.
// They follow torch: round to nearest even, and reach the 16-bit floats by way of float32.
#pragma once

#include "common.h"

namespace featstore {

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct b8 { u8 bits; };

// The order is that of CAST_TYPES in featstore/kernels/dtypes.py.
#define FS_CAST_TYPES(X) \
  X(b8) X(u8) X(i8) X(u16) X(i16) X(u32) X(i32) X(u64) X(i64) X(f16) X(bf16) X(f32) X(f64)

// A stored element as a number that the language can compute with.
template <class T>
FS_INLINE T widen(T value) { return value; }
FS_INLINE u8 widen(b8 value) { return value.bits != 0; }
FS_INLINE f32 widen(bf16 value) { return bit_cast<f32>(static_cast<u32>(value.bits) << 16); }
FS_INLINE f32 widen(f16 value) {
  const u32 size = value.bits & 0x7fffu;
  const u32 sign = static_cast<u32>(value.bits & 0x8000u) << 16;
  // Masks, not branches, so that the host compiler can vectorise a row of these.
  const u32 special = -static_cast<u32>(size >= 0x7c00u);
  const u32 tiny = -static_cast<u32>(size < 0x0400u);
  const u32 normal = ((size << 13) + (112u << 23)) | (special & 0x7f800000u);
  const u32 subnormal = bit_cast<u32>(static_cast<f32>(static_cast<i32>(size)) * 0x1p-24f);
  return bit_cast<f32>(sign | (tiny & subnormal) | (~tiny & normal));
}

// Integer targets. C++ leaves a float outside the target's range undefined and the two processors
// differ, so it is settled here: NaN gives 0, the rest is clamped to 64 bits and then wraps.
template <class To>
struct Narrow {
  template <class T>
  static FS_INLINE To from(T value) { return static_cast<To>(value); }
  static FS_INLINE To from(f32 value) { return from(static_cast<f64>(value)); }
  static FS_INLINE To from(f64 value) {
    if (value != value) return 0;
    if (value < -0x1p63) return static_cast<To>(1ull << 63);
    if (value < 0x1p63) return static_cast<To>(static_cast<i64>(value));
    if (static_cast<To>(-1) < static_cast<To>(0)) return static_cast<To>(~0ull >> 1);
    return static_cast<To>(value < 0x1p64 ? static_cast<u64>(value) : ~0ull);
  }
};

template <>
struct Narrow<b8> {
  template <class T>
  static FS_INLINE b8 from(T value) { return {static_cast<u8>(value != 0)}; }
};

template <>
struct Narrow<f64> {
  template <class T>
  static FS_INLINE f64 from(T value) { return static_cast<f64>(value); }
};

template <>
struct Narrow<f32> {
  template <class T>
  static FS_INLINE f32 from(T value) { return static_cast<f32>(value); }
};

template <>
struct Narrow<bf16> {
  template <class T>
  static FS_INLINE bf16 from(T value) {
    const u32 bits = bit_cast<u32>(static_cast<f32>(value));
    const u32 rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return {static_cast<u16>((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded)};
  }
};

template <>
struct Narrow<f16> {
  template <class T>
  static FS_INLINE f16 from(T value) {
    const u32 bits = bit_cast<u32>(static_cast<f32>(value));
    const u32 size = bits & 0x7fffffffu;
    const u32 normal = (size - (112u << 23) + 0xfffu + ((size >> 13) & 1u)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are: the addition does the rounding.
    const u32 subnormal = bit_cast<u32>(bit_cast<f32>(size) + 0.5f) - 0x3f000000u;
    const u32 tiny = -static_cast<u32>(size < (113u << 23));
    const u32 huge = -static_cast<u32>(size >= (143u << 23));
    const u32 special = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
    const u32 half = (tiny & subnormal) | (huge & special) | (~(tiny | huge) & normal);
    return {static_cast<u16>(((bits >> 16) & 0x8000u) | half)};
  }
};

template <class To, class From>
FS_INLINE To convert(From value) { return Narrow<To>::from(widen(value)); }

// Scaled int8 storage of a table whose own type is `Own`: code * step + low, with a scale for each
// column. The product and the sum are rounded separately: both compilers have contraction off.
template <class Own>
struct q8 { u8 code; };

struct alignas(8) Scale { f32 step, low; };

template <class T>
constexpr bool kScaled = false;
template <class Own>
constexpr bool kScaled<q8<Own>> = true;

template <class To, class Own>
FS_INLINE To decode(q8<Own> value, Scale scale) {
  return convert<To>(convert<Own>(static_cast<f32>(value.code) * scale.step + scale.low));
}

// The sources that follow FS_CAST_TYPES, as in SCALED_TYPES in featstore/kernels/dtypes.py.
#define FS_SCALED_TYPES(X) X(q8<f16>) X(q8<bf16>) X(q8<f32>) X(q8<f64>)

}  // namespace featstore
