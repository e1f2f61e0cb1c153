"""A plain zero-copy gather, as a baseline: a warp for each row, and the ids as they come."""

import numpy as np
import torch

_SOURCE = """
extern "C" __global__ void gather(
    const float* table, const long long* ids, long long count, long long width, float* out) {
  long long i = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  if (i >= count) return;
  const float* row = table + ids[i] * width;
  // Start on a 128-byte line, so that no line is asked for twice.
  long long lead = (unsigned long long)row % 128 / 4;
  for (long long column = (long long)(threadIdx.x % 32) - lead; column < width; column += 32)
    if (column >= 0) out[i * width + column] = row[column];
}
"""


class Unordered:
    """Reads a float32 table that the GPU can address. It needs CuPy."""

    def __init__(self, table: torch.Tensor) -> None:
        import cupy

        self._kernel = cupy.RawKernel(_SOURCE, "gather")
        self._table = table

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(ids), self._table.shape[1], device="cuda")
        args = (self._table.data_ptr(), ids.data_ptr(), len(ids), out.shape[1], out.data_ptr())
        self._kernel((-(-len(ids) // 8),), (256,), tuple(map(np.int64, args)))
        return out
