"""A fixed set of a table's rows, kept in GPU memory as they are stored."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cuda
from featstore.kernels.rows import Rows
from featstore.memory import budgets, pins, stamps
from featstore.memory.region import Region
from featstore.memory.segment import Segment
from featstore.runtime import gpu_memory
from featstore.runtime.driver import CudaError, get_driver
from featstore.runtime.messages import format_size, warn
from featstore.tensor import hotness
from featstore.tensor.table import Table

_ALIGNMENT = 128
_PAGE, _ROUNDED_FROM = 2 << 20, 10 << 20  # torch rounds blocks from the second up to the first
_OVERHEAD = 2048  # alignment, and a view's hit counter
MOST_SLOTS = 2**32 - 1
_MOST_REFILLS = 64  # launches after a write; beyond that, neighbouring spans are merged
_FILL = cuda.Plan(blocks=32)


class Request:
    """What `cached` was asked for. This travels, and each process builds its caches from it."""

    def __init__(self, budget: budgets.Budget, scores: Table | None, pooled: bool = False) -> None:
        self.budget, self.scores, self.pooled = budget, scores, pooled
        self.declined = False  # a pool was asked for, and the user has been told that there is none
        self.lost = False  # its pool has ended

    def state(self) -> tuple[budgets.Budget, Table | None]:
        if self.pooled:
            raise ValueError("a pooled view cannot be sent or pickled: make it in each worker")
        return self.budget, self.scores

    def capacity(self, table: Table, nbytes: int) -> int:
        """How many rows fit in `nbytes`, beside their index."""
        if table.nbytes <= nbytes:
            return table.shape[0]
        if self.scores is None and nbytes:
            raise ValueError(
                f"{table.label} ({format_size(table.nbytes)}) does not fit a budget of "
                f"{format_size(nbytes)}, so cached() needs hotness: a score for each row, such as "
                "its node's degree"
            )
        if nbytes > _ROUNDED_FROM:
            nbytes = (nbytes - _OVERHEAD) // _PAGE * _PAGE
        room = nbytes - _OVERHEAD - hotness.index_bytes(table.shape[0])
        return min(max(0, room // table.row_bytes), MOST_SLOTS)

    def check(self, table: Table, device: torch.device) -> None:
        """Raise now what building would, as far as that is known without starting CUDA."""
        started = device.type == "cuda" and torch.cuda.is_initialized()
        if isinstance(self.budget, int):
            if started:
                budgets.check_fits(self.budget, device.index, _purpose(table))
            self.capacity(table, self.budget)
        elif started and self.scores is None:
            self.capacity(table, budgets.resolve(self.budget, device.index))


# `join` of distributed/pooling.py, which lies above this layer.
pooling: list[Callable[[Table, Callable[[], Request], torch.device], Request]] = []


def _purpose(table: Table) -> str:
    return f"the cache budget of {table.label}"


class Cache:
    for_graphs = None  # as a `Pool` has

    def __init__(self, table: Table, region: Region, device: int, mask: Any, count: int) -> None:
        """Allocate, and leave the filling to the first `arguments`. No mask means every row."""
        self.whole = mask is None
        self._device, self._offset = device, table.offset
        index_bytes = 0 if self.whole else hotness.index_bytes(table.shape[0])
        row_bytes = count * table.row_bytes
        row_bytes += -row_bytes % _ALIGNMENT
        memory = torch.empty(row_bytes + index_bytes, dtype=torch.uint8, device=device)
        # The block may still be in use by work that this stream queued before it was freed.
        torch.cuda.current_stream(device).synchronize()
        self._rows, self._words = memory.split([row_bytes, index_bytes])
        # The cached rows' ids, for refills, and the stamp of the last refill stay on the host.
        listed = 0 if self.whole else 8 * count
        self._notes = Segment.create(listed + 8, f"the cache's ids for {table.label}")
        self._hot = self._notes.array(0, listed).view(np.int64)
        if not self.whole:
            self._words.copy_(torch.from_numpy(hotness.index_of(mask).view(np.uint8).reshape(-1)))
            self._hot[:] = np.flatnonzero(mask)
        self._stamps = stamps.of(region)
        for pinned in (self._notes, self._stamps.home(region)):
            if cause := pinned.pin(device):
                raise CudaError(cause)
        self._filled = self._notes.cuda_tensor(device, listed, 8).view(torch.int64)
        self._stamp: int | None = None
        self._snapshot: stamps.Snapshot | None = None
        self._refilled: torch.cuda.Event | None = None
        self._lock = threading.Lock()
        self.index = 0 if self.whole else self._words.data_ptr()
        self._addresses = (self._rows.data_ptr(), self.index)
        self.nbytes, self.length = memory.nbytes, count
        pins.retire_with(self, device, (memory, self._notes))

    def has_ended(self) -> bool:
        return False

    def arguments(self, rows: Rows, hits: int, capturing: bool) -> cuda.CacheArgs:
        """Bring the cache up to date for the current stream, without waiting on the host."""
        if capturing:
            stamp, filled = self._stamps.address, self._filled.data_ptr()
            return cuda.CacheArgs(*self._addresses, 0, stamp, filled)
        with self._lock:
            if self._refilled is not None:  # perhaps on another stream
                if self._refilled.query():
                    self._refilled = None
                else:
                    torch.cuda.current_stream(self._device).wait_event(self._refilled)
            if (stamp := self._stamps.whole()) != self._stamp:
                self._refill(rows, stamp)
        return cuda.CacheArgs(*self._addresses, hits)

    def _refill(self, rows: Rows, stamp: int) -> None:
        snapshot = self._stamps.snapshot()
        spans = changed(self._stamps, self._snapshot, snapshot, rows, self._offset)
        copy_in(self._device, rows, spans, None if self.whole else self._hot, self._addresses[0])
        self._filled.fill_(stamp)
        self._refilled = torch.cuda.Event()
        self._refilled.record(torch.cuda.current_stream(self._device))
        self._stamp, self._snapshot = stamp, snapshot


def changed(
    words: stamps.Stamps,
    before: stamps.Snapshot | None,
    now: stamps.Snapshot,
    rows: Rows,
    offset: int,
) -> Iterator[tuple[int, int]]:
    """The runs of rows that were written since a snapshot; without one, all rows."""
    width = rows.row_bytes
    spans = [(0, 2**62)] if before is None else words.changes(before, now, _MOST_REFILLS)
    for start, end in spans:
        yield max(0, (start - offset) // width), min(rows.length, -(-(end - offset) // width))


def copy_in(
    device: int,
    rows: Rows,
    runs: Iterable[tuple[int, int]],
    hot: npt.NDArray[np.int64] | None,
    memory: int,
) -> None:
    """Queue the copy of the cached rows in those runs. `hot` is their pinned ids, or None: all."""
    for first, last in runs:
        raw = Rows(rows.address, rows.length, rows.row_bytes, torch.uint8)
        if hot is None:
            raw = raw._replace(address=raw.address + first * raw.row_bytes, length=last - first)
            ids = cuda.Ids(0, 0, last - first)
        else:
            first, last = np.searchsorted(hot, (first, last)).tolist()
            ids = cuda.Ids(hot.ctypes.data + 8 * first, 8, last - first)
        if ids.length > 0:
            target = memory + first * raw.row_bytes
            kernel = cuda.Gather(device, raw, torch.uint8, target)
            kernel.run(raw, ids, target, _FILL, (0, 0), wait=False)


def find(request: Request, table: Table, region: Region, device: int) -> Cache | None:
    """The request's cache on this GPU, built at first use; None if no row fits."""
    built: dict[int, Cache | None] | None = table.caches.get(request)
    if built is None or device not in built or _has_ended(built[device]):
        if get_driver().is_capturing():
            raise RuntimeError("gather once from a cached view before capturing it in a CUDA graph")
        with _building, torch.inference_mode(False):  # it is refilled in any mode
            built = table.caches.setdefault(request, {})
            if _has_ended(built.get(device)):
                # No cache takes its place: the share is in use until every peer has let go too.
                built[device], request.lost = None, True
                warn(f"a worker has closed the pool of {table.label}, which is now read uncached")
            elif device not in built:
                built[device] = build(request, table, region, device)
    return built[device]


