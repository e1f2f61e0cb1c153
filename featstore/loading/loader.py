"""What `NeighborLoader` and `LinkLoader` have in common."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from featstore.graph import types, visits
from featstore.graph.batch import Batch
from featstore.graph.checks import Array
from featstore.graph.graph import Graph
from featstore.graph.sampler import NeighborSampler
from featstore.graph.types import NodeType
from featstore.loading import fetcher, pools, rounds, sources
from featstore.loading.cards import Demand
from featstore.loading.fetcher import Fetcher
from featstore.loading.reads import EDGES, NODES, Bounds, Read, resolve
from featstore.loading.schedule import Epoch, Schedule, Turn, generator
from featstore.loading.sources import Item, Pause
from featstore.runtime import devices
from featstore.store.feature_store import FeatureStore, Key
from featstore.tensor.stats import Stats


class Seeding:
    """Turns positions among a loader's inputs, which may be of several types, into batches."""

    def __init__(
        self, sampler: NeighborSampler, counts: Mapping[Any, int], schedule: Schedule
    ) -> None:
        self.sampler, self.schedule, self._counts = sampler, schedule, counts
        graph = sampler._graph
        self.bounds: dict[tuple[str, Any], int] = {(NODES, k): n for k, n in graph._nodes.items()}
        self.bounds |= {(EDGES, kind): own.id_count for kind, own in graph._edges.items()}

    def sample(self, turns: Sequence[Turn], device: torch.device) -> list[Batch]:
        """On a GPU the batches share narrow tensors, from which the pipeline copies."""
        raise NotImplementedError

    def seeded(self, device: torch.device) -> dict[NodeType, torch.Tensor]:
        """How often each node is a seed in all of an epoch's batches, in float32."""
        raise NotImplementedError

    def by_type(self, turn: Turn) -> dict[Any, Array]:
        """The turn's positions within each type's inputs."""
        parts, start, positions = {}, 0, turn.positions
        for kind, count in self._counts.items():
            parts[kind] = positions[(positions >= start) & (positions < start + count)] - start
            start += count
        return parts

    def measure(self, reads: list[Read]) -> Demand | None:
        """Sample one batch on the CPU, to learn its size."""
        count, batch_size = self.schedule.count, self.schedule.batch_size
        if not count:
            return None
        size = min(count, batch_size)
        positions = np.arange(size) * (count // size) + generator(0).randint(
            count // size, size=size
        )
        (batch,) = self.sample([Turn(positions, 0)], devices.CPU)
        narrow = batch._map(
            lambda rows: rows, lambda ids: ids.new_empty(ids.shape, dtype=torch.int32)
        )
        nodes = sum(self.sampler._graph._nodes.values())
        return Demand(
            fetcher.rows_of(batch, reads),
            sources.footprint(narrow, self.sampler._scratch_bytes),
            self.sampler._arrays(),
            nodes,
            -(-count // batch_size),
            self._chances,
        )

    def _chances(self, device: torch.device) -> dict[NodeType, torch.Tensor]:
        share = min(1, self.schedule.batch_size / self.schedule.count)
        seeded = {kind: own.mul_(share) for kind, own in self.seeded(device).items()}
        return visits.chances(self.sampler, seeded, device)


def tally(counts: torch.Tensor, ids: Array, weight: float = 1) -> None:
    """Add `weight` to the count of each id."""
    for start in range(0, len(ids), 1 << 20):
        part = torch.from_numpy(ids[start : start + (1 << 20)].astype(np.int64)).to(counts.device)
        counts.index_add_(0, part, counts.new_ones(len(part)), alpha=weight)


def attach(
    batches: Sequence[Batch], name: str, values: Sequence[Mapping[Any, Array]], device: torch.device
) -> None:
    """Give each batch an attribute, by type, with one copy to the GPU for all of them."""
    by_type = {}
    for kind in values[0]:
        arrays = [own[kind] for own in values]
        if device.type == "cuda":
            joined = torch.from_numpy(np.concatenate(arrays, axis=None)).to(device)
            parts = zip(joined.split_with_sizes([own.size for own in arrays]), arrays, strict=True)
            tensors = [part if own.ndim == 1 else part.view(own.shape) for part, own in parts]
        else:
            tensors = [torch.from_numpy(np.ascontiguousarray(own)) for own in arrays]
        by_type[kind] = tensors
    for index, batch in enumerate(batches):
        setattr(batch, name, types.outward({kind: own[index] for kind, own in by_type.items()}))


class _Sampled:
    """The rest of an epoch, as a pipeline's source."""

    foreign, scratch_bytes = False, 0

    def __init__(self, seeding: Seeding, epoch: Epoch, first: int, device: torch.device) -> None:
        self._seeding, self._epoch, self._next, self._device = seeding, epoch, first, device
        self.ended = first >= epoch.length

    def take(self, count: int, into: list[Item], pause: Pause) -> None:
        indices = range(self._next, min(self._next + count, self._epoch.length))
        if indices:
            self._next, self.ended = indices.stop, indices.stop == self._epoch.length
            batches = self._seeding.sample([self._epoch.turn(i) for i in indices], self._device)
            into += [Item(batch, self._seeding.bounds) for batch in batches]
            self.scratch_bytes = self._seeding.sampler._scratch_bytes


def graph_of(store: object) -> Graph:
    graph = fetcher.check_store(store).graph
    if graph is None:
        raise ValueError("the store has no graph; set store.graph = Graph.from_edge_index(...)")
    return graph


def by_edge_type(store: FeatureStore, given: Any) -> Any:
    """If `given` is a name, that table, of every edge type that has one."""
    if not isinstance(given, str):
        return given
    found = resolve(store, (), [given], None)
    return types.outward({read.kind: store[read.key] for read in found})


def sampler_for(
    store: FeatureStore,
    reads: list[Read],
    fanouts: Any,
    seed: int,
    replace: bool,
    weights: Any,
    edge_ids: bool,
) -> NeighborSampler:
    return NeighborSampler(
        graph_of(store),
        fanouts,
        seed,
        replace=replace,
        weights=by_edge_type(store, weights),
        edge_ids=edge_ids or any(read.role == EDGES for read in reads),
        cpu_threads=store._cpu_threads,
    )


def _check_tables(store: FeatureStore, reads: list[Read], bounds: Bounds) -> None:
    for read in reads:
        if (needed := bounds.get((read.role, read.kind))) is None:
            kinds = [kind for role, kind in bounds if role == read.role]
            raise ValueError(
                f"{read.role}: {read.key!r} belongs to none of the graph's types, {kinds}"
                if None not in kinds
                else f"{read.role}: {read.key!r} has a type, and the graph has none"
            )
        if (rows := len(store[read.key])) < needed:
            what = {NODES: "the graph's nodes", EDGES: "the graph's edges"}.get(
                read.role, "the seeds"
            )
            raise ValueError(
                f"{read.role}: {read.key!r} has {rows:,} rows, and {what} need {needed:,}"
            )


class Loader:
    def __init__(
        self,
        store: FeatureStore,
        seeding: Seeding,
        reads: list[Read],
        device: devices.DeviceLike | None,
        gpu_memory: Any,
        window: int | None,
        pooled: bool = False,
    ) -> None:
        _check_tables(store, reads, seeding.bounds)
        self._seeding, self._schedule = seeding, seeding.schedule
        self._fetcher = Fetcher(store, reads, device, gpu_memory, window, seeding.measure, pooled)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reduction.register(cls, lambda loader: (object.__new__, (type(loader),), vars(loader)))

    def __reduce__(self) -> Any:
        raise TypeError(
            "a loader travels only through multiprocessing and featstore.launch, as a pickle would "
            "copy its whole store. To keep its place, save its state_dict()."
        )

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return len(self._schedule)

    def __iter__(self) -> Iterator[Batch]:
        """The next epoch, which begins when its first batch is asked for."""
        self._schedule.place()
        return self._iterate()

    def _iterate(self) -> Iterator[Batch]:
        _check_tables(self._fetcher.store, self._fetcher.reads, self._seeding.bounds)
        card = pools.card_of(self._fetcher)
        epoch, progress = self._schedule.begin()
        source = _Sampled(self._seeding, epoch, progress.batch, self._fetcher.device())
        with contextlib.closing(self._fetcher.batches(source, card)) as batches:
            # Not a loop with a variable, which would keep a batch while the next is made.
            counted = map(progress.count, batches)
            # Ending a collective iteration waits for the other ranks, so its last batch goes first.
            early = (
                None
                if rounds.parts_of(self._fetcher)
                else max(0, epoch.length - progress.batch - 1)
            )
            yield from itertools.islice(counted, early)
            last = list(counted)
        # The window goes first: Lightning stops at the last batch, and keeps the iterator.
        yield from last
        progress.finish()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. If that is the one to resume, its place is kept."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch that was handed out. It is the same on all ranks."""
        return self._schedule.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next iteration go on from such a place, with the batches that were to come."""
        self._schedule.restore(state)

    def plan(self) -> str:
        """How `gpu_memory` is divided, as text. This takes the memory now, if it is not taken."""
        card = pools.card_of(self._fetcher)
        return "cpu: everything is read in place" if card is None else card.describe()

    def stats(self) -> dict[Key, Stats]:
        """What this loader has read of each table."""
        return self._fetcher.stats()
