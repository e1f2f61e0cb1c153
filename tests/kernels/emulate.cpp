// Runs the gather kernel's threads one after another on the CPU. CASES lists the row shapes.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <sanitizer/asan_interface.h>

#include "gather.h"

using namespace featstore;

template <class From, class To, i64 kRowBytes, int kAlign, int kPiece, bool kWindow>
void check(const char* name, u64 table_offset, u64 out_offset) {
  using Rows = Gather<From, To, kRowBytes, kAlign, kPiece, kWindow>;
  constexpr i64 kRows = 131, kWidth = kRowBytes / sizeof(From), kBad = kRows;
  std::vector<i64> ids;
  std::vector<u32> positions;
  for (i64 id = -kRows; id <= kBad; ++id) ids.push_back(id);
  const i64 count = ids.size();
  for (i64 entry = 0; entry < count; ++entry) positions.push_back(count - 1 - entry);

  // Both buffers end where their allocation does, so the sanitizer sees any access past them.
  void *table_block, *out_block;
  if (posix_memalign(&table_block, 128, table_offset + kRows * kRowBytes)) abort();
  if (posix_memalign(&out_block, 128, out_offset + count * Rows::kOutBytes)) abort();
  char* table = static_cast<char*>(table_block) + table_offset;
  char* out = static_cast<char*>(out_block) + out_offset;
  for (i64 byte = 0; byte < kRows * kRowBytes; ++byte) table[byte] = rand() % 64;
  memset(out, 0x77, count * Rows::kOutBytes);
  ASAN_POISON_MEMORY_REGION(table_block, table_offset);

  Fault fault = {};
  GatherArgs args = {reinterpret_cast<u64>(table), kRows, ids.data(), 8, positions.data(), count, out, &fault, 1000};
  std::vector<Scale> scales;
  for (i64 column = 0; column < kWidth; ++column) scales.push_back({0.5f + column, -3.0f * column});
  args.scales = scales.data();
  const auto read = [&](From value, i64 column) {
    if constexpr (kScaled<From>) return decode<To>(value, scales[column]); else return convert<To>(value);
  };
  Hits hits = {};
  const auto run = [&](const GatherArgs& call) {
    for (u64 slot = 0; slot < call.count * Rows::kSlots + 100u; ++slot) {
      const auto item = Rows::locate(call, 0, call.count, slot, call.cache.rows, hits);
      Rows::store(call, item, Rows::load(call, item));
    }
  };

  // Every third row comes from a cache, every twelfth from its near copy, and of the others every
  // second from a window.
  IndexWord indexes[4][(kRows + 31) / 32] = {};
  const auto hold_every = [&](i64 step, IndexWord* index) {
    char* held = static_cast<char*>(aligned_alloc(128, ((kRows + step - 1) / step * kRowBytes + 127) / 128 * 128));
    for (i64 row = 0; row < kRows; ++row) {
      if (row % 32 == 0) index[row / 32].before = (row + step - 1) / step;
      if (row % step) continue;
      index[row / 32].cached |= 1u << row % 32;
      memcpy(held + row / step * kRowBytes, table + row * kRowBytes, kRowBytes);
    }
    return held;
  };
  char *cache = hold_every(3, indexes[0]), *window = hold_every(2, indexes[1]), *near = hold_every(12, indexes[3]);
  for (i64 row = 0; row < kRows; row += 12) memset(cache + row / 3 * kRowBytes, 0x55, kRowBytes);
  args.cache = {reinterpret_cast<u64>(cache), indexes[0], nullptr, nullptr, nullptr, reinterpret_cast<u64>(near), indexes[3]};
  args.window = {reinterpret_cast<u64>(window), indexes[1]};
  run(args);

  bool right = fault.id == kBad && fault.mark == 1000 && hits.cache == 2 * 44 && hits.window == kWindow * 2 * 44;
  for (i64 entry = 0; entry < count; ++entry) {
    const From* row = reinterpret_cast<From*>(table) + (ids[entry] + kRows) % kRows * kWidth;
    for (i64 column = 0; column < kWidth; ++column) {
      const To wanted = ids[entry] == kBad ? To{} : read(row[column], column);
      right &= !memcmp(&wanted, reinterpret_cast<To*>(out) + positions[entry] * kWidth + column, sizeof(To));
    }
  }

  // With nowhere to report it, a bad id is passed over.
  memset(out, 0x77, Rows::kOutBytes);
  run({reinterpret_cast<u64>(table), kRows, &*std::find(ids.begin(), ids.end(), kBad), 8, nullptr, 1, out});
  for (i64 byte = 0; byte < Rows::kOutBytes; ++byte) right &= out[byte] == 0x77;

  // With no ids, as for staged rows, entry i reads row i.
  memset(out, 0x77, count * Rows::kOutBytes);
  GatherArgs staged = {reinterpret_cast<u64>(table), kRows, nullptr, 0, nullptr, kRows, out};
  staged.scales = scales.data();
  staged.window = {0, indexes[2]};
  run(staged);
  for (i64 element = 0; element < kRows * kWidth; ++element) {
    const To wanted = read(reinterpret_cast<From*>(table)[element], element % kWidth);
    right &= !memcmp(&wanted, reinterpret_cast<To*>(out) + element, sizeof(To));
  }
  right &= out[kRows * Rows::kOutBytes] == 0x77;
  printf("%s %s\n", right ? "right" : "wrong", name);
  free(table_block);
  free(out_block);
  free(cache);
  free(near);
  free(window);
}

int main() {
#include CASES
}
