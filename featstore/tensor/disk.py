"""Reads rows of a table that is larger than memory: in the file's order, and asked for ahead."""

import mmap
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cpu
from featstore.kernels.rows import Rows
from featstore.memory import segment

_MOST_ROWS = 1 << 13  # in a piece, so that the pages of two stay in memory until they are read
_BUFFER_BYTES = 8 << 20
_MOST_BYTES = 128 << 10  # that the kernel is sure to read for one request


def in_order(
    rows: Rows, ids: torch.Tensor, most: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pieces of at most `most` valid ids, each with its positions among all of them."""
    wanted = ids.numpy().reshape(-1).astype(np.int64) % max(1, rows.length)
    positions, step = wanted.argsort(), min(most, _MOST_ROWS)
    wanted = wanted[positions]
    _ask_for(rows, wanted[:step])
    for start in range(0, len(wanted), step):
        _ask_for(rows, wanted[start + step : start + 2 * step])
        yield (
            torch.from_numpy(wanted[start : start + step]),
            torch.from_numpy(positions[start : start + step]),
        )


def gather(rows: Rows, ids: torch.Tensor, out: torch.Tensor, threads: int) -> None:
    """Fill a CPU tensor."""
    cpu.check_ids(rows, ids, threads)
    if not out.numel():
        return
    width = rows.bytes_as(out.dtype)
    buffer = np.empty((min(ids.numel(), max(1, _BUFFER_BYTES // width)), width), np.uint8)
    target = Rows(out.data_ptr(), ids.numel(), width, torch.uint8)
    for piece, positions in in_order(rows, ids, len(buffer)):
        cpu.gather(rows, piece, buffer.ctypes.data, out.dtype, threads)
        cpu.scatter(target, positions, buffer.ctypes.data, width, threads)


def _ask_for(rows: Rows, ascending: npt.NDArray[np.int64]) -> None:
    """Start the disk's reads together. Page faults would wait for them one by one."""
    if not len(ascending):
        return
    starts = rows.address + ascending * rows.row_bytes
    first, last = starts // mmap.PAGESIZE, (starts + rows.row_bytes - 1) // mmap.PAGESIZE
    apart = (first[1:] > last[:-1] + 1) | (np.diff(starts // _MOST_BYTES) > 0)
    runs = first[np.r_[True, apart]].tolist(), last[np.r_[apart, True]].tolist()
    for low, high in zip(*runs, strict=True):
        segment.advise(low * mmap.PAGESIZE, (high - low + 1) * mmap.PAGESIZE, mmap.MADV_WILLNEED)
