// What one GPU thread does in a gather. It is plain C++, so the tests also run it on the CPU.
//
// A row is read as aligned 16-byte chunks, one for each thread, whatever its width and address.
// Rows of 128 bytes or more take whole 128-byte lines of slots, so that no line is split between
// two load instructions and asked for twice over the link.
#pragma once

#include "convert.h"

namespace featstore {

// Where a kernel reports a bad id, in pinned host memory. One 16-byte store keeps the pair together.
struct alignas(16) Fault {
  i64 id;
  u64 mark;  // the caller's mark plus the id's position
};

// Counters in GPU memory, zero when a gather starts.
struct Control {
  u64 next_tile;
  u64 yielded;  // so many entries at the end of the list are delivered by CPU threads
};

// Every field has 8 bytes: featstore/kernels/cuda.py packs them in this order.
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
  i64* progress;     // if set, host memory that learns how far the kernel has come
  u64 yield;         // if set, this launch delivers staged rows, and raises `yielded` to this
};

struct alignas(16) Chunk { u32 words[4]; };

// kAlign divides every row's address, and is at most 128. A store covers kPiece bytes of the source.
template <class From, class To, i64 kRowBytes, int kAlign, int kPiece>
struct Gather {
  static constexpr i64 kUnit = kRowBytes >= 128 ? 128 : 16;
  static constexpr i64 kSpan = kRowBytes + (kAlign < kUnit ? kUnit - kAlign : 0);
  static constexpr i64 kSlots = kSpan <= 16   ? 1
                                : kSpan <= 32 ? 2
                                : kSpan <= 64 ? 4
                                              : (kSpan + 127) / 128 * 8;
  static constexpr int kElements = kPiece / sizeof(From);
  static constexpr i64 kOutBytes = kRowBytes / sizeof(From) * sizeof(To);
  static constexpr int kPackBytes = kElements * sizeof(To);
  struct alignas(kPackBytes < 16 ? kPackBytes : 16) Pack { To values[kElements]; };

  struct Item {
    u64 source;  // address of the chunk; 0 for a bad id, which reads as zeros
    i64 offset;  // of the chunk from the start of its row; may be negative
    char* row;   // in the output; null if this slot has nothing to do
  };

  static FS_INLINE Item locate(const GatherArgs& args, u64 slot) {
    const i64 entry = slot / kSlots;
    const i64 within = slot % kSlots * 16;
    if (entry >= args.count) return {0, 0, nullptr};
    const i64 id = args.ids ? id_at(args.ids, args.id_bytes, entry) : entry;
    const i64 position = args.positions ? args.positions[entry] : entry;
    const i64 row = row_of(id, args.rows);
    Item item = {0, within, args.out + position * kOutBytes};
    if (row >= 0) {
      const u64 start = args.table + row * kRowBytes;
      if (kAlign < kUnit) item.offset -= start % kUnit;
      item.source = start + item.offset;
    } else if (within == 0) {
      report(args.fault, id, args.mark + position);
    }
#ifndef FS_OVERFETCH
    if (item.offset <= -16 || item.offset >= kRowBytes) return {0, 0, nullptr};
#endif
    return item;
  }

  static FS_INLINE Chunk load(const GatherArgs& args, const Item& item) {
    Chunk chunk = {};
    if (!item.source) return chunk;
    const u64 end = args.table + args.rows * kRowBytes;
    if (kAlign >= 16 || (item.source >= args.table && item.source + 16 <= end)) {
      return *reinterpret_cast<const Chunk*>(item.source);
    }
    // The first and last chunk of a table may reach outside it.
    FS_UNROLL
    for (int byte = 0; byte < 16; ++byte) {
      const u64 address = item.source + byte;
      if (address >= args.table && address < end) {
        chunk.words[byte / 4] |= static_cast<u32>(*reinterpret_cast<const u8*>(address)) << byte % 4 * 8;
      }
    }
    return chunk;
  }

  static FS_INLINE void store(const Item& item, const Chunk& chunk) {
    if (!item.row) return;
    From values[16 / sizeof(From)];
    memcpy(values, &chunk, 16);
    FS_UNROLL
    for (int piece = 0; piece < 16 / kPiece; ++piece) {
      const i64 offset = item.offset + piece * kPiece;
      if (offset < 0 || offset >= kRowBytes) continue;
      Pack pack;
      FS_UNROLL
      for (int i = 0; i < kElements; ++i) pack.values[i] = convert<To>(values[piece * kElements + i]);
      reinterpret_cast<Pack*>(item.row)[offset / kPiece] = pack;
    }
  }

  static FS_INLINE void report(Fault* fault, i64 id, u64 mark) {
#ifdef __CUDACC__
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(fault), "l"(id), "l"(mark));
#else
    *fault = {id, mark};
#endif
  }
};

}  // namespace featstore
