"""A cache whose rows lie on all GPUs of a host. distributed/pooling.py makes one.

The workers' shares are mapped side by side, so to a kernel it is one large cache. The hottest of
its rows are also in an ordinary cache on each GPU, which is tried first.
"""

import fcntl
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cuda
from featstore.kernels.rows import Rows
from featstore.memory import gpu_shares, pins, stamps
from featstore.memory.region import Region
from featstore.memory.segment import Segment
from featstore.runtime.driver import CudaError
from featstore.tensor import cache, hotness
from featstore.tensor.table import Table

_NEAR = 0.04  # of a worker's room, for the rows that every GPU has
_PADDING = 128  # a kernel reads whole lines
_ENDED, _FILLED, _STAMP, _HEAD = range(4)  # words of the notes
_NEVER = -1  # as a stamp


# One for all pools: file locks belong to a process, so two threads could seem to be in a deadlock.
_refilling = threading.Lock()


class Placement(NamedTuple):
    shares: list[int]  # bytes, for each worker
    rows: int  # in all shares
    near: list[int]  # each worker's budget for its own copy of the hottest


def place(rows: int, row_bytes: int, budgets: Sequence[int], granule: int) -> Placement:
    """Divide each worker's budget. Where the table fits, what is left over goes to the copies."""
    index = hotness.index_bytes(rows)
    index += granule * (index > granule)  # the allocator's rounding
    granules = [int(max(0, budget - 2 * index) * (1 - _NEAR)) // granule for budget in budgets]
    for _ in range(
        sum(granules) + -(min(rows, cache.MOST_SLOTS) * row_bytes + _PADDING) // granule
    ):
        granules[granules.index(max(granules))] -= 1
    shares = [count * granule for count in granules]
    held = min(rows, cache.MOST_SLOTS, max(0, sum(shares) - _PADDING) // row_bytes)
    near = [max(0, budget - index - share) for budget, share in zip(budgets, shares, strict=True)]
    return Placement(shares, held, near)


class Notes(NamedTuple):
    """What the workers of a pool have in common, in host memory."""

    segment: Segment
    workers: int
    rows: int  # of the table
    held: int

    @classmethod
    def create(cls, table: Table, scores: Table | None, held: int, workers: int) -> "Notes":
        rows = table.shape[0]
        words = _HEAD + workers + stamps.PARTS + hotness.index_bytes(rows) // 8 + held
        notes = cls(
            Segment.create(8 * words, f"the pool's ids for {table.label}"), workers, rows, held
        )
        mask = hotness.hottest(scores, held) if scores and held < rows else np.ones(rows, np.bool_)
        _, replays, _, index, ids = notes.parts()
        replays[:], ids[:] = _NEVER, np.flatnonzero(mask)
        index[:] = hotness.index_of(mask).view(np.int64).reshape(-1)
        return notes

    def parts(self) -> list[npt.NDArray[np.int64]]:
        """The head; for each worker, the stamp under which its CUDA graphs may read the pool; the
        stamps of the table's parts at the last refill; the index; and the ids of the rows.
        """
        sizes = _HEAD, self.workers, stamps.PARTS, hotness.index_bytes(self.rows) // 8, self.held
        words = self.segment.array(0, 8 * sum(sizes)).view(np.int64)
        return np.split(words, np.cumsum(sizes[:-1]))


class Pool:
    """One worker's end. When any worker drops its own, the pool has ended for all."""

    whole = False

    def __init__(
        self,
        table: Table,
        device: int,
        worker: int,
        notes: Notes,
        memory: gpu_shares.Joined,
        share: int,
        near: cache.Cache | None,
    ) -> None:
        region: Region = table.open()
        self._device, self._offset, self._near, self._notes = device, table.offset, near, notes
        self._head, replays, self._snapshot, index, self._ids = notes.parts()
        self._replay, self._stamps = replays[worker : worker + 1], stamps.of(region)
        for pinned in (notes.segment, self._stamps.home(region)):
            if cause := pinned.pin(device):
                raise CudaError(cause)
        words = torch.from_numpy(index).to(device)
        self._rows, self.index = memory.address, words.data_ptr()
        self.length, self.nbytes = notes.held, share + words.nbytes + (near.nbytes if near else 0)
        self.for_graphs: Any = words, notes  # which a replay reads even after the pool has ended
        pins.retire_with(self, device, (memory, self.for_graphs))
        weakref.finalize(self, _end, os.getpid(), self._head, replays).atexit = False  # runs first

    def has_ended(self) -> bool:
        return bool(self._head[_ENDED])

    def arguments(self, rows: Rows, hits: int, capturing: bool) -> cuda.CacheArgs:
        """Bring the pool up to date. After a write, the host waits for that."""
        if capturing:
            replay = self._replay.ctypes.data
            return cuda.CacheArgs(self._rows, self.index, 0, self._stamps.address, replay)
        stamp = self._stamps.whole()
        if not self._head[_FILLED] or self._head[_STAMP] != stamp:
            stamp = self._refill(rows)
        self._replay[0] = stamp
        near = self._near.arguments(rows, 0, False) if self._near else cuda.NO_CACHE
        return cuda.CacheArgs(self._rows, self.index, hits, 0, 0, near.rows, near.words)

    def _refill(self, rows: Rows) -> int:
        """Whoever first reads after a write refills all shares, as their owners may be idle.

        It uses a stream of its own: the caller's may be waiting for a rank that waits for the lock.
        """
        stream = torch.cuda.Stream(self._device, priority=-1)
        with _refilling, torch.cuda.stream(stream):
            fcntl.lockf(self._notes.segment.fd, fcntl.LOCK_EX)  # a kill releases it
            try:
                stamp, now = self._stamps.whole(), self._stamps.snapshot()
                before = self._snapshot if self._head[_FILLED] else None
                spans = cache.changed(self._stamps, before, now, rows, self._offset)
                cache.copy_in(self._device, rows, spans, self._ids, self._rows)
                stream.synchronize()
                self._snapshot[:], self._head[_STAMP], self._head[_FILLED] = now, stamp, 1
            finally:
                stream.synchronize()
                fcntl.lockf(self._notes.segment.fd, fcntl.LOCK_UN)
        return stamp


def _end(pid: int, head: npt.NDArray[np.int64], replays: npt.NDArray[np.int64]) -> None:
    if pid == os.getpid():
        head[_ENDED], replays[:] = 1, _NEVER
