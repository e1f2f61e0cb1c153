"""Copies batches out of a window for the trainer.

Whatever the trainer is given is allocated and filled on the trainer's own stream, from a window
that the pipeline keeps until that stream has passed. So no memory crosses streams, and nothing
rests on `record_stream`, which RMM's allocator ignores.

Python that runs between two steps finds the CPU's caches cold, and takes three times as long. So
as much as can be is done for a whole window at once.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from featstore.graph.batch import Batch
from featstore.kernels import cuda, passes
from featstore.loading.cards import Card
from featstore.loading.reads import Read
from featstore.loading.sources import Item
from featstore.runtime import forks
from featstore.runtime.driver import CudaError
from featstore.tensor import window as rows_ahead
from featstore.tensor.table import Table

if TYPE_CHECKING:
    from featstore.loading.fetcher import Fetcher


_AS_IT_IS = contextlib.nullcontext()


def mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # waiting for it takes no core
    event.record(stream)
    return event


class Fetched(Protocol):
    """One table's rows for a window; see `Ahead`."""

    @property
    def table(self) -> Table: ...
    def is_current(self) -> bool: ...
    def read(self, batch: int) -> torch.Tensor: ...


class Window:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.ahead: Mapping[Read, Fetched] = {}
        self.fetched: torch.cuda.Event | None = None
        self.streams: dict[int, torch.cuda.Stream] = {}  # on which batches were handed over
        self.passed: list[torch.cuda.Event] = []
        self.taken, self.spent = 0, False
        self._copies: dict[tuple[int, int], Batch] = {}  # by index and stream

    def clear(self) -> None:
        self.items, self.ahead, self._copies = [], {}, {}

    def wait(self) -> None:
        """Until no GPU work uses its memory."""
        if self.fetched is not None:
            self.fetched.synchronize()
        for stream in self.streams.values():
            stream.synchronize()

    def lend(self, later: Mapping[Read, rows_ahead.Ahead], stream: torch.cuda.Stream) -> None:
        """Pass rows on to the next window, on the stream that has fetched them."""
        held = self.ahead
        try:
            for read in later.keys() & held.keys():
                later[read].carry(held[read])
        finally:
            self.fetched = mark(stream)
            if self.ahead is not held:  # `shed` may have waited for the event before
                self.fetched.synchronize()

    def shed(self) -> None:
        """Give up the rows that were fetched ahead."""
        held, self.ahead = self.ahead, {}
        try:
            if held:
                self.wait()
        except BaseException:  # the GPU may still be using them
            self.ahead = held
            raise

    def take(self, fetcher: "Fetcher", card: Card | None, whole: bool) -> Batch:
        """The next batch. Unless the window is `whole`, its rows may still be on their way."""
        views, index = fetcher.store._open(), self.taken
        given, bounds = self.items[index]
        if card is not None and fetcher.measure is None:
            fetcher.cover(given)
        self.taken += 1
        batch = self._copy(index, card.device) if card else given._map(lambda tensor: tensor)
        for read in fetcher.reads:
            ahead = self.ahead.get(read) if whole else None
            view = views.get(read.key)
            if ahead and view is not None and ahead.table is view._table and ahead.is_current():
                with forks.torch_ops() if card is None else _AS_IT_IS:
                    read.put(batch, ahead.read(index))
            elif (ids := read.ids(given)) is not None:
                gatherer = fetcher.gatherer(read, card)
                if card is None:
                    read.put(batch, gatherer.to_cpu(ids, gatherer.table.dtype, None))
                else:  # a call that waits names a bad id
                    in_doubt = bounds[read.role, read.kind] > gatherer.table.shape[0]
                    read.put(batch, rows_ahead.gather(gatherer, ids, in_doubt))
        return batch

    def _copy(self, index: int, device: torch.device) -> Batch:
        stream = cuda.current_stream(device.index)
        if (index, stream) not in self._copies:
            self.streams[stream] = torch.cuda.current_stream(device)
            self._copies.clear()
            rest = self.items[index : None if len(self.streams) == 1 else index + 1]
            for offset, batch in enumerate(widen([item.batch for item in rest], device)):
                self._copies[index + offset, stream] = batch
        return self._copies.pop((index, stream))


def widen(batches: Sequence[Batch], device: torch.device) -> list[Batch]:
    """Copies of contiguous batches, with int64 ids, in one launch."""
    try:
        runner = passes.Runner(device, 1)
    except CudaError:  # the gather tells the user
        runner = None
    lists: list[tuple[int, int, int, int]] = []

    def widened(ids: torch.Tensor) -> torch.Tensor:
        if runner is None or ids.dtype not in (torch.int32, torch.int64):
            return ids.to(torch.int64, copy=True)
        wide = torch.empty_like(ids, dtype=torch.int64)
        lists.append((ids.numel(), *passes.ids_of(ids), wide.data_ptr()))
        return wide

    copies = [batch._map(torch.Tensor.clone, widened) for batch in batches]
    if runner is not None and lists:
        counts, sources, widths, targets = np.array(lists).T
        runner.run("Copy", counts, source=(sources, widths), to=(targets, 8), add=0)
    return copies
