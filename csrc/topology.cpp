// Builds a graph's arrays on CPU threads.
#include <algorithm>
#include <atomic>
#include <new>
#include <vector>

#include "lists.h"
#include "pool.h"

namespace featstore {

// Every field has 8 bytes: featstore/kernels/topology.py packs them in this order.
struct Endpoints {
  const char* data;
  i64 width, stride;

  i64 operator[](i64 edge) const { return id_at(data + edge * stride, width, 0); }
};

struct Edges {
  Endpoints sources, targets;
  i64 count, threads;
};

struct Build {
  Edges edges;
  i64 both_ways, nodes;
  i64* indptr;
  Ids indices, edge_ids;
  u16* low;  // scratch, with one for each of `indices`
};

struct Weigh {
  i64 nodes;
  const i64* indptr;
  Ids edge_ids;  // null: an edge's id is its place
  const void* weights;
  i64 weight_bytes, threads;
  u64* sums;
  i64* eligible;
};

namespace {

constexpr i64 kLeastChunk = 1 << 16;  // edges
constexpr i64 kBuckets = 1 << 10;     // few enough for the cache to hold a line of each

i64 chunks_of(const Edges& edges) { return std::clamp<i64>(edges.count / kLeastChunk, 1, 4 * edges.threads); }

template <class Visit>
void for_edges(const Edges edges, i64 chunk, Visit visit) {
  const i64 step = edges.count / chunks_of(edges) + 1, end = std::min(edges.count, (chunk + 1) * step);
  for (i64 edge = chunk * step; edge < end; ++edge) visit(edge, edges.sources[edge], edges.targets[edge]);
}

template <class Visit>
void for_entries(const Build& build, i64 chunk, Visit visit) {
  const bool both_ways = build.both_ways;
  for_edges(build.edges, chunk, [&](i64 edge, i64 source, i64 target) {
    visit(edge, source, target);
    if (both_ways && source != target) visit(edge, target, source);
  });
}

// Orders one array of a bucket by node. `starts` has each node's first place.
template <class Value>
void order_bucket(Value* values, const u16* low, i64 begin, i64 end, const i64* starts, i64 nodes) {
  std::vector<i64> next(starts, starts + nodes);
  const std::vector<Value> before(values + begin, values + end);
  for (i64 place = begin; place < end; ++place) values[next[low[place]]++] = before[place - begin];
}

void finish_bucket(const Build& build, i64 first, i64 nodes, i64 begin, i64 end) {
  i64* starts = build.indptr + first;  // zero so far
  for (i64 place = begin; place < end; ++place) ++starts[build.low[place]];
  for (i64 node = 0, sum = begin; node < nodes; ++node) {
    const i64 degree = starts[node];
    starts[node] = sum;
    sum += degree;
  }
  for (const Ids& array : {build.indices, build.edge_ids}) {
    if (array.width == 8) order_bucket(static_cast<i64*>(array.data), build.low, begin, end, starts, nodes);
    else order_bucket(static_cast<i32*>(array.data), build.low, begin, end, starts, nodes);
  }
}

}  // namespace

// Writes the lowest id, the highest source, the highest target and the number of self-loops.
FS_EXPORT i64 fs_survey_edges(const Edges* edges, i64* found) {
  struct Survey { i64 lowest = 0, source = -1, target = -1, loops = 0; };
  std::vector<Survey> surveys(chunks_of(*edges));
  parallel_for(surveys.size(), edges->threads, [&](i64 chunk) {
    Survey own;
    for_edges(*edges, chunk, [&](i64, i64 source, i64 target) {
      own = {std::min({own.lowest, source, target}), std::max(own.source, source), std::max(own.target, target),
             own.loops + (source == target)};
    });
    surveys[chunk] = own;
  });
  Survey all;
  for (const Survey& own : surveys) {
    all = {std::min(all.lowest, own.lowest), std::max(all.source, own.source), std::max(all.target, own.target),
           all.loops + own.loops};
  }
  memcpy(found, &all, sizeof(all));
  return 0;
}

// A stable counting sort by target, in two rounds: into buckets of neighbouring nodes, then within
// each. A node's edges so keep the order of their ids, whatever the number of threads.
// The ids must be valid. Returns whether there was enough memory.
FS_EXPORT i64 fs_build_csc(const Build* given) try {
  const Build build = *given;
  i64 shift = 0;
  while (shift < 16 && build.nodes >> shift >= kBuckets) ++shift;
  const i64 buckets = (build.nodes >> shift) + 1, chunks = chunks_of(build.edges), threads = build.edges.threads;
  std::vector<i64> cursors(chunks * buckets), starts(buckets + 1);
  parallel_for(chunks, threads, [&](i64 chunk) {
    i64* counts = cursors.data() + chunk * buckets;
    for_entries(build, chunk, [=](i64, i64, i64 target) { ++counts[target >> shift]; });
  });
  for (i64 bucket = 0, sum = 0; bucket < buckets; starts[++bucket] = sum) {
    for (i64 chunk = 0; chunk < chunks; ++chunk) {
      const i64 count = cursors[chunk * buckets + bucket];
      cursors[chunk * buckets + bucket] = sum;
      sum += count;
    }
  }
  parallel_for(chunks, threads, [&](i64 chunk) {
    i64* next = cursors.data() + chunk * buckets;
    for_entries(build, chunk, [=](i64 edge, i64 source, i64 target) {
      const i64 place = next[target >> shift]++;
      build.indices.set(place, source);
      build.edge_ids.set(place, edge);
      build.low[place] = target & ((1 << shift) - 1);
    });
  });
  std::atomic<bool> enough{true};
  parallel_for(buckets, chunks > 1 ? threads : 1, [&](i64 bucket) {
    const i64 first = bucket << shift;
    try {
      finish_bucket(build, first, std::min<i64>(1 << shift, build.nodes - first), starts[bucket], starts[bucket + 1]);
    } catch (const std::bad_alloc&) {
      enough = false;
    }
  });
  build.indptr[build.nodes] = starts[buckets];
  return enough;
} catch (const std::bad_alloc&) {
  return 0;
}

// Turns finite weights, none negative, into the running sums of draw.h. A row's heaviest edge gets
// 2^52 / degree, and any edge above zero at least 1.
FS_EXPORT i64 fs_weigh_edges(const Weigh* given) {
  const Weigh args = *given;
  const auto weight = [&](i64 place) -> f64 {
    const i64 id = args.edge_ids.data ? args.edge_ids[place] : place;
    return args.weight_bytes == 8 ? static_cast<const f64*>(args.weights)[id] : static_cast<const f32*>(args.weights)[id];
  };
  constexpr i64 kNodes = 1024;
  parallel_for((args.nodes + kNodes - 1) / kNodes, args.threads, [&](i64 task) {
    for (i64 node = task * kNodes; node < std::min(args.nodes, (task + 1) * kNodes); ++node) {
      const i64 begin = args.indptr[node], end = args.indptr[node + 1];
      f64 heaviest = 0;
      for (i64 place = begin; place < end; ++place) heaviest = std::max(heaviest, weight(place));
      u64 sum = 0;
      for (i64 place = begin; place < end; ++place) {
        if (const f64 own = weight(place); own > 0) {
          sum += std::max<u64>(1, own / heaviest * 0x1p52 / (end - begin));
          ++args.eligible[node];
        }
        args.sums[place] = sum;
      }
    }
  });
  return 0;
}

}  // namespace featstore