def _has_ended(held: Cache | None) -> bool:
    return held is not None and held.has_ended()


_building = threading.Lock()


def build(request: Request, table: Table, region: Region, device: int) -> Cache | None:
    nbytes = budgets.resolve(request.budget, device)
    explicit = isinstance(request.budget, int)
    if explicit:
        budgets.check_fits(nbytes, device, _purpose(table))
    if request.declined and request.scores is None and nbytes < table.nbytes:
        return None  # only a pool had room for it
    while count := request.capacity(table, nbytes):
        partial = request.scores if count < table.shape[0] else None
        mask = partial and hotness.hottest(partial, count)
        try:
            return Cache(table, region, device, mask, count)
        except CudaError as error:
            warn(f"{table.label} is read without its cache, whose lists cannot be pinned: {error}")
            return None
        except (RuntimeError, MemoryError) as error:
            if not gpu_memory.is_exhaustion(error):
                raise
            if explicit:
                raise budgets.does_not_fit(nbytes, device, _purpose(table)) from None
        # A neighbour came first, or the pool has a cap. Leave the model half of what is left.
        nbytes = gpu_memory.largest_block(min(nbytes, table.nbytes), device) // 2
    if request.budget != 0:
        index = format_size(hotness.index_bytes(table.shape[0]) + _OVERHEAD)
        warn(
            f"{table.label} is read without a cache: {format_size(nbytes)} has no room for a row "
            f"beside the index, which takes {index}"
        )
    return None
