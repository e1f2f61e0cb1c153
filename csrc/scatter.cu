// Writes rows from GPU memory into a pinned table, in pieces of FS_PIECE bytes.
#include "common.h"

using namespace featstore;

struct alignas(FS_PIECE) Piece { u8 bytes[FS_PIECE]; };

struct ScatterArgs {
  Piece* table;
  const i64* rows;  // valid, and stably sorted
  const i64* positions;
  i64 count;
  const Piece* values;
  i64 row_pieces;
};

extern "C" __global__ void __launch_bounds__(1024) scatter(const ScatterArgs args) {
  const i64 stride = static_cast<i64>(gridDim.x) * blockDim.x;
  const i64 total = args.count * args.row_pieces;
  for (i64 slot = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; slot < total; slot += stride) {
    const i64 entry = slot / args.row_pieces;
    const i64 piece = slot % args.row_pieces;
    const i64 row = args.rows[entry];
    // Of repeated ids only the last writes, so that a row is never a mixture.
    if (entry + 1 < args.count && args.rows[entry + 1] == row) continue;
    args.table[row * args.row_pieces + piece] = args.values[args.positions[entry] * args.row_pieces + piece];
  }
}
