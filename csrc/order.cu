// A counting sort of ids by their row's high bits, in three launches.
// The order inside a bucket depends on atomics; no result does, as each id carries its position.
#include "arguments.h"

using namespace featstore;

// Bad ids count as row 0; the gather kernel reports them. Hits need no order, and are spread over
// several buckets only so that they do not queue for one counter.
__device__ __forceinline__ u32* counter_of(const OrderArgs& args, i64 id, i64 position) {
  const i64 row = max(row_of(id, args.rows), 0ll);
  if (!args.index) return args.counters + (row >> args.shift);
  const bool hit = slot_of(args.index, row) >= 0;
  return args.counters + (hit ? position % kHitBuckets : kHitBuckets + (row >> args.shift));
}

extern "C" __global__ void count_buckets(const OrderArgs args) {
  const i64 index = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < args.count) atomicAdd(counter_of(args, id_at(args.ids, args.id_bytes, index), index), 1u);
}

__device__ __forceinline__ u32 warp_inclusive_sum(u32 value) {
  for (int step = 1; step < 32; step *= 2) {
    const u32 below = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// Turns counts into starts. One block of 1,024 threads, four counters each in every round.
extern "C" __global__ void __launch_bounds__(1024) scan_buckets(const OrderArgs args) {
  __shared__ u32 warp_totals[32];
  uint4* counters = reinterpret_cast<uint4*>(args.counters);
  u32 carried = 0;
  for (i64 index = threadIdx.x; index < args.buckets / 4; index += 1024) {
    const uint4 counts = counters[index];
    const u32 own = counts.x + counts.y + counts.z + counts.w;
    const u32 in_warp = warp_inclusive_sum(own);
    if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = in_warp;
    __syncthreads();
    const u32 total = warp_totals[threadIdx.x % 32];
    const u32 totals = warp_inclusive_sum(total);
    const u32 start = carried + __shfl_sync(~0u, totals - total, threadIdx.x / 32) + in_warp - own;
    counters[index] = {start, start + counts.x, start + counts.x + counts.y, start + own - counts.w};
    carried += __shfl_sync(~0u, totals, 31);
    __syncthreads();
  }
}

extern "C" __global__ void place_ids(const OrderArgs args) {
  const i64 index = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= args.count) return;
  const i64 id = id_at(args.ids, args.id_bytes, index);
  const u32 place = atomicAdd(counter_of(args, id, index), 1u);
  args.ordered[place] = id;
  args.positions[place] = index;
}
