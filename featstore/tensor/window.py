"""One table's rows for a window of batches, fetched to the GPU before they are asked for.

One batch is too sparse in a large table to fill the link. A window's rows are dense enough, and
a row that several batches share, or that the window before holds, crosses only once. What a window
lacks, or holds from before a write, is read from the table instead: it changes how fast rows
arrive, never which.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from featstore.kernels import cuda, passes
from featstore.kernels.rows import Rows
from featstore.memory import stamps
from featstore.tensor import hotness
from featstore.tensor.gather import Gatherer, Repeat
from featstore.tensor.route import route_of

_ALIGNMENT = 256


class Arena:
    """One allocation, handed out in aligned parts. Its size repeats, so the allocator reuses it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.left, self.device = nbytes // _ALIGNMENT * _ALIGNMENT, device
        self._memory = torch.empty(self.left, dtype=torch.uint8, device=device)

    def take(self, nbytes: int) -> torch.Tensor:
        start = len(self._memory) - self.left
        self.left -= nbytes + -nbytes % _ALIGNMENT
        return self._memory[start : start + nbytes]


class RowSet:
    """The distinct rows of some id lists that a cache lacks, with an index like a cache's."""

    def __init__(
        self,
        runner: passes.Runner,
        lists: Sequence[torch.Tensor],
        rows: int,
        cache: int,
        arena: Arena,
    ) -> None:
        """`rows` is the table's length. `cache` is the address of the cache's index, or 0."""
        index = self.index = arena.take(hotness.index_bytes(rows))
        self._runner, self._words, self.id_type = runner, index.nbytes // 8, passes.id_type(rows)
        counts, addresses, widths = np.array([(len(a), *passes.ids_of(a)) for a in lists]).T
        self._before = arena.take(4 * self._words + 4).view(torch.int32)
        runner.run("Fill", 2 * self._words, to=index.data_ptr(), value=0)
        runner.run("Mark", counts, ids=(addresses, widths), cache=cache, index=index.data_ptr())
        runner.run("Tally", self._words, index=index.data_ptr(), tallies=self._before.data_ptr())
        self.count = runner.scan(self._before)

    def keep(self, count: int, arena: Arena) -> torch.Tensor:
        """Finish the index for the lowest `count` rows, and list them in order."""
        rows = arena.take(count * self.id_type.itemsize).view(self.id_type)
        self._runner.run(
            "List",
            self._words,
            index=self.index.data_ptr(),
            before=self._before.data_ptr(),
            room=count,
            rows=passes.ids_of(rows),
        )
        return rows


class Ahead:
    """Call `claim` and then `fetch`. Keep this until the GPU has run what `read` has queued.

    Attributes:
        nbytes: What it would claim of an arena that had room.
    """

    nbytes: int

    def __init__(self, gatherer: Gatherer, lists: Sequence[torch.Tensor]) -> None:
        self.table, self._gatherer, self._lists = gatherer.table, gatherer, lists
        self._region, self._device = self.table.open(), lists[0].device
        self._stamps = stamps.of(self._region)
        self.stamp = self._stamps.whole()

    def is_current(self) -> bool:
        return self._stamps.whole() == self.stamp

    def claim(self, arena: Arena) -> bool:
        """Take memory for the rows, unless there is too little to be of use."""
        raise NotImplementedError

    def carry(self, earlier: object) -> None:
        """Before `fetch`: queue the copy of those rows that an earlier window has fetched."""

    def fetch(self) -> None:
        """Queue the rows' copy on the current stream."""
        raise NotImplementedError

    def read(self, batch: int) -> torch.Tensor:
        """A batch's rows, in new memory of the current stream."""
        raise NotImplementedError


class _Cached(Ahead):
    """Reads rows that are all on the GPU. By itself, it serves a table that is cached whole."""

    nbytes, _window = 0, cuda.NO_WINDOW

    def __init__(self, gatherer: Gatherer, lists: Sequence[torch.Tensor]) -> None:
        super().__init__(gatherer, lists)
        self._addresses = list(map(cuda.Ids.of, lists))
        self._repeat: Repeat | None = None

    def claim(self, arena: Arena) -> bool:
        return True

    def fetch(self) -> None:
        pass

    def read(self, batch: int) -> torch.Tensor:
        gatherer, device, ids = self._gatherer, self._device, self._addresses[batch]
        self._repeat = self._repeat or Repeat(gatherer, device.index, self._window)
        out = room(gatherer, ids.length, device)
        if self._repeat.run(ids, out.data_ptr()):
            return out
        return gatherer.to_gpu(self._lists[batch], device, out.dtype, out, False, self._window)


