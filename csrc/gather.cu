// The zero-copy gather. The FS_ macros give the row shape; see gather.h.
#include "gather.h"

using namespace featstore;
using Rows = Gather<FS_FROM, FS_TO, FS_ROW_BYTES, FS_ALIGN, FS_PIECE, FS_WINDOW>;

constexpr u64 kTile = 32 * kLoads;  // slots that a warp takes at a time

// Warps that draw tiles from a counter stay close together in the list. Over ordered ids that
// keeps the addresses in flight within reach of the translation cache.
__device__ __forceinline__ u64 draw_tile(Control* control) {
  u64 tile = 0;
  if (threadIdx.x % 32 == 0) tile = atomicAdd(&control->next_tile, 1ull);
  return __shfl_sync(~0u, tile, 0);
}

// How many entries at the end are left to CPU threads. One thread talks to the host for all.
// A stale answer is harmless: both sides then write the same row.
__device__ __forceinline__ i64 yielded(const GatherArgs& args, i64 entry) {
  volatile i64* copy = &args.control->yielded;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    args.mailbox->reached = entry;
    *copy = args.mailbox->claimed;
  }
  return __shfl_sync(~0u, *copy, 0);
}

__device__ __forceinline__ bool cache_is_current(const CacheArgs& cache) {
  if (!cache.stamp) return true;
  return __syncthreads_or(threadIdx.x == 0 && *cache.stamp == *cache.filled);
}

__device__ __forceinline__ void add_up(u64* counter, u32 own) {
  for (int step = 16; step; step /= 2) own += __shfl_down_sync(~0u, own, step);
  if (threadIdx.x % 32 == 0 && own) atomicAdd(counter, static_cast<u64>(own));
}

extern "C" __global__ void __launch_bounds__(kBlock) gather(const GatherArgs args) {
  const u64 warp = (static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const u64 warps = static_cast<u64>(gridDim.x) * blockDim.x / 32;
  const bool use_cache = args.cache.rows && args.part != kMisses && cache_is_current(args.cache);
  const i64 begin = args.part == kMisses ? *args.hit_count : 0;
  const i64 end = args.part == kHits ? *args.hit_count : args.count;
  Hits hits = {};
  for (u64 tile = warp;; tile += warps) {
    if (args.control) tile = draw_tile(args.control);
    const i64 entry = begin + tile * kTile / Rows::kSlots;
    if (entry >= (args.mailbox ? end - yielded(args, entry) : end)) break;

    Rows::Item items[kLoads];
    Chunk chunks[kLoads];
    FS_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      items[i] = Rows::locate(args, begin, end, tile * kTile + i * 32 + threadIdx.x % 32, use_cache, hits);
    }
    FS_UNROLL
    for (int i = 0; i < kLoads; ++i) chunks[i] = Rows::load(args, items[i]);
    FS_UNROLL
    for (int i = 0; i < kLoads; ++i) Rows::store(args, items[i], chunks[i]);
  }
  if (use_cache && args.cache.hits) add_up(args.cache.hits, hits.cache);
  if (FS_WINDOW && args.cache.hits) add_up(args.cache.hits + 1, hits.window);
}
