// Runs a GPU gather from start to end in one call, without the GIL. From Python, its five launches
// would cost as much as a small batch, and the staging loop would leave the threads idle.
#include "launch.h"

#include <algorithm>

#include "rows.h"

namespace featstore {

// A ring this small stays in the CPU's caches, from where the GPU reads it faster than from DRAM.
constexpr int kSlots = 4;
constexpr i64 kSlotBytes = 2 << 20;

struct Ring {
  Mailbox* mailbox;
  char* buffer;
  Handle streams[2];
  Handle ordered, first_ids, all_ids, sent[kSlots];
};

namespace {

constexpr i64 kBucketStep = 4 * kBlock;
constexpr i64 kWholeChip = 0;  // as a number of blocks: for rows in GPU memory
constexpr i64 kOnePass = 1 << 29;  // from this on, as many as the rows' bytes fill; ONE_PASS in Python
constexpr int kSmallBlock = 256;
constexpr i64 kMostSmallBlocks = 4096;
constexpr i64 kPieceRows = 1 << 15;
constexpr i64 kLeastPieceRows = 1 << 10;

i64 round_up(i64 value, i64 step) { return (value + step - 1) / step * step; }

template <class Args>
void launch(Handle kernel, i64 blocks, Handle stream, Args args, int threads = kBlock) {
  void* parameters[] = {&args};
  driver().launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr);
}

void launch_gather(const GatherCall& call, i64 blocks, Handle stream, const GatherArgs& args) {
  const int threads = blocks == kWholeChip ? kSmallBlock : kBlock;
  const i64 block_bytes = 16 * kLoads * threads;
  const i64 needed = round_up(args.count * std::max<i64>(call.row_bytes, 16), block_bytes) / block_bytes;
  launch(call.gather, std::min(blocks == kWholeChip ? kMostSmallBlocks : blocks, needed), stream, args, threads);
}

// Queues the sort and the reading of cached rows, and points `args` at what is left to read.
void order(const GatherCall& call, Handle stream, GatherArgs& args) {
  i64 shift = 0;
  while ((call.rows - 1) >> shift >= call.buckets) ++shift;
  const i64 buckets = round_up(((call.rows - 1) >> shift) + 1, kBucketStep) + (call.cache.index ? kHitBuckets : 0);
  Control* control = reinterpret_cast<Control*>(call.scratch);
  u32* counters = reinterpret_cast<u32*>(control + 1);
  i64* ordered = reinterpret_cast<i64*>(counters + buckets);
  u32* positions = reinterpret_cast<u32*>(ordered + call.count);
  const OrderArgs order = {
      call.ids, call.id_bytes, call.count, call.rows, shift, buckets, counters, ordered, positions, call.cache.index};
  const i64 blocks = round_up(call.count, kBlock) / kBlock;
  driver().set_words(control, 0, sizeof(Control) / 4 + buckets, stream);
  launch(call.count_buckets, blocks, stream, order);
  launch(call.scan_buckets, 1, stream, order);
  launch(call.place_ids, blocks, stream, order);
  args.ids = ordered;
  args.id_bytes = 8;
  args.positions = positions;
  if (call.cache.index) {
    args.hit_count = counters + kHitBuckets - 1;  // placing leaves each counter at its bucket's end
    args.part = kHits;
    launch_gather(call, kWholeChip, stream, args);
    args.part = kMisses;
  }
  // The GPU starts blocks in order, so a grid about as large as the list needs no counter. A block
  // then has neighbouring tiles, and the repeats of an id meet in its cache.
  if (call.blocks < kOnePass || call.ring) args.control = control;
}

// The kernel works up from the table's start and the threads down from its end, so each side keeps
// its rows dense, and they meet wherever their speeds take them. The threads claim rows only once
// they have copied them: the kernel never waits for a busy CPU. Returns the threads' share.
i64 share(const GatherCall& call, Handle stream, GatherArgs args) {
  const Driver& cuda = driver();
  Ring& ring = *call.ring;
  Mailbox& mailbox = *ring.mailbox;
  mailbox.reached = mailbox.claimed = mailbox.hit_count = 0;
  args.mailbox = &mailbox;
  cuda.record(ring.ordered, stream);
  launch_gather(call, call.blocks, stream, args);

  // The last ids come over first, so that the threads can start on them.
  const i64* ordered = static_cast<const i64*>(args.ids);
  const i64 early = std::max<i64>(0, call.count - 2 * kPieceRows);
  cuda.order_after(ring.streams[0], ring.ordered, 0);
  cuda.copy_to_host(call.host_ids + early, ordered + early, (call.count - early) * 8, ring.streams[0]);
  if (args.hit_count) cuda.copy_to_host(&mailbox.hit_count, args.hit_count, 4, ring.streams[0]);
  cuda.record(ring.first_ids, ring.streams[0]);
  if (early) cuda.copy_to_host(call.host_ids, ordered, early * 8, ring.streams[0]);
  cuda.record(ring.all_ids, ring.streams[0]);
  cuda.wait_for_event(ring.first_ids);

  const i64 most = std::min(kPieceRows, kSlotBytes / call.row_bytes);
  i64 end = call.count;
  for (int turn = 0; most; ++turn) {
    const int slot = turn % kSlots;
    cuda.wait_for_event(ring.sent[slot]);
    // Pieces shrink as the two sides close in, so that both finish together.
    const i64 length = std::min(most, (end - std::max<i64>(+mailbox.reached, mailbox.hit_count)) / 2);
    if (length < std::min(most, kLeastPieceRows)) break;
    const i64 start = end - length;
    if (start < early && early <= end) cuda.wait_for_event(ring.all_ids);
    char* buffer = ring.buffer + slot * kSlotBytes;
    const RowArgs rows = {reinterpret_cast<char*>(call.table), call.rows, call.row_bytes, call.host_ids + start, 8, length,
                          buffer, call.row_bytes, 0, 0, call.helpers, 0};
    // A bad id is left for the kernel to report.
    if (fs_gather(&rows) >= 0 || mailbox.reached >= end) break;
    mailbox.claimed = call.count - start;
    GatherArgs staged = {reinterpret_cast<u64>(buffer), length, nullptr, 0, args.positions + start, length, call.out};
    staged.scales = call.scales;
    const Handle side = ring.streams[(turn + 1) % 2];
    launch_gather(call, 2 * call.blocks, side, staged);
    cuda.record(ring.sent[slot], side);
    end = start;
  }
  return call.count - end;
}

}  // namespace

