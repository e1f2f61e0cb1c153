// Launches steps.cu, or runs its CPU twin.
#include "steps.h"

#include <algorithm>

#include "driver.h"
#include "pool.h"

namespace featstore {
namespace {

constexpr i64 kTaskBytes = 64 << 10;  // of gradients
constexpr i64 kAheadBytes = 1024;     // of each part that are asked for before they are needed
constexpr i64 kLineFloats = 16;

template <int kRule>
void step_row(const StepArgs args, const f32* __restrict gradients, f32* __restrict weights, f32* __restrict first,
              f32* __restrict second) {
  for (i64 i = 0; i < args.width; ++i) {
    f32 unused = 0;
    take_step<kRule>(args, gradients[i], weights[i], kRule >= 1 ? first[i] : unused, kRule >= 2 ? second[i] : unused);
  }
}

template <int kRule>
void step_rows(const StepArgs& args, i64 begin, i64 end) {
  const i64 hinted = std::min(args.width, kAheadBytes / 4), ahead = std::min<i64>(kAheadBytes / 4 / hinted, 16);
  const auto row = [&](int part, i64 i) { return part <= kRule ? part_of<kRule>(args, args.rows[i], part) : nullptr; };
  for (i64 i = begin - ahead; i < end; ++i) {
    for (int part = 0; part <= kRule && i + ahead < end; ++part) {
      // A row is used once, so it is asked for as non-temporal.
      for (i64 at = 0; at < hinted; at += kLineFloats) __builtin_prefetch(row(part, i + ahead) + at, 1, 0);
    }
    if (i >= begin) step_row<kRule>(args, args.gradients + i * args.width, row(0, i), row(1, i), row(2, i));
  }
}

}  // namespace

// Returns a driver error as its negative.
FS_EXPORT i64 fs_step(const Queue* queue, const StepCall* call) try {
  StepArgs args = call->args;
  if (queue->context) {
    const InContext in_context(queue->context);
    void* parameters[] = {&args};
    driver().launch(call->kernel, call->blocks, 1, 1, call->block_threads, 1, 1, 0, queue->stream, parameters, nullptr);
    return 0;
  }
  const i64 rule = call->rule;
  const auto run = rule == kSgd ? step_rows<kSgd> : rule == kAdagrad ? step_rows<kAdagrad> : step_rows<kAdam>;
  const i64 rows = std::max<i64>(1, kTaskBytes / 4 / args.width);
  parallel_for((args.count + rows - 1) / rows, queue->threads,
               [&](i64 task) { run(args, task * rows, std::min(args.count, (task + 1) * rows)); });
  return 0;
} catch (const DriverError& error) {
  return -error.code;
}

}  // namespace featstore
