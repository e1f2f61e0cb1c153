"""One iteration over partitioned tables. All ranks run it together, in the trainer's thread.

Its first rounds fill the caches and agree on a window's width. After that, a round starts before
the first batch of each window, and brings the rows of the next. So all ranks exchange at the same
step numbers, and while they take the same steps none waits here for another that waits in DDP.
"""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from featstore.distributed.exchange import Delivery, Exchange, Notice
from featstore.distributed.parts import Ids, Part
from featstore.graph.batch import Batch
from featstore.loading import division
from featstore.loading.cards import Card
from featstore.loading.handover import Window
from featstore.loading.reads import Read
from featstore.loading.remote import NO_IDS, Kept, Ordered, Place
from featstore.loading.sources import Item, Source, footprint
from featstore.runtime import cgroups, placement

if TYPE_CHECKING:
    from featstore.loading.fetcher import Fetcher

_HOST_BYTES = 4 << 30  # for a window's rows, before the cache and folding spare any
_HOST_SHARE = 8  # or one part in so many of this worker's memory


def parts_of(fetcher: "Fetcher") -> dict[Read, Part]:
    tables = {read: fetcher.store[read.key]._table for read in fetcher.reads}
    return {read: table for read, table in tables.items() if isinstance(table, Part)}


class _Round(NamedTuple):
    window: Window
    orders: dict[Read, Ordered]
    delivery: Delivery


class Rounds:
    def __init__(self, fetcher: "Fetcher", source: Source, card: Card | None) -> None:
        self._fetcher, self._source, self._card = fetcher, source, card
        self._parts = parts_of(fetcher)
        self._exchange: Exchange = next(iter(self._parts.values())).exchange
        self._turns = itertools.count()

    def batches(self) -> Generator[Batch, None, None]:
        window, coming = Window(), None
        try:
            with self._telling_others():
                self._take(window, 1)
            width = self._prepare(window.items)
            coming = self._order(window, width)
            while coming is not None:
                window, more = self._receive(coming), coming.delivery.more
                coming = None  # its buffers go before the next are made
                coming = self._order(Window(), width) if more else None
                for _ in window.items:
                    yield window.take(self._fetcher, self._card, True)
                self._free(window)
        finally:
            if coming is not None:
                with contextlib.suppress(RuntimeError):  # the next round will say it
                    coming.delivery.wait()
            self._free(window)

    @contextlib.contextmanager
    def _telling_others(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._exchange.give_up()
            raise

    def _take(self, window: Window, width: int) -> None:
        known = len(window.items)
        if not self._source.ended:
            self._source.take(width - known, window.items, contextlib.nullcontext)
        for item in window.items[known:] if self._source.foreign and self._card else ():
            self._fetcher.cover(item.batch)
        self._settle()

    def _ask(self, wanted: dict[Read, Ids], more: bool, width: int) -> Delivery:
        lists = [(part, wanted.get(read, NO_IDS)) for read, part in self._parts.items()]
        notice = Notice(turn=next(self._turns), more=more, width=width)
        return self._exchange.ask(lists, notice, self._card is not None)

    def _place(self, read: Read, delivery: Delivery) -> Place:
        return functools.partial(delivery.place, list(self._parts).index(read))

    def _kept(self, read: Read) -> Kept | None:
        return Kept.of(self._fetcher.gatherer(read, self._card), self._fetcher.device())

    def _prepare(self, first: list[Item]) -> int:
        """Fill the caches. Return the width of a window."""
        caches: dict[Read, Kept] = {}
        for read in self._parts:
            kept = self._kept(read)
            if kept is not None and kept not in caches.values():
                caches[read] = kept
        width = self._width(first)
        while True:
            wanted = {read: kept.next_ids() for read, kept in caches.items()}
            delivery = self._ask(wanted, any(map(len, wanted.values())), width)
            for read, kept in caches.items():
                kept.add(self._place(read, delivery))
            delivery.wait()
            self._settle()
            if not delivery.more:
                return delivery.width

    def _width(self, first: list[Item]) -> int:
        most = self._fetcher.window or division.MOST_BATCHES
        if not first:
            return most
        batch, traffic = first[0].batch, 1
        for read, part in self._parts.items():
            kept = self._kept(read)
            if (ids := read.ids(batch)) is not None and not (kept and kept.whole):
                traffic += len(ids) * (part.row_bytes + 8)
        samples = footprint(batch, self._source.scratch_bytes)
        memory = cgroups.memory_available()[0] // placement.local_workers() // _HOST_SHARE
        fitting = min(_HOST_BYTES, memory) // (traffic + samples)
        if self._card is not None:
            fitting = min(
                fitting, (self._card.plan.rows + self._card.plan.samples) // (traffic + samples)
            )
        return max(1, min(most, fitting))

    def _order(self, window: Window, width: int) -> _Round:
        """Sample a window, and start the round for its rows."""
        with self._telling_others():
            self._take(window, width)
            orders = {r: own for r in self._parts if (own := self._order_of(r, window.items))}
        wanted = {read: order.ids for read, order in orders.items()}
        return _Round(window, orders, self._ask(wanted, not self._source.ended, width))

    def _order_of(self, read: Read, items: list[Item]) -> Ordered | None:
        part, gatherer = self._parts[read], self._fetcher.gatherer(read, self._card)
        lists = [read.ids(item.batch) for item in items]
        given = next((ids for ids in lists if ids is not None), None)
        if given is None or gatherer.table is not part:
            return None
        for ids, (_, bounds) in zip(lists, items, strict=True):
            if ids is not None and bounds[read.role, read.kind] > part.shape[0] and len(ids):
                raise part.out_of_range(int(ids.max()), int(ids.argmax()))
        return Ordered(gatherer, [given[:0] if ids is None else ids for ids in lists])

    def _receive(self, coming: _Round) -> Window:
        window, orders, delivery = coming
        for read, order in orders.items():
            order.receive(self._place(read, delivery))
        delivery.wait()
        self._settle()
        window.ahead = orders
        return window

    def _settle(self) -> None:
        """The trainer may take its next batch on another stream."""
        if self._card is not None:
            torch.cuda.current_stream(self._card.device).synchronize()

    def _free(self, window: Window) -> None:
        window.wait()
        window.clear()
