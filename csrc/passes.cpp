// Runs a pass, for each batch of a window, on CPU threads or as a kernel.
#include "passes.h"

#include <algorithm>

#include "driver.h"
#include "pool.h"

namespace featstore {
namespace {

constexpr i64 kTaskItems = 4096;

// A batch's tasks are neighbours, so with enough batches each thread keeps to its own.
template <class Pass>
void run(const Pass* passes, i64 batches, i64 threads) {
  i64 longest = 0, items = 0;
  for (i64 batch = 0; batch < batches; ++batch) {
    longest = std::max(longest, passes[batch].count);
    items += passes[batch].count;
  }
  const i64 tasks = (longest + kTaskItems - 1) / kTaskItems;
  parallel_for(batches * tasks, std::min(threads, items / kTaskItems), [=](i64 task) {
    const Pass pass = passes[task / tasks];
    const i64 begin = task % tasks * kTaskItems, end = std::min(begin + kTaskItems, pass.count);
    for (i64 i = begin; i < end; ++i) pass.apply(i);
  });
}

void run(const Scan* scans, i64 batches, i64 threads) {
  parallel_for(batches, scans[0].count < 16 * kTaskItems ? 1 : threads, [=](i64 batch) {
    const Scan scan = scans[batch];
    u64 sum = 0;
    for (i64 i = 0; i < scan.count; ++i) {
      const u32 value = scan.values[i];
      scan.values[i] = sum;
      sum += value;
    }
    scan.values[scan.count] = *scan.total = sum;
  });
}

}  // namespace

// Returns whether there is such a pass, with so many fields.
FS_EXPORT i64 fs_pass_on_cpu(const char* name, const char* packed, i64 batches, i64 fields, i64 threads) {
#define FS_TRY(Pass)                                                            \
  if (!strcmp(name, #Pass) && fields * 8 == static_cast<i64>(sizeof(Pass))) { \
    run(reinterpret_cast<const Pass*>(packed), batches, threads);               \
    return 1;                                                                   \
  }
  FS_PASSES(FS_TRY)
  FS_TRY(Scan)
  return 0;
}

// `blocks` is for each batch. Returns a driver error as its negative.
FS_EXPORT i64 fs_pass_on_gpu(Handle context, Handle kernel, Handle stream, const char* packed, i64 batches, i64 fields,
                             i64 blocks) try {
  const InContext in_context(context);
  const i64 bytes = 8 * fields, most = kPassBytes / bytes;
  alignas(16) char some[kPassBytes];
  void* parameters[] = {some};
  for (i64 first = 0; first < batches; first += most) {
    const i64 count = std::min(most, batches - first);
    memcpy(some, packed + first * bytes, count * bytes);
    driver().launch(kernel, blocks, count, 1, kPassThreads, 1, 1, 0, stream, parameters, nullptr);
  }
  return 0;
} catch (const DriverError& error) {
  return -error.code;
}

}  // namespace featstore
