"""What a store's loaders share on each GPU: one budget, one set of caches, one copy of topology."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from featstore.distributed.parts import Part
from featstore.graph import arrays, visits
from featstore.graph.types import NodeType
from featstore.loading import division
from featstore.loading.reads import EDGES, Read
from featstore.loading.remote import Kept
from featstore.memory import budgets
from featstore.runtime import devices, forks, gpu_memory
from featstore.runtime.messages import format_size
from featstore.store.feature_store import FeatureStore, Key
from featstore.tensor import cache, hotness, inputs
from featstore.tensor.gather import Gatherer
from featstore.tensor.pool import Pool
from featstore.tensor.table import Table

Chances = Callable[[torch.device], Mapping[NodeType, torch.Tensor]]
_PURPOSE = "gpu_memory"


class Demand(NamedTuple):
    """What one loader asks of a GPU."""

    rows: Mapping[Read, int]  # in a batch
    sample_bytes: int  # that each batch of a window takes, its rows aside
    topology: Sequence[Table]
    nodes: int  # of the graph
    batches: int  # in an epoch
    chances: Chances | None  # of each node to be in a batch


def outgrows(rows: Mapping[Read, int], planned: Mapping[Read, int]) -> bool:
    return any(count > 2 * planned.get(read, 0) + 256 for read, count in rows.items())


class Plan(NamedTuple):
    """What is held. A replan puts a new one in its place, so threads read it without a lock."""

    nbytes: int = 0
    topology: Mapping[Table, arrays.Held | None] = {}
    caches: Mapping[Table, cache.Request | None] = {}
    samples: int = 0
    rows: int = 0


_NO_PLAN = Plan()


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.plan = _NO_PLAN
        self.ticket = -1  # of the latest loader whose explicit budget has been followed
        self.pooled: list[Key] = []  # that loaders have asked to pool
        self.joined = False  # their caches in this plan have been pooled, where they can be
        self._budget: budgets.Budget | None = None
        # Loaders that have gone are still planned for: `fetch` is called afresh in each epoch.
        self._rows: dict[Read, int] = {}
        self._sample_bytes = self._batches = 0

    def serves(self, store: FeatureStore, demand: Demand, budget: budgets.Budget | None) -> bool:
        """Whether the plan will do for a loader that starts now."""
        plan = self.plan
        tables = {store[read.key]._table for read in demand.rows}
        partial = any(own and own.scores for own in plan.caches.values())
        return (
            plan is not _NO_PLAN
            and budget in (None, self._budget)
            and all(table in plan.caches for table in tables)
            and all(table in plan.topology for table in demand.topology)
            and not outgrows(demand.rows, self._rows)
            and demand.sample_bytes <= 2 * self._sample_bytes
            and not (partial and demand.batches > 2 * self._batches)
        )

    def has_pools(self, keys: Iterable[Key]) -> bool:
        """Whether those tables have been pooled, and no pool has ended since."""
        for table, request in self.plan.caches.items():
            held = table.caches.get(request, {}).get(self.device.index) if request else None
            if (request and request.lost) or (isinstance(held, Pool) and held.has_ended()):
                return False
        return self.joined and set(keys) <= set(self.pooled)

    def replan(
        self,
        store: FeatureStore,
        demands: Sequence[Demand],
        budget: budgets.Budget | None,
        pooled: bool,
    ) -> None:
        """If `pooled`, caches of a part of a table are left to be built."""
        wanted = next(own for own in (budget, self._budget, budgets.AUTO) if own is not None)
        if isinstance(wanted, int):  # before anything is given up
            budgets.check_fits(wanted, self.device.index, _PURPOSE, self.plan.nbytes)
        kept = self.plan.nbytes if wanted == self._budget else 0
        for demand in demands:
            for read, count in demand.rows.items():
                self._rows[read] = max(count, self._rows.get(read, 0))
            self._sample_bytes = max(self._sample_bytes, demand.sample_bytes)
        self._rows = {read: count for read, count in self._rows.items() if read.key in store}
        self._batches = max(demand.batches for demand in demands)
        self.release()
        nbytes = budgets.resolve(wanted, self.device.index)
        if isinstance(wanted, int):
            budgets.check_fits(nbytes, self.device.index, _PURPOSE)
        elif kept:
            nbytes = min(kept, budgets.resolve(1.0, self.device.index))
        while not self._build(store, demands, nbytes, pooled):
            if isinstance(wanted, int) or not nbytes:
                raise budgets.does_not_fit(nbytes, self.device.index, _PURPOSE)
            # A neighbour came first, or the pool has a cap. Leave the model half of what is left.
            nbytes = gpu_memory.largest_block(nbytes, self.device.index) // 2
        self._budget = wanted

    def release(self) -> None:
        plan, self.plan, self.joined = self.plan, _NO_PLAN, False
        for table, request in plan.caches.items():
            if request is not None:
                request.budget = 0  # a thread that still holds it must not build it again
                table.caches.pop(request, None)

    def _build(
        self, store: FeatureStore, demands: Sequence[Demand], nbytes: int, pooled: bool
    ) -> bool:
        """Return False if the GPU ran out of memory."""
        topology = list(dict.fromkeys(table for demand in demands for table in demand.topology))
        ranked = any(demand.chances for demand in demands)
        needs, kinds = _needs(store, self._rows, ranked, self.device)
        sizes = [table.nbytes for table in topology]
        smallest = min(demand.sample_bytes for demand in demands) / max(1, self._sample_bytes)
        parts = division.divide(nbytes, sizes, needs, self._sample_bytes, smallest)
        try:
            held = {
                table: arrays.hold(table, self.device) if fits and table.nbytes else None
                for table, fits in zip(topology, parts.held, strict=True)
            }
            partial = {t: kinds[t] for t, size in parts.caches.items() if 0 < size < t.nbytes}
            spare = nbytes - sum(table.nbytes for table in held if held[table])
            scores = _scores(demands, partial, self.device, spare) if partial else {}
            caches = {
                table: cache.Request(size, scores.get(table)) if size else None
                for table, size in parts.caches.items()
            }
            for table, request in caches.items():
                if request is not None and isinstance(table, Part):
                    table.caches[request] = {self.device.index: Kept(table, request, self.device)}
                elif request is not None and not (pooled and request.scores):  # fills it too
                    first = torch.zeros(1, dtype=torch.int64, device=self.device)
                    Gatherer(table, 0, request).to_gpu(first, self.device, table.dtype, None, True)
        except (RuntimeError, MemoryError) as error:
            if gpu_memory.is_exhaustion(error) or isinstance(error, budgets.DoesNotFit):
                return False
            raise
        # Weak, so that a table which the user replaces can go.
        by_table = weakref.WeakKeyDictionary(held), weakref.WeakKeyDictionary(caches)
        self.plan = Plan(nbytes, *by_table, parts.samples, parts.rows)
        return True

    def describe(self) -> str:
        plan, lines = self.plan, []
        for table, held in plan.topology.items():
            where = "on the GPU" if held else f"{format_size(table.nbytes)} read in place"
            lines.append((table.label, table.nbytes if held else 0, where))
        for table, request in plan.caches.items():
            built = request and table.caches.get(request, {}).get(self.device.index)
            count, rows = built.length if built else 0, table.shape[0]
            told = f"{count:,} of {rows:,} rows cached ({count / max(1, rows):.1%})"
            told += " on all GPUs" * isinstance(built, Pool)
            lines.append((table.label, built.nbytes if built else 0, told))
        lines.append(("window: samples", plan.samples, "while a loader iterates"))
        lines.append(("window: rows", plan.rows, "likewise"))
        width = max(len(name) for name, _, _ in lines)
        shown = [f"  {name:{width}}  {format_size(size):>10}  {told}" for name, size, told in lines]
        return "\n".join([f"{self.device}: a budget of {format_size(plan.nbytes)}", *shown])


def _needs(
    store: FeatureStore, rows: Mapping[Read, int], ranked: bool, device: torch.device
) -> tuple[dict[Table, division.Need], dict[Table, NodeType]]:
    needs: dict[Table, division.Need] = {}
    kinds = {}
    for read, count in rows.items():
        table = store[read.key]._table
        traffic = count * table.row_bytes + (needs[table].traffic if table in needs else 0)
        pinned = isinstance(table, Part) or not (table.nbytes and table.open().pin(device.index))
        if pinned and ranked and read.role != EDGES and _has_type(store, read.kind):
            kinds[table] = read.kind
        index_bytes = hotness.index_bytes(table.shape[0])
        needs[table] = division.Need(
            table.nbytes, table.row_bytes, index_bytes, traffic, table in kinds, pinned
        )
    return needs, kinds


def _has_type(store: FeatureStore, kind: NodeType) -> bool:
    return store.graph is not None and kind in store.graph._nodes


def _scores(
    demands: Iterable[Demand], tables: Mapping[Table, NodeType], device: torch.device, spare: int
) -> dict[Table, Table]:
    """How often an epoch of all these loaders is expected to read each row."""
    with forks.torch_ops():
        sums = {t: torch.zeros(t.shape[0], dtype=torch.float32, device="cpu") for t in tables}
        for demand in demands:
            if demand.chances is None:
                continue
            fits = demand.nodes * visits.BYTES_PER_NODE <= max(spare, 1 << 20)
            chances = demand.chances(device if fits else devices.CPU)
            for table, kind in tables.items():
                if kind in chances:
                    own = chances[kind][: table.shape[0]].cpu()
                    sums[table][: len(own)].add_(own, alpha=demand.batches)
                    del own
            del chances
        torch.cuda.empty_cache()  # the cache could not reuse these blocks
        # Sixteen bits order the rows well enough, and are kept for as long as the cache.
        coarse = {table: own.bfloat16().view(torch.int16) for table, own in sums.items()}
    return {t: inputs.copy(own, f"the ranking of {t.label}") for t, own in coarse.items()}


class Cards:
    """A store's cards in this process, and the loaders that may use them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.fetchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
        self._cards: dict[torch.device, Card] = {}

    @classmethod
    def of(cls, store: FeatureStore) -> "Cards":
        store._open()
        cards: Cards = store._cards or cls()
        store._cards = cards
        return cards

    def card(self, device: torch.device) -> Card:
        return self._cards.setdefault(device, Card(device))

    def close(self) -> None:
        for pipeline in list(self.pipelines):
            pipeline.stop()
        for card in self._cards.values():
            card.release()
