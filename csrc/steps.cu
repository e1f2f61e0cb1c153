// Steps rows of pinned tables in place, under FS_RULE. A thread takes FS_LANES elements at a time.
#include "steps.h"

using namespace featstore;

struct alignas(4 * FS_LANES) Pack { f32 of[FS_LANES]; };

extern "C" __global__ void __launch_bounds__(1024) step(const StepArgs args) {
  const i64 packs = args.width / FS_LANES, stride = static_cast<i64>(gridDim.x) * blockDim.x;
  for (i64 slot = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; slot < args.count * packs; slot += stride) {
    const i64 row = args.rows[slot / packs];
    const auto place = [&](int part) { return reinterpret_cast<Pack*>(part_of<FS_RULE>(args, row, part)) + slot % packs; };
    const Pack gradient = reinterpret_cast<const Pack*>(args.gradients)[slot];
    Pack values[3] = {};
    FS_UNROLL
    for (int part = 0; part <= FS_RULE; ++part) values[part] = *place(part);
    FS_UNROLL
    for (int i = 0; i < FS_LANES; ++i) {
      take_step<FS_RULE>(args, gradient.of[i], values[0].of[i], values[1].of[i], values[2].of[i]);
    }
    FS_UNROLL
    for (int part = 0; part <= FS_RULE; ++part) *place(part) = values[part];
  }
}
