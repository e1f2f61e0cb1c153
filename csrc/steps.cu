// Steps rows of pinned tables in place, under FS_RULE. A thread takes FS_LANES elements at a time.
#include "steps.h"

using namespace featstore;

struct alignas(4 * FS_LANES) Pack { f32 of[FS_LANES]; };

extern "C" __global__ void __launch_bounds__(1024) step(const StepArgs args) {
  const i64 packs = args.width / FS_LANES, stride = static_cast<i64>(gridDim.x) * blockDim.x;
  for (i64 slot = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; slot < args.count * packs; slot += stride) {
    const i64 place = args.rows[slot / packs] * packs + slot % packs;
    const Pack gradient = reinterpret_cast<const Pack*>(args.gradients)[slot];
    Pack values[3] = {};
    FS_UNROLL
    for (int table = 0; table <= FS_RULE; ++table) values[table] = reinterpret_cast<Pack*>(args.tables[table])[place];
    FS_UNROLL
    for (int i = 0; i < FS_LANES; ++i) {
      take_step<FS_RULE>(args, gradient.of[i], values[0].of[i], values[1].of[i], values[2].of[i]);
    }
    FS_UNROLL
    for (int table = 0; table <= FS_RULE; ++table) reinterpret_cast<Pack*>(args.tables[table])[place] = values[table];
  }
}
