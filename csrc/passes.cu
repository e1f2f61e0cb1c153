// The passes as kernels. blockIdx.y is the batch.
#include "passes.h"

using namespace featstore;

template <class Pass>
struct Batches {
  Pass of[kPassBytes / sizeof(Pass)];
};

#define FS_KERNEL(Pass)                                                                              \
  extern "C" __global__ void __launch_bounds__(kPassThreads) run_##Pass(const Batches<Pass> batches) { \
    const Pass pass = batches.of[blockIdx.y];                                                        \
    const i64 stride = static_cast<i64>(gridDim.x) * kPassThreads;                                   \
    i64 i = static_cast<i64>(blockIdx.x) * kPassThreads + threadIdx.x;                               \
    for (; i < pass.count; i += stride) pass.apply(i);                                               \
  }
FS_PASSES(FS_KERNEL)

// The sum of `value` over the block's earlier threads, and in `total` over all of them.
__device__ __forceinline__ u64 sum_before(u64 value, u64& total) {
  __shared__ u64 warps[kPassThreads / 32];
  u64 sum = value;
  for (int step = 1; step < 32; step *= 2) {
    const u64 below = __shfl_up_sync(~0u, sum, step);
    if (threadIdx.x % 32 >= step) sum += below;
  }
  if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  total = 0;
  for (int warp = 0; warp < kPassThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) sum += warps[warp];
    total += warps[warp];
  }
  __syncthreads();
  return sum - value;
}

// A scan is two launches, with a block for each tile.
extern "C" __global__ void __launch_bounds__(kPassThreads) sum_tiles(const Batches<Scan> batches) {
  const Scan scan = batches.of[blockIdx.y];
  const i64 start = blockIdx.x * kScanTile;
  if (start > scan.count) return;
  u64 own = 0, total;
  for (i64 i = start + threadIdx.x; i < min(start + kScanTile, scan.count); i += kPassThreads) own += scan.values[i];
  sum_before(own, total);
  if (threadIdx.x == 0) scan.tiles[blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(kPassThreads) scan_tiles(const Batches<Scan> batches) {
  const Scan scan = batches.of[blockIdx.y];
  if (blockIdx.x * kScanTile > scan.count) return;
  u64 own = 0, sum, unused;
  for (i64 tile = threadIdx.x; tile < blockIdx.x; tile += kPassThreads) own += scan.tiles[tile];
  sum_before(own, sum);

  const i64 start = blockIdx.x * kScanTile + threadIdx.x * kScanItems;
  u32 values[kScanItems];
  own = 0;
  FS_UNROLL
  for (int i = 0; i < kScanItems; ++i) own += values[i] = start + i < scan.count ? scan.values[start + i] : 0;
  sum += sum_before(own, unused);
  FS_UNROLL
  for (int i = 0; i < kScanItems; ++i) {
    if (start + i <= scan.count) scan.values[start + i] = sum;
    if (start + i == scan.count) *scan.total = sum;
    sum += values[i];
  }
}
