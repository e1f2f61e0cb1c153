// Types and macros for code that both NVRTC and the host compiler build.
// NVRTC has no standard library, so the shared headers include nothing else.
#pragma once

#ifdef __CUDACC__
#define FS_INLINE __device__ __forceinline__
#define FS_UNROLL _Pragma("unroll")
#define FS_POPCOUNT __popc
#else
#include <string.h>
#define FS_INLINE inline __attribute__((always_inline))
#define FS_UNROLL
#define FS_POPCOUNT __builtin_popcount
#define FS_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace featstore {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

template <class To, class From>
FS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The id at `index` of an array of int32 or int64.
FS_INLINE i64 id_at(const void* ids, i64 id_bytes, i64 index) {
  return id_bytes == 8 ? static_cast<const i64*>(ids)[index] : static_cast<const i32*>(ids)[index];
}

// The row that an id names, negative ids counting from the end; -1 if there is none.
FS_INLINE i64 row_of(i64 id, i64 rows) {
  const i64 row = id < 0 ? id + rows : id;
  return static_cast<u64>(row) < static_cast<u64>(rows) ? row : -1;
}

}  // namespace featstore