i64 run_gather(const Queue& queue, const GatherCall& call) {
  if (!queue.context) {
    gather_on_cpu(call, queue.threads);
    return 0;
  }
  const InContext context(queue.context);
  const Handle stream = queue.stream;
  GatherArgs args = {call.table, call.rows, call.ids, call.id_bytes, call.positions, call.count,
                     call.out,   call.fault, call.mark};
  args.scales = call.scales;
  args.cache = call.cache;
  args.window = call.window;
  if (call.buckets) {
    order(call, stream, args);
  } else if (call.ascending) {
    args.control = reinterpret_cast<Control*>(call.scratch);
    driver().set_words(args.control, 0, sizeof(Control) / 4, stream);
  }
  if (!call.ring) {
    launch_gather(call, call.blocks, stream, args);
    if (call.wait) driver().wait_for_stream(stream);
    return 0;
  }
  // The caller frees its buffers on return, so nothing may stay queued, even after an error.
  const Handle streams[] = {stream, call.ring->streams[0], call.ring->streams[1]};
  try {
    const i64 shared = share(call, stream, args);
    for (Handle used : streams) driver().wait_for_stream(used);
    return shared;
  } catch (const DriverError&) {
    for (Handle used : streams) driver().wait_for_stream.unchecked(used);
    throw;
  }
}

FS_EXPORT i64 fs_scratch_bytes(i64 count, i64 buckets) {
  return sizeof(Control) + 4 * (round_up(buckets, kBucketStep) + kHitBuckets) + 12 * count;
}

// This and fs_create_ring return a driver error as its negative.
FS_EXPORT i64 fs_run_gather(const Queue* queue, const GatherCall* call) try {
  return run_gather(*queue, *call);
} catch (const DriverError& error) {
  return -error.code;
}

FS_EXPORT i64 fs_ring_bytes() { return kSlots * kSlotBytes + sizeof(Mailbox); }

// Lays a ring over fs_ring_bytes of pinned memory. It lasts as long as the process.
FS_EXPORT i64 fs_create_ring(const Queue* queue, char* pinned) try {
  constexpr unsigned kNonBlocking = 1, kNoTiming = 2;
  const InContext in_context(queue->context);
  Ring ring = {reinterpret_cast<Mailbox*>(pinned + kSlots * kSlotBytes), pinned};
  for (Handle& stream : ring.streams) driver().create_stream(&stream, kNonBlocking, -1);
  for (Handle* event : {&ring.ordered, &ring.first_ids, &ring.all_ids}) driver().create_event(event, kNoTiming);
  for (Handle& event : ring.sent) driver().create_event(&event, kNoTiming);
  return reinterpret_cast<i64>(new Ring(ring));
} catch (const DriverError& error) {
  return -error.code;
}

}  // namespace featstore
