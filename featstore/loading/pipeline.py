"""One iteration: windows of batches are prepared in the background, and handed over one by one."""

import functools
import threading
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import torch

from featstore.graph.batch import Batch
from featstore.loading import division
from featstore.loading.background import Background, Stalled
from featstore.loading.cards import Card, Cards
from featstore.loading.handover import Window, mark
from featstore.loading.pace import Pace
from featstore.loading.reads import Read
from featstore.loading.sources import Source, footprint
from featstore.memory import pins
from featstore.runtime import cgroups, devices, forks
from featstore.runtime.messages import warn
from featstore.tensor import window as rows_ahead

if TYPE_CHECKING:
    from featstore.loading.fetcher import Fetcher

_HOST_BYTES = 256 << 20  # for the samples of a window on the CPU
_DISK_BYTES = 2 << 30  # for its rows from tables on disk
_GROWTH = 4  # the first window is one batch, so that training starts at once
_SLACK = 0.97  # windows differ a little in size
_PATIENCE = 0.05  # seconds, after which batches are handed over before their window is full
_MOST_SPOILED = 3  # windows in a row, before a table is no longer fetched ahead


@functools.cache
def _side_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """For sampling and for fetching. They last, as the allocator keeps memory for each stream."""
    return torch.cuda.Stream(device, priority=-1), torch.cuda.Stream(device, priority=-1)


