"""`fetch`, and the part of every loader that fills batches."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch

from featstore.graph import checks, visits
from featstore.graph.batch import Batch
from featstore.graph.graph import Graph
from featstore.graph.sampler import NeighborSampler
from featstore.graph.types import NodeType
from featstore.loading import reads as reading
from featstore.loading import rounds, sources
from featstore.loading.cards import Card, Cards, Demand, outgrows
from featstore.loading.pipeline import Pipeline
from featstore.loading.reads import Read
from featstore.memory import budgets
from featstore.runtime import devices
from featstore.store.feature_store import FeatureStore, Key
from featstore.tensor import trained
from featstore.tensor.gather import Gatherer
from featstore.tensor.stats import Stats

_tickets = itertools.count()


class Fetcher:
    """Which tables to read, on which device, under which budget."""

    def __init__(
        self,
        store: FeatureStore,
        reads: list[Read],
        device: devices.DeviceLike | None,
        gpu_memory: budgets.Budget,
        window: int | None,
        measure: Callable[[list[Read]], Demand | None] | None,
        pooled: bool = False,
    ) -> None:
        self.store, self.reads, self.measure = store, reads, measure
        self._device = None if device is None else devices.parse(device)
        self._budget = budgets.parse(gpu_memory)
        self.window = None if window is None else checks.whole_number(window, "window", 1)
        self.pooled = bool(pooled)
        self.warned: set[Read] = set()
        self._ticket = next(_tickets)
        self._refused = False  # its budget did not fit
        self._demand: Demand | None = None
        self._gatherers: dict[Key, Gatherer] = {}
        self._check_reads()
        Cards.of(store).fetchers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._device, self._budget, self.window
        return Fetcher, (self.store, self.reads, *options, self.measure, self.pooled)

    def device(self) -> torch.device:
        named = self._device
        if named is None or (named.type == "cuda" and named.index is None):
            return devices.current()
        return named

    def demand(self) -> Demand | None:
        if self._demand is None and self.measure is not None:
            self._demand = self.measure(self.reads)
        return self._demand

    def card(self) -> Card | None:
        """The device's card, with a plan that covers this fetcher; None on the CPU."""
        if (device := self.device()).type != "cuda":
            return None
        devices.require_cuda()
        cards = Cards.of(self.store)
        with cards.lock, torch.cuda.device(device):
            card, users = cards.card(device), self._users(device)
            explicit = self._explicit(card, users)
            budget, demand = explicit[-1]._budget if explicit else None, self.demand()
            if demand is None:
                return card
            if not card.serves(self.store, demand, budget):
                try:
                    demands = [d for user in users if (d := user.demand())]
                    card.replan(self.store, demands, budget, self.pooled)
                except budgets.DoesNotFit:
                    for user in explicit[-1:]:
                        user._refused = True
                    raise
            card.ticket = explicit[-1]._ticket if explicit else card.ticket
        return card

    def is_served(self) -> bool:
        """Whether `card` would leave the plan as it is."""
        if (device := self.device()).type != "cuda" or (demand := self.demand()) is None:
            return True
        card = Cards.of(self.store).card(device)
        explicit = self._explicit(card, self._users(device))
        return card.serves(self.store, demand, explicit[-1]._budget if explicit else None)

    def _users(self, device: torch.device) -> list["Fetcher"]:
        users = [user for user in Cards.of(self.store).fetchers if user.device() == device]
        return sorted(users, key=lambda user: user._ticket)

    def _explicit(self, card: Card, users: list["Fetcher"]) -> list["Fetcher"]:
        """Those with a budget yet to follow. One that did not fit fails only its own loader."""
        return [
            user
            for user in users
            if user._budget != budgets.AUTO
            and user._ticket > card.ticket
            and (user is self or not user._refused)
        ]

    def _check_reads(self) -> None:
        if self.pooled and rounds.parts_of(self):
            raise NotImplementedError("pooled=True cannot go with partitioned tables")
        for read in self.reads:
            table = self.store[read.key]._table
            if trained.includes(table):
                raise ValueError(
                    f"{read.role}: {read.key!r} is trained by an Embedding, so rows fetched "
                    "ahead would be stale. Call embedding(batch.node_ids) in the step."
                )

    def batches(self, source: sources.Source, card: Card | None) -> Generator[Batch, None, None]:
        """One iteration."""
        self._check_reads()
        return (rounds.Rounds if rounds.parts_of(self) else Pipeline)(self, source, card).batches()

    def cover(self, batch: Batch) -> None:
        """Plan for batches like this one, unless it is much like those before."""
        rows, known = rows_of(batch, self.reads), self._demand
        if known is not None and not outgrows(rows, known.rows):
            return
        graph, sample_bytes = self.store.graph, sources.footprint(batch, 0)
        nodes = 0 if graph is None else sum(graph._nodes.values())
        chances = None if graph is None else functools.partial(_by_degree, graph)
        if known is not None:
            rows = {read: max(count, known.rows[read]) for read, count in rows.items()}
        self._demand = Demand(rows, sample_bytes, (), nodes, 1, chances)
        self.card()

    def gatherer(self, read: Read, card: Card | None) -> Gatherer:
        """The means to read the table that the store has under this key now."""
        view, gatherer = self.store[read.key], self._gatherers.get(read.key)
        if gatherer is None or gatherer.table is not view._table:
            gatherer = self._gatherers[read.key] = Gatherer(view._table, view.cpu_threads, None)
        gatherer.request = card.plan.caches.get(gatherer.table) if card else None
        return gatherer

    def stats(self) -> dict[Key, Stats]:
        known = {key: gatherer.stats() for key, gatherer in self._gatherers.items()}
        return {read.key: known.get(read.key, Stats()) for read in self.reads}


