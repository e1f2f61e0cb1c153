// What the host passes to the gather's kernels.
#pragma once

#include "common.h"

namespace featstore {

constexpr int kBlock = 1024;  // threads
constexpr int kLoads = 4;     // 16-byte loads that each thread of a gather has in flight

// Where a kernel reports a bad id, in pinned host memory. One 16-byte store keeps the pair together.
struct alignas(16) Fault {
  i64 id;
  u64 mark;  // the caller's mark plus the id's position
};

// Counters in GPU memory, zero when a gather starts.
struct alignas(16) Control {
  u64 next_tile;
  i64 yielded;  // a copy of Mailbox::claimed that is cheap to read
};

// Pinned host memory in which the kernel and the CPU threads tell each other how far they are.
struct Mailbox {
  alignas(128) volatile i64 reached;  // entries before this one have been handed to a warp
  alignas(128) volatile i64 claimed;  // so many entries at the end will come from the threads
};

struct GatherArgs {
  u64 table;
  i64 rows;
  const void* ids;  // null: entry i reads row i
  i64 id_bytes;
  const u32* positions;  // null: entry i fills row i of `out`
  i64 count;
  char* out;
  Fault* fault;
  u64 mark;
  Control* control;  // null: tiles are dealt by a fixed stride
  Mailbox* mailbox;  // null: no CPU threads take part
};

struct OrderArgs {
  const void* ids;
  i64 id_bytes;
  i64 count;
  i64 rows;
  i64 shift;
  i64 buckets;    // a multiple of 4 * kBlock
  u32* counters;  // one for each bucket, zero at the start
  i64* ordered;
  u32* positions;
};

}  // namespace featstore
