// Runs the gather kernel's threads one after another on the CPU. CASES lists the row shapes.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <sanitizer/asan_interface.h>

#include "gather.h"

using namespace featstore;

template <class From, class To, i64 kRowBytes, int kAlign, int kPiece>
void check(const char* name, u64 table_offset, u64 out_offset) {
  using Rows = Gather<From, To, kRowBytes, kAlign, kPiece>;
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
  const GatherArgs args = {
      reinterpret_cast<u64>(table), kRows, ids.data(), 8, positions.data(), count, out, &fault, 1000};
  for (u64 slot = 0; slot < count * Rows::kSlots + 100u; ++slot) {
    const auto item = Rows::locate(args, slot);
    Rows::store(item, Rows::load(args, item));
  }

  bool right = fault.id == kBad && fault.mark == 1000;
  for (i64 entry = 0; entry < count; ++entry) {
    const From* row = reinterpret_cast<From*>(table) + (ids[entry] + kRows) % kRows * kWidth;
    for (i64 column = 0; column < kWidth; ++column) {
      const To wanted = ids[entry] == kBad ? To{} : convert<To>(row[column]);
      right &= !memcmp(&wanted, reinterpret_cast<To*>(out) + positions[entry] * kWidth + column, sizeof(To));
    }
  }

  // With no ids, as for staged rows, entry i reads row i.
  memset(out, 0x77, count * Rows::kOutBytes);
  const GatherArgs staged = {reinterpret_cast<u64>(table), kRows, nullptr, 0, nullptr, kRows, out};
  for (u64 slot = 0; slot < kRows * Rows::kSlots + 100u; ++slot) {
    const auto item = Rows::locate(staged, slot);
    Rows::store(item, Rows::load(staged, item));
  }
  for (i64 element = 0; element < kRows * kWidth; ++element) {
    const To wanted = convert<To>(reinterpret_cast<From*>(table)[element]);
    right &= !memcmp(&wanted, reinterpret_cast<To*>(out) + element, sizeof(To));
  }
  right &= out[kRows * Rows::kOutBytes] == 0x77;
  printf("%s %s\n", right ? "right" : "wrong", name);
  free(table_block);
  free(out_block);
}

int main() {
#include CASES
}