class Pipeline:
    """On the CPU only the samples are made ahead, and the rows of tables on disk."""

    def __init__(self, fetcher: "Fetcher", source: Source, card: Card | None) -> None:
        self._fetcher, self._source, self.card = fetcher, source, card
        self._cards = Cards.of(fetcher.store)
        self._windows: list[Window] = []
        self._handing, self._pace = threading.RLock(), Pace()
        self._writes: dict[Read, tuple[int, int]] = {}  # the last stamp, and windows spoiled
        self._background: Background[Window] = Background(self._produce, self._clean_up)

    def batches(self) -> Generator[Batch, None, None]:
        for other in self._neighbours():
            other._shed()
        self._cards.pipelines.add(self)
        try:
            self._background.start()
            while True:
                try:
                    window = self._background.receive(_PATIENCE if self._source.foreign else None)
                except Stalled:  # the source may be waiting for the trainer
                    for window in [own for own in list(self._windows) if not own.spent][:1]:
                        yield from self._rest_of(window, whole=False)
                    continue
                pins.registry.catch_up()
                if window is None:
                    return
                if window.fetched is not None:
                    window.fetched.synchronize()
                yield from self._rest_of(window, whole=True)
                window.passed = [mark(stream) for stream in window.streams.values()]
                window.spent = True
                self._background.give_back(window)
        finally:
            try:
                self.stop()
            except KeyboardInterrupt:  # or the thread would wait for ever, with its windows
                self.stop()
                raise

    def stop(self) -> None:
        self._cards.pipelines.discard(self)
        if self._background.is_inherited():
            forks.abandon(self)
        self._background.stop()
        pins.registry.catch_up()

    def _neighbours(self) -> list["Pipeline"]:
        every = list(self._cards.pipelines) if self.card else []
        return [other for other in every if other.card is self.card and other is not self]

    def _rest_of(self, window: Window, whole: bool) -> Iterator[Batch]:
        for _ in range(window.taken, len(window.items)):
            yield self._hand_over(window, whole)
            self._background.require_own()

    def _hand_over(self, window: Window, whole: bool) -> Batch:
        with self._handing:
            return window.take(self._fetcher, self.card, whole)

    def _produce(self) -> None:
        pins.registry.stand_aside()
        if self.card is None:
            return self._make_windows()
        torch.cuda.set_device(self.card.device)
        with torch.cuda.stream(_side_streams(self.card.device)[0]):
            self._make_windows()

    def _make_windows(self) -> None:
        background, window, room = self._background, None, None
        while True:
            spent = background.await_slot()
            size = 1 if window is None else self._next_size(window, room)
            if spent is not None:
                for event in filter(None, (spent.fetched, *spent.passed)):
                    event.synchronize()
                # A window that is much wider than the one before cannot be in time.
                if window and window.fetched and len(window.items) <= 2 * len(spent.items):
                    self._pace.note(late=not window.fetched.query())
                self._free(spent)
            window, failure = Window(), None
            self._windows.append(window)
            # Before the samples, which would be cut from the block that the last arena left.
            arena = self._arena()
            try:
                self._source.take(size, window.items, background.paused)
            except Exception as error:  # the batches before it are still good
                failure = error
            count = len(window.items)
            if count:
                room = self._fetch(window, arena) if arena else None
                background.send(window)
            del arena
            if failure is not None:
                try:
                    raise failure
                finally:
                    del failure  # a cycle would keep the frames, and their tensors
            if count < size:
                return

    def _arena(self) -> rows_ahead.Arena | None:
        if self.card is not None:
            return rows_ahead.Arena(self._share(self.card.plan.rows // 2), self.card.device)
        store = self._fetcher.store
        if any(store[read.key]._table.open().on_disk for read in self._fetcher.reads):
            nbytes = min(_DISK_BYTES, cgroups.memory_available()[0] // 16)
            return rows_ahead.Arena(nbytes, devices.CPU)
        return None

    def _share(self, nbytes: int) -> int:
        return nbytes // (1 + len(self._neighbours()))

    def _fetch(self, window: Window, arena: rows_ahead.Arena) -> float | None:
        """Queue the copy of a window's rows. Return how many times they fit their memory."""
        wanted = {}
        for read in self._fetcher.reads:
            gatherer = self._fetcher.gatherer(read, self.card)
            lists = [ids for item in window.items if (ids := read.ids(item.batch)) is not None]
            if len(lists) < len(window.items):
                continue
            if any(b[read.role, read.kind] > gatherer.table.shape[0] for _, b in window.items):
                continue
            ahead = rows_ahead.prepare(gatherer, lists, arena, self._pace.blocks)
            if ahead is not None and (not ahead.nbytes or self._is_calm(read, ahead)):
                wanted[read] = ahead
        needed = sum(ahead.nbytes for ahead in wanted.values())
        room = arena.left / needed if needed else None
        by_size = sorted(wanted.items(), key=lambda pair: pair[1].nbytes)
        claimed = {read: ahead for read, ahead in by_size if ahead.claim(arena)}
        if self.card is None:
            with forks.torch_ops():
                for ahead in claimed.values():
                    ahead.fetch()
            window.ahead = claimed
            return room
        sampling, fetching = _side_streams(arena.device)
        fetching.wait_stream(sampling)
        try:
            with torch.cuda.stream(fetching):
                if len(self._windows) > 1:
                    self._windows[-2].lend(claimed, fetching)
                for ahead in claimed.values():
                    ahead.fetch()
        finally:  # what has been queued needs its memory, even after an error
            window.fetched, window.ahead = mark(fetching), claimed
        return room

    def _is_calm(self, read: Read, ahead: rows_ahead.Ahead) -> bool:
        """Whether rows fetched now are likely to be used, and not written first."""
        stamp, spoiled = self._writes.get(read, (ahead.stamp, 0))
        spoiled = 0 if stamp == ahead.stamp else spoiled + 1
        self._writes[read] = ahead.stamp, spoiled
        if spoiled == _MOST_SPOILED and read not in self._fetcher.warned:
            self._fetcher.warned.add(read)
            warn(
                f"{ahead.table.label} is being written while a loader reads it. Until the writes "
                "pause, its rows are read batch by batch and not ahead, which is slower."
            )
        return spoiled < _MOST_SPOILED

    def _next_size(self, window: Window, room: float | None) -> int:
        size, samples = len(window.items), _HOST_BYTES
        if self.card is not None:
            samples = self._share(self.card.plan.samples)
        fitting = samples // footprint(window.items[0].batch, self._source.scratch_bytes)
        if room is not None and size * room >= 0.5:  # else no window would hold its rows
            fitting = min(fitting, round(size * room * _SLACK - 0.1))
        return max(1, min(fitting, self._fetcher.window or division.MOST_BATCHES, _GROWTH * size))

    def _shed(self) -> None:
        """Give up the rows fetched ahead, as another iteration now shares the window's memory."""
        with self._handing:
            for window in list(self._windows):
                window.shed()

    def _free(self, window: Window) -> None:
        self._windows.remove(window)
        window.clear()

    def _clean_up(self) -> None:
        with self._handing:
            if self.card is not None:
                for stream in _side_streams(self.card.device):
                    stream.synchronize()
            for window in list(self._windows):
                window.wait()
                self._free(window)
