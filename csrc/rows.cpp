// The CPU twins of the gather and scatter kernels, as a C interface for ctypes.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "convert.h"
#include "pool.h"

#define FS_EXPORT extern "C" __attribute__((visibility("default")))

namespace featstore {

// Every field has 8 bytes: featstore/kernels/cpu.py packs them in this order.
struct RowArgs {
  char* table;
  i64 rows;
  i64 row_bytes;
  const void* ids;
  i64 id_bytes;
  i64 count;
  char* batch;  // the output of a gather, or the values of a scatter
  i64 batch_row_bytes;
  i64 from, to;  // places in FS_CAST_TYPES; equal for a plain copy
  i64 threads;
  i64 flags;
};

namespace {

constexpr i64 kStream = 1;  // the batch will be read by a GPU, so keep it out of the CPU's caches
constexpr i64 kFresh = 2;   // the batch is newly allocated
constexpr i64 kTaskBytes = 64 << 10;
constexpr i64 kHugePage = 2 << 20;

using Move = void (*)(char* to, const char* from, i64 bytes);

template <class From, class To>
void cast_row(char* __restrict to, const char* __restrict from, i64 bytes) {
  const i64 count = bytes / sizeof(From);
  for (i64 i = 0; i < count; ++i) {
    reinterpret_cast<To*>(to)[i] = convert<To>(reinterpret_cast<const From*>(from)[i]);
  }
}

template <class From>
Move cast_from(i64 to) {
#define FS_CASE(To) cast_row<From, To>,
  static constexpr Move casts[] = {FS_CAST_TYPES(FS_CASE)};
#undef FS_CASE
  return casts[to];
}

Move find_cast(i64 from, i64 to) {
#define FS_CASE(From) cast_from<From>,
  static constexpr Move (*sources[])(i64) = {FS_CAST_TYPES(FS_CASE)};
#undef FS_CASE
  return sources[from](to);
}

// Scattered rows miss every cache, so the loop asks for rows well before it copies them.
template <class Id, class Mover>
void gather_range(const RowArgs& args, i64 begin, i64 end, Mover move) {
  const Id* ids = static_cast<const Id*>(args.ids);
  const char* table = args.table;
  char* out = args.batch;
  const i64 rows = args.rows, row_bytes = args.row_bytes, out_bytes = args.batch_row_bytes;
  const i64 tune = args.flags >> 8;
  const i64 hinted = std::min<i64>(row_bytes, tune & 0xffff ? tune & 0xffff : 512);
  const i64 ahead = std::clamp<i64>((tune >> 16 ? tune >> 16 : 4096) / hinted, 2, 32);
  const auto source = [=](i64 i) { return table + (ids[i] < 0 ? ids[i] + rows : ids[i]) * row_bytes; };
  for (i64 i = begin - ahead; i < end; ++i) {
    if (i + ahead < end) {
      const u64 next = reinterpret_cast<u64>(source(i + ahead));
      for (u64 line = next & ~63ull; line < next + hinted; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
    }
    if (i >= begin) move(out + i * out_bytes, source(i), row_bytes);
  }
}

template <int kBytes>
struct CopyFixed {
  void operator()(char* to, const char* from, i64) const { memcpy(to, from, kBytes); }
};

template <class Id>
void gather_range(const RowArgs& args, i64 begin, i64 end) {
  if (args.from != args.to) return gather_range<Id>(args, begin, end, find_cast(args.from, args.to));
#ifdef __SSE2__
  if (args.flags & kStream && (args.row_bytes | reinterpret_cast<u64>(args.batch)) % 16 == 0) {
    gather_range<Id>(args, begin, end, [](char* to, const char* from, i64 bytes) {
      for (i64 i = 0; i < bytes; i += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
      }
    });
    return _mm_sfence();
  }
#endif
  switch (args.row_bytes) {
    case 1: return gather_range<Id>(args, begin, end, CopyFixed<1>());
    case 2: return gather_range<Id>(args, begin, end, CopyFixed<2>());
    case 4: return gather_range<Id>(args, begin, end, CopyFixed<4>());
    case 8: return gather_range<Id>(args, begin, end, CopyFixed<8>());
    case 16: return gather_range<Id>(args, begin, end, CopyFixed<16>());
    case 32: return gather_range<Id>(args, begin, end, CopyFixed<32>());
    case 64: return gather_range<Id>(args, begin, end, CopyFixed<64>());
  }
  gather_range<Id>(args, begin, end, [](char* to, const char* from, i64 bytes) { memcpy(to, from, bytes); });
}

template <class Id>
i64 first_bad(const Id* ids, i64 begin, i64 end, i64 rows) {
  for (i64 i = begin; i < end; ++i) {
    if (row_of(ids[i], rows) < 0) return i;
  }
  return -1;
}

i64 first_bad(const RowArgs& args, i64 begin, i64 end) {
  return args.id_bytes == 8 ? first_bad(static_cast<const i64*>(args.ids), begin, end, args.rows)
                            : first_bad(static_cast<const i32*>(args.ids), begin, end, args.rows);
}

// Page faults cost a large new output more than its copying does.
void ask_for_huge_pages(char* start, i64 bytes) {
  const u64 begin = (reinterpret_cast<u64>(start) + kHugePage - 1) / kHugePage * kHugePage;
  const u64 end = (reinterpret_cast<u64>(start) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// Splits [0, count) into tasks. In a huge output each task has pages of its own to fault in.
template <class Body>
void for_ranges(i64 count, i64 item_bytes, i64 threads, bool fresh, const Body& body) {
  const bool huge = fresh && count * item_bytes >= 4 * kHugePage * threads;
  const i64 step = std::max<i64>(1, (huge ? 2 * kHugePage : kTaskBytes) / item_bytes);
  parallel_for((count + step - 1) / step, threads,
               [&](i64 task) { body(task * step, std::min(count, (task + 1) * step)); });
}

}  // namespace

// The position of the first id out of range, or -1.
FS_EXPORT i64 fs_check_ids(const RowArgs* args) {
  std::atomic<bool> found{false};
  for_ranges(args->count, 2, args->threads, false, [&](i64 begin, i64 end) {
    if (first_bad(*args, begin, end) >= 0) found = true;
  });
  return found ? first_bad(*args, 0, args->count) : -1;
}

// Gather and scatter return what fs_check_ids does, and write nothing unless that is -1.
FS_EXPORT i64 fs_gather(const RowArgs* args) {
  const i64 bad = fs_check_ids(args);
  if (bad >= 0 || args->row_bytes == 0) return bad;
  const i64 bytes = args->count * args->batch_row_bytes;
  const bool fresh = args->flags & kFresh && bytes >= 2 * kHugePage;
  if (fresh) ask_for_huge_pages(args->batch, bytes);
  // However narrow a row is, reading it costs a cache line.
  const i64 cost = std::max<i64>(args->batch_row_bytes, 64);
  for_ranges(args->count, cost, args->threads, fresh, [&](i64 begin, i64 end) {
    if (args->id_bytes == 8) gather_range<i64>(*args, begin, end); else gather_range<i32>(*args, begin, end);
  });
  return -1;
}

// Each task owns some of the table's rows and walks all ids, so the last of repeated ids wins.
FS_EXPORT i64 fs_scatter(const RowArgs* args) {
  const i64 bad = fs_check_ids(args);
  if (bad >= 0) return bad;
  const bool worth_threads = args->row_bytes >= 32 && args->count * args->row_bytes >= 16 * kTaskBytes;
  const u64 owners = worth_threads ? std::max<i64>(args->threads, 1) : 1;
  parallel_for(owners, owners, [&](u64 owner) {
    for (i64 i = 0; i < args->count; ++i) {
      const i64 row = row_of(id_at(args->ids, args->id_bytes, i), args->rows);
      const u32 hash = static_cast<u32>(row >> 3) * 0x9e3779b1u;
      if ((hash * owners) >> 32 != owner) continue;
      memcpy(args->table + row * args->row_bytes, args->batch + i * args->batch_row_bytes, args->row_bytes);
    }
  });
  return -1;
}

// A threaded memcpy.
FS_EXPORT void fs_copy(char* to, const char* from, i64 bytes, i64 threads, i64 flags) {
  const bool fresh = flags & kFresh && bytes >= 2 * kHugePage;
  if (fresh) ask_for_huge_pages(to, bytes);
  for_ranges(bytes, 1, threads, fresh, [&](i64 begin, i64 end) { memcpy(to + begin, from + begin, end - begin); });
}

}  // namespace featstore