def check_store(store: object) -> FeatureStore:
    if not isinstance(store, FeatureStore):
        raise TypeError(f"the first argument must be a FeatureStore, not {type(store).__name__}")
    return store


def rows_of(batch: Batch, reads: Iterable[Read]) -> dict[Read, int]:
    return {read: 0 if (ids := read.ids(batch)) is None else len(ids) for read in reads}


def fetch(
    store: FeatureStore,
    batches: Iterable[Batch],
    *,
    features: Any = (),
    edge_features: Any = (),
    labels: Key | None = None,
    device: devices.DeviceLike | None = None,
    gpu_memory: budgets.Budget = "auto",
    window: int | None = None,
) -> Iterator[Batch]:
    """Fill batches with rows of the store, a window of them ahead.

    Args:
        store: The tables.
        batches: From a sampler in any process, or built by hand. A background thread reads up to
            two windows ahead in it. Its batches are copied, and not changed.
        features: Keys of tables to read by `Batch.node_ids`, as ``batch[key]``. With types, a bare
            name means that table of every type that has one.
        edge_features: Likewise, by `Batch.edge_ids`.
        labels: The key of a table to read for the seeds, as `Batch.labels`.
        device: Where batches go. None means the current GPU, or the CPU where there is none.
        gpu_memory: The budget that the store's loaders share on that GPU.
        window: The most batches in a window; by default 32. The budget may allow fewer.

    Example:
        >>> store = FeatureStore()
        >>> store["feat"] = torch.arange(10.0)
        >>> [b["feat"].tolist() for b in fetch(store, [Batch([7, 2])], features=["feat"])]
        [[7.0, 2.0]]
    """
    reads = reading.resolve(check_store(store), features, edge_features, labels)
    if isinstance(batches, Batch):
        raise TypeError("fetch takes an iterable of batches; put a single one in a list")
    return _fill(Fetcher(store, reads, device, gpu_memory, window, None), iter(batches))


def _fill(fetcher: Fetcher, batches: Iterator[Any]) -> Iterator[Batch]:
    source = sources.Given(batches, fetcher.reads, fetcher.device())
    yield from fetcher.batches(source, fetcher.card())


def _by_degree(graph: Graph, device: torch.device) -> dict[NodeType, torch.Tensor]:
    """Knowing no seeds, take them to be few and anywhere: that ranks nodes by out-degree."""
    seeded = {
        kind: torch.full((count,), 1 / max(count, 1 << 20), dtype=torch.float32, device=device)
        for kind, count in graph._nodes.items()
    }
    return visits.chances(NeighborSampler(graph, [-1]), seeded, device)
