// Reads text that has nothing but numbers and commas, straight into rows. On anything else it gives
// up, and Arrow reads the file or names the fault. Arrow alone takes three times as long.
#include <charconv>
#include <limits>

#include "common.h"

namespace featstore {
namespace {

constexpr u64 kScales[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};

// Every line ends with a newline, which stops each loop.
const char* read_digits(const char* next, u64& value) {
  for (u8 digit; (digit = *next - '0') < 10; ++next) value = 10 * value + digit;
  return next;
}

// The same, but the first eight at once: how many there are would be a branch that is hard to predict.
const char* read_many_digits(const char* next, const char* end, u64& value) {
  if (end - next <= 8 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__) return read_digits(next, value);
  u64 word;
  memcpy(&word, next, 8);
  word ^= 0x3030303030303030;
  const u64 others = (word | (word + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0;
  const int count = others ? __builtin_ctzll(others) / 8 : 8;
  if (!count) return next;
  word <<= 64 - 8 * count;  // then pairs, fours and all eight are joined
  word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
  word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
  value = value * kScales[count] + static_cast<u32>(word * 10000 + (word >> 32));
  return read_digits(next + count, value);
}

// These return the end of the number, or null.
const char* read(const char* start, const char* end, i32& out) {
  u64 value = 0;
  const char* next = read_many_digits(start, end, value);
  out = value;
  return next > start && next - start <= 10 && value <= std::numeric_limits<i32>::max() ? next : nullptr;
}

const char* read(const char* start, const char* end, f32& out) {
  static constexpr f64 kTens[] = {1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
  const bool negative = *start == '-';
  u64 value = 0;
  const char *first = start + negative, *point = read_digits(first, value);
  const bool has_point = *point == '.';
  const char* next = has_point ? read_many_digits(point + 1, end, value) : point;
  const i64 digits = next - first - has_point;
  if (digits > 0 && digits <= 15 && (*next | 32) != 'e') {  // both are exact, so the quotient is rounded once
    const f32 size = static_cast<i64>(value) / kTens[next - point - has_point];
    out = bit_cast<f32>(bit_cast<u32>(size) | static_cast<u32>(negative) << 31);
    return next;
  }
#ifdef __cpp_lib_to_chars
  f64 wide;
  const auto found = std::from_chars(start, end, wide);
  if (found.ec != std::errc() || !(wide > -3e38 && wide < 3e38)) return nullptr;
  out = wide;
  return found.ptr;
#else
  return nullptr;
#endif
}

template <class Value>
i64 read_rows(const char* next, const char* end, i64 columns, Value* out, i64 room) {
  i64 rows = 0;
  for (; next < end; ++rows) {
    if (rows == room) return -1;
    for (i64 column = 1; column <= columns; ++column) {
      if (!(next = read(next, end, *out++))) return -1;
      next += *next == '\r';
      if (*next++ != (column < columns ? ',' : '\n')) return -1;
    }
  }
  return rows;
}

}  // namespace

// Fills at most `room` rows of float32 or int32. Returns how many there are, or -1.
FS_EXPORT i64 fs_parse_rows(const char* text, i64 size, i64 columns, i64 floats, void* out, i64 room) {
  if (size && text[size - 1] != '\n') return -1;
  if (floats) return read_rows(text, text + size, columns, static_cast<f32*>(out), room);
  return read_rows(text, text + size, columns, static_cast<i32*>(out), room);
}

}  // namespace featstore
