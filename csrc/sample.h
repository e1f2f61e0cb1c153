// The passes of neighbour sampling. expansion.cpp runs them.
#pragma once

#include "draw.h"

namespace featstore {

// For each node of the frontier: its row, and how many edges it will get.
struct Count {
  i64 count;
  Ids nodes;
  const i64* indptr;
  const i64* eligible;  // each node's edges with a weight above zero; null without weights
  Draw draw;
  Row* rows;
  u32* sizes;

  FS_INLINE void apply(i64 i) const {
    const i64 node = nodes[i];
    const Row row = {indptr[node], indptr[node + 1]};
    const i64 size = draw.size(eligible ? eligible[node] : row.end - row.begin);
    rows[i] = row;
    sizes[i] = size < 1ll << 31 ? size : 1ll << 31;  // so many are refused
  }
};

// For each node of the frontier: its edges' places in the graph, and their local target.
struct Pick {
  i64 count;
  Ids nodes;
  const Row* rows;
  const u32* offsets;
  Draw draw;
  u64 key;
  i64 first_local;
  i64* places;
  u32* targets;

  FS_INLINE void apply(i64 i) const {
    const i64 offset = offsets[i], size = offsets[i + 1] - offset;
    if (size) draw.choose(rows[i], size, Random(key, nodes[i]), places + offset);
    for (i64 edge = offset; edge < offset + size; ++edge) targets[edge] = first_local + i;
  }
};

// For each drawn edge: a flag that it is none of the pairs to leave out.
struct Spare {
  i64 count;
  Ids indices;
  const i64* places;
  const u32* targets;
  i64 pair_count;
  const i64* pair_targets;  // local ids, ascending
  const i64* pair_sources;  // the graph's ids, ascending for each target
  u32* flags;

  FS_INLINE void apply(i64 i) const {
    const i64 target = targets[i], source = indices[places[i]];
    const i64 begin = first_above(pair_targets, 0, pair_count, target - 1);
    const i64 after = first_above(pair_sources, begin, first_above(pair_targets, begin, pair_count, target), source);
    flags[i] = after == begin || pair_sources[after - 1] != source;
  }
};

// Enters each id of a list in a hash table. A slot holds only a position in the list, so ids may have
// any width. It ends with the id's lowest position, whatever the order of the threads.
struct Insert {
  static constexpr u32 kEmpty = ~0u;

  i64 count;
  Ids ids;
  u32* table;  // of 2 * count slots
  u32* slots;

  FS_INLINE u32 home(i64 id) const { return (id * Random::kGolden >> 32) * (2 * count) >> 32; }

  FS_INLINE void apply(i64 i) const {
#ifndef __CUDACC__
    if (i + 16 < count) __builtin_prefetch(table + home(ids[i + 16]), 1);
#endif
    const i64 id = ids[i];
    u32 slot = home(id);
    for (u32 held; (held = compare_and_swap(table + slot, kEmpty, i)) != kEmpty;) {
      if (ids[held] == id) {
        if (i < held) lower_to(table + slot, i);
        break;
      }
      slot = slot + 1 < 2 * count ? slot + 1 : 0;
    }
    slots[i] = slot;
  }
};

// Turns each id's slot into its first position, and flags the ids that get a local number. The
// `known` ones at the start all do, so that repeated seeds keep their places.
struct Flag {
  i64 count;
  const u32* table;
  i64 known;
  u32* slots;
  u32* flags;

  FS_INLINE void apply(i64 i) const {
    const u32 first = table[slots[i]];
    slots[i] = first;
    flags[i] = i < known || first == i;
  }
};

// Adds to each node how often a hop is expected to draw it, given the chance that each node is in the
// frontier. An item is a run of edges, so that a hub is shared out. The sums only rank rows for a
// cache, so their rounding may depend on the order of the threads.
struct Spread {
  i64 count;
  i64 run, edges, nodes;
  const i64* indptr;
  Ids indices;
  Draw draw;
  const f32* chances;
  f32* visits;

  FS_INLINE void apply(i64 i) const {
    i64 place = i * run;
    const i64 end = place + run < edges ? place + run : edges;
    for (i64 node = first_above(indptr, 0, nodes, place) - 1; place < end; ++node) {
      const Row row = {indptr[node], indptr[node + 1]};
      const i64 stop = row.end < end ? row.end : end;
      const f32 chance = chances[node];
      for (; chance > 0 && place < stop; ++place) {
        const f32 weight = draw.sums ? draw.weight(row, place) : 1;
        if (!weight) continue;
        const f32 total = draw.sums ? draw.sums[row.end - 1] : row.end - row.begin;
        const f32 share = draw.fanout < 0 ? 1 : draw.fanout * weight / total;
        add_to(visits + indices[place], chance * (share < 1 ? share : 1));
      }
      place = stop;
    }
  }
};

}  // namespace featstore
