// The passes that list the rows which a window of batches will miss in the cache: once each, and in
// the table's order. They build an index like a cache's. featstore/tensor/window.py runs them.
#pragma once

#include "arguments.h"
#include "lists.h"

namespace featstore {

struct Mark {
  i64 count;
  Ids ids;                 // valid, and not negative
  const IndexWord* cache;  // or null
  IndexWord* index;

  FS_INLINE void apply(i64 i) const {
    const i64 row = ids[i];
    if (!cache || slot_of(cache, row) < 0) set_bits(&index[row / 32].cached, 1u << row % 32);
  }
};

struct Tally {
  i64 count;
  const IndexWord* index;
  u32* tallies;

  FS_INLINE void apply(i64 i) const { tallies[i] = FS_POPCOUNT(index[i].cached); }
};

// Completes the index from the scanned tallies. Rows beyond the first `room` are struck from it.
struct List {
  i64 count;
  IndexWord* index;
  const u32* before;
  i64 room;
  Ids rows;

  FS_INLINE void apply(i64 i) const {
    const u32 marked = index[i].cached;
    u32 left = marked;
    for (i64 slot = before[i]; left && slot < room; left &= left - 1) {
      rows.set(slot++, i * 32 + FS_POPCOUNT(~left & (left - 1)));
    }
    index[i] = {marked ^ left, before[i]};
  }
};

}  // namespace featstore
