"""A partitioned table's rows on this rank's device: its cache, and a window of what that lacks.

Both are laid out as those of any table, and the same kernel reads them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from featstore.distributed.parts import Ids, Part
from featstore.kernels import cpu, cuda, passes
from featstore.kernels.rows import Rows
from featstore.memory import pins
from featstore.tensor import cache, gather, hotness, plan, window
from featstore.tensor.gather import Gatherer

_FILL_BYTES = 256 << 20  # of a cache, in one round
_SLACK = 1024  # for the alignment of an arena's parts
NO_IDS = np.empty(0, np.int64)

Place = Callable[[torch.Tensor], int]  # `Delivery.place`, for one table


def _rows_memory(part: Part, count: int, device: torch.device) -> torch.Tensor:
    nbytes = count * part.row_bytes
    return window.Arena(nbytes + _SLACK, device).take(nbytes).view(count, part.row_bytes)


class Kept:
    """A cache of any host's rows. A plan allocates it, and the next iteration's rounds fill it."""

    @torch.inference_mode(False)  # it is filled in any mode
    def __init__(self, part: Part, request: cache.Request, device: torch.device) -> None:
        assert isinstance(request.budget, int)
        self.length = request.capacity(part, request.budget)
        self.whole = self.length == part.shape[0]
        self.rows, self._filled = _rows_memory(part, self.length, device), 0
        self.index, self.nbytes, words = 0, self.rows.nbytes, None
        self._missing: Ids = NO_IDS
        if self.whole:
            self._missing = np.arange(self.length)
        elif self.length:
            assert request.scores is not None
            mask = hotness.hottest(request.scores, self.length)
            words = torch.from_numpy(hotness.index_of(mask).view(np.int32)).to(device)
            self._missing, self.index = np.flatnonzero(mask), words.data_ptr()
            self.nbytes += words.nbytes
        pins.retire_with(self, device.index, (self.rows, words))

    @classmethod
    def of(cls, gatherer: Gatherer, device: torch.device) -> "Kept | None":
        built = gatherer.table.caches.get(gatherer.request, {}) if gatherer.request else {}
        return built.get(device.index)

    def next_ids(self) -> Ids:
        return self._missing[: max(1, _FILL_BYTES // self.rows.shape[1])]

    def add(self, place: Place) -> None:
        ids = self.next_ids()
        place(self.rows[self._filled : self._filled + len(ids)])
        self._filled += len(ids)
        self._missing = self._missing[len(ids) :] if self._filled < self.length else NO_IDS

    def is_ready(self) -> bool:
        return 0 < self._filled == self.length


class Ordered:
    """The rows of a window. It stands where an `Ahead` does, but no read can do without it.

    Attributes:
        ids: Those of the rows to ask for, ascending.
    """

    def __init__(self, gatherer: Gatherer, lists: Sequence[torch.Tensor]) -> None:
        assert isinstance(gatherer.table, Part)
        self.table, self._gatherer, self._lists = gatherer.table, gatherer, lists
        self._device = device = lists[0].device
        kept = Kept.of(gatherer, device)
        self._kept = kept if kept and kept.is_ready() else None
        self._whole, self.ids = bool(self._kept and self._kept.whole), NO_IDS
        if not self._whole:
            count, runner = self.table.shape[0], passes.Runner(device, gatherer.threads())
            arena = window.Arena(hotness.index_bytes(count) * 3 // 2 + _SLACK, device)
            cached = self._kept.index if self._kept else 0
            self._set = window.RowSet(runner, lists, count, cached, arena)
            arena = window.Arena(self._set.count * self._set.id_type.itemsize + _SLACK, device)
            self.ids = self._set.keep(self._set.count, arena).cpu().numpy()

    def receive(self, place: Place) -> None:
        part, gatherer = self.table, self._gatherer
        self._memory = _rows_memory(part, len(self.ids), self._device)
        gatherer.remote_bytes += place(self._memory) * part.row_bytes
        gatherer.rows_ahead += len(self.ids)
        self._layout = part.own.rows(part.own.open())
        if self._device.type == "cuda":
            # Every row is in the cache or the window, so the kernel needs no table behind them.
            self._layout = self._layout._replace(address=0, length=part.shape[0])
            index = self._device.index
            self._kernel = cuda.Gather(index, self._layout, part.dtype, 0, not self._whole)

    def is_current(self) -> bool:
        return True

    def read(self, batch: int) -> torch.Tensor:
        ids, gatherer = self._lists[batch], self._gatherer
        out = window.room(gatherer, len(ids), self._device)
        if ids.is_cpu:
            held = Rows(self._memory.data_ptr(), len(self.ids), *self._layout[2:])
            slots = torch.from_numpy(self.ids.searchsorted(ids.numpy().astype(self.ids.dtype)))
            cpu.gather(held, slots, out.data_ptr(), out.dtype, gatherer.threads(), True)
            gatherer.rows_ahead -= len(ids)  # a kernel counts those that it finds in a window
        elif len(ids):
            self._launch(ids, out)
        gatherer.count(gather.CPU if ids.is_cpu else gather.KERNEL, len(ids))
        return out

    def _launch(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        kept, hits = self._kept, self._gatherer.hit_counter(self._device.index)
        cached = cuda.CacheArgs(
            kept.rows.data_ptr() if kept else 0, kept.index if kept else 0, hits
        )
        ahead = cuda.NO_WINDOW
        if not self._whole:
            ahead = cuda.WindowArgs(self._memory.data_ptr(), self._set.index.data_ptr())
        where = cuda.Ids.of(ids), out.data_ptr()
        self._kernel.run(self._layout, *where, plan.ON_GPU, (0, 0), False, cached, ahead)