class _Folded(_Cached):
    """Holds the misses once each, as they are stored. A read puts them together with the hits."""

    def __init__(
        self, gatherer: Gatherer, lists: Sequence[torch.Tensor], rows: RowSet, blocks: int
    ) -> None:
        super().__init__(gatherer, lists)
        self._plan = cuda.Plan(blocks, ascending=True)
        self._rows, self._width = rows, self.table.row_bytes + rows.id_type.itemsize
        self.nbytes = rows.count * self._width

    def claim(self, arena: Arena) -> bool:
        if 2 * arena.left < self.nbytes:  # an ordered gather for each batch is then faster
            return False
        count = min(self._rows.count, max(0, arena.left - _ALIGNMENT) // self._width)
        self._ids = self._rows.keep(count, arena)
        self._memory = arena.take(count * self.table.row_bytes)
        self._window = cuda.WindowArgs(self._memory.data_ptr(), self._rows.index.data_ptr())
        return True

    def carry(self, earlier: object) -> None:
        if isinstance(earlier, _Folded) and earlier.table is self.table and earlier.is_current():
            passes.Runner(self._device, 1).run(
                "Carry",
                len(self._ids),
                rows=passes.ids_of(self._ids),
                struck=self.table.shape[0],
                row_bytes=self.table.row_bytes,
                earlier=earlier._window,
                to=self._memory.data_ptr(),
                carried=self._gatherer.hit_counter(self._device.index) + 8,
            )

    def fetch(self) -> None:
        if len(self._ids):
            raw = Rows(*self.table.rows(self._region)[:3], torch.uint8)
            target = self._memory.data_ptr()
            kernel = cuda.Gather(self._device.index, raw, torch.uint8, target)
            kernel.run(raw, cuda.Ids.of(self._ids), target, self._plan, (0, 0), wait=False)
            self._gatherer.rows_ahead += len(self._ids)


class _Joined(Ahead):
    """One gather for all batches, where an index would outweigh the rows, as it does for labels,
    and for a table that cannot be pinned.
    """

    def __init__(self, gatherer: Gatherer, lists: Sequence[torch.Tensor]) -> None:
        super().__init__(gatherer, lists)
        self._shape = (sum(map(len, lists)), *self.table.shape[1:])
        self.nbytes = math.prod(self._shape) * self.table.dtype.itemsize

    def claim(self, arena: Arena) -> bool:
        if self.nbytes > arena.left:
            return False
        self._out = arena.take(self.nbytes).view(self.table.dtype).view(self._shape)
        self._parts = self._out.split_with_sizes(list(map(len, self._lists)))
        return True

    def fetch(self) -> None:
        ids = torch.cat(list(self._lists))
        if ids.is_cpu:
            self._gatherer.to_cpu(ids, self.table.dtype, self._out)
        else:
            self._gatherer.to_gpu(ids, self._device, self.table.dtype, self._out, False)

    def read(self, batch: int) -> torch.Tensor:
        return self._parts[batch].clone()


def room(gatherer: Gatherer, count: int, device: torch.device) -> torch.Tensor:
    """For a batch's rows. The block's size seldom changes, as the allocator keeps some of each."""
    if not count <= gatherer.block_rows <= count * 3 // 2:
        gatherer.block_rows = count + count // 8
    table = gatherer.table
    block = torch.empty((gatherer.block_rows, *table.shape[1:]), dtype=table.dtype, device=device)
    return block.resize_(count, *table.shape[1:])


def gather(gatherer: Gatherer, ids: torch.Tensor, wait: bool) -> torch.Tensor:
    """A batch's rows, without a window."""
    out = room(gatherer, ids.numel(), ids.device)
    return gatherer.to_gpu(ids, ids.device, out.dtype, out, wait)


def prepare(
    gatherer: Gatherer, lists: Sequence[torch.Tensor], arena: Arena, blocks: int
) -> Ahead | None:
    """Find what batches with these valid ids will need, for `blocks` to fetch. None: nothing."""
    table, device = gatherer.table, lists[0].device
    wanted = sum(map(len, lists)) * table.row_bytes
    if not wanted:
        return None
    if device.type == "cpu":
        return _Joined(gatherer, lists) if table.open().on_disk else None
    cache = gatherer.build_cache(device)
    if cache and cache.whole:
        return _Cached(gatherer, lists)
    index_bytes, region = hotness.index_bytes(table.shape[0]), table.open()
    if index_bytes <= min(wanted, arena.left // 3 - _ALIGNMENT):
        route = route_of(table, device.index)
        if route.kernel(region, table.rows(region), table.dtype, 0, window=True):
            runner, cached = passes.Runner(device, 1), cache.index if cache else 0
            rows = RowSet(runner, lists, table.shape[0], cached, arena)
            return _Folded(gatherer, lists, rows, blocks)
    return _Joined(gatherer, lists)
