"""The threaded CPU kernels of csrc/rows.cpp. They release the GIL, and work after a fork.

Ids are contiguous int32 or int64 tensors on the CPU. A bad one raises `BadId` before any write.
"""

import struct
from collections.abc import Callable

import torch

from featstore.kernels.dtypes import CAST_TYPES, SCALED_TYPES
from featstore.kernels.native import library
from featstore.kernels.rows import BadId, Rows

_CODES = {dtype: code for code, dtype in enumerate(CAST_TYPES)}
_pack = struct.Struct("13q").pack  # `RowArgs` in csrc/rows.h


def _run(
    function: Callable[[bytes], int],
    rows: Rows,
    ids: torch.Tensor,
    batch: tuple[int, int, int, int],
    threads: int,
    fresh: bool = False,
) -> None:
    where = (ids.data_ptr(), ids.element_size(), ids.numel())
    position = function(_pack(*rows[:3], *where, *batch, max(1, threads), fresh, rows.scales))
    if position >= 0:
        raise BadId(int(ids.view(-1)[position]), position)


def check_ids(rows: Rows, ids: torch.Tensor, threads: int) -> None:
    _run(library().fs_check_ids, rows, ids, (0, 0, 0, 0), threads)


def gather(
    rows: Rows, ids: torch.Tensor, out: int, dtype: torch.dtype, threads: int, fresh: bool = False
) -> None:
    """Copy the rows `ids` to the address `out`, cast to `dtype`. `fresh`: it is a new buffer."""
    if rows.decoded is not None:
        source = len(_CODES) + SCALED_TYPES.index(rows.decoded)
        batch = (out, rows.bytes_as(dtype), source, _CODES[dtype])
    elif dtype is rows.dtype:
        batch = (out, rows.row_bytes, 0, 0)
    else:
        batch = (out, rows.bytes_as(dtype), _CODES[rows.dtype], _CODES[dtype])
    _run(library().fs_gather, rows, ids, batch, threads, fresh)


def scatter(rows: Rows, ids: torch.Tensor, values: int, stride: int, threads: int) -> None:
    """Write rows that lie `stride` bytes apart at `values`. Of repeated ids the last wins."""
    _run(library().fs_scatter, rows, ids, (values, stride, 0, 0), threads)


def copy(target: int, source: int, nbytes: int, threads: int, fresh: bool = False) -> None:
    library().fs_copy(target, source, nbytes, max(1, threads), fresh)
