// The zero-copy gather. The FS_ macros give the row shape; see gather.h.
#include "gather.h"

using namespace featstore;
using Rows = Gather<FS_FROM, FS_TO, FS_ROW_BYTES, FS_ALIGN, FS_PIECE>;

#ifndef FS_LOADS
#define FS_LOADS 2
#endif
constexpr int kLoads = FS_LOADS;  // in flight for each thread
constexpr u64 kTile = 32 * kLoads;

// Warps that draw tiles from a counter stay close together in the list. Over ordered ids that
// keeps the addresses in flight within reach of the translation cache.
__device__ __forceinline__ u64 draw_tile(Control* control) {
  u64 tile = 0;
  if (threadIdx.x % 32 == 0) tile = atomicAdd(&control->next_tile, 1ull);
  return __shfl_sync(~0u, tile, 0);
}

extern "C" __global__ void __launch_bounds__(1024) gather(const GatherArgs args) {
  const u64 warp = (static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const u64 warps = static_cast<u64>(gridDim.x) * blockDim.x / 32;
  const bool first = blockIdx.x == 0 && threadIdx.x == 0;
  const bool draws = args.control && !args.yield;
  if (args.yield && first) atomicMax(&args.control->yielded, args.yield);

  for (u64 tile = warp;; tile += warps) {
    i64 count = args.count;
    if (draws) tile = draw_tile(args.control);
    if (args.progress) {
      count -= __shfl_sync(~0u, *static_cast<volatile u64*>(&args.control->yielded), 0);
      if (first) *static_cast<volatile i64*>(args.progress) = tile * kTile / Rows::kSlots;
    }
    if (tile * kTile >= count * Rows::kSlots) return;

    Rows::Item items[kLoads];
    Chunk chunks[kLoads];
    FS_UNROLL
    for (int i = 0; i < kLoads; ++i) items[i] = Rows::locate(args, tile * kTile + i * 32 + threadIdx.x % 32);
    FS_UNROLL
    for (int i = 0; i < kLoads; ++i) chunks[i] = Rows::load(args, items[i]);
    FS_UNROLL
    for (int i = 0; i < kLoads; ++i) Rows::store(items[i], chunks[i]);
  }
}
