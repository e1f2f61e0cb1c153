"""The cases that compare.py times under each checkout. They use only the names of release 0.1."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import common
import epochs
import models
import torch
import workloads
from shapes import BATCH, FANOUTS
from timing import time_loop
from torch_geometric.data import Data

import featstore as fs
from featstore.integrations import pyg

Turn = Callable[[int], float]  # from a round's number to milliseconds
Draw = Callable[[torch.Generator], torch.Tensor]  # a batch of ids

WIDTHS = (64, 128, 256, 400, 512, 1536, 4096)
SMALL = 1000  # ids
WARM_UP = 24  # batches
STEPS = 64  # in a turn


class Cases:
    """A group of cases in one process.

    Both processes open a group at once, so that does no work whose time could matter: a table's
    costs, for one, are measured at its first large gather, which is in the first turn.
    """

    def __init__(self) -> None:
        workloads.start_cuda()
        self._turns: dict[str, Turn] = {}
        self._store = fs.FeatureStore()
        self._sweep = torch.ones(1 << (26 if torch.cuda.is_available() else 10))

    def attach(self, handle: bytes, scale: float) -> None:
        self.close()
        self._store, self._scale = workloads.attach(handle), scale

    def open(self, group: str, workload: str) -> list[str]:
        """Return the names of the group's cases."""
        self._turns = {}
        common.free_memory()
        if "feat" in self._store:
            self._store["feat"].gather([0])  # pins it whole, before any part of it is wrapped
        self._turns = getattr(self, f"_{group}")(workload)
        return list(self._turns)

    def turn(self, name: str, number: int) -> float:
        return self._turns[name](number)

    def close(self) -> None:
        self._turns = {}
        self._store.close()
        common.free_memory()

    def _time_gathers(
        self, gather: Callable[[torch.Tensor], torch.Tensor], table: Any, draw: Draw, calls: int
    ) -> Turn:
        """The median call, from its start until its rows have arrived."""

        def turn(number: int) -> float:
            generator = common.generator(number)
            warm_ups = 1 if number else common.TRIALS
            batches = [draw(generator) for _ in range(warm_ups + calls)]
            self._sweep.sum()  # the other process had the same ids: clear the CPU's cache
            common.synchronize()
            time.sleep(0.01)  # until idle threads have stopped spinning
            seconds, _, rows = common.time_calls(gather, batches, warm_ups)
            epochs.check_rows(table, batches[-1], rows)
            return statistics.median(seconds) * 1e3

        return turn

    def _uniform(
        self, view: fs.UnifiedTensor, table: Any, count: int, on_cpu: bool = False
    ) -> Turn:
        if count > SMALL:
            count = max(SMALL, int(count * self._scale))

        def draw(generator: torch.Generator) -> torch.Tensor:
            ids = torch.randint(len(view), (count,), generator=generator, device=common.device())
            return ids.cpu() if on_cpu else ids

        gather = view.__getitem__ if on_cpu else view.gather
        return self._time_gathers(gather, table, draw, 200 if count == SMALL else 5)

    def _first_16_gib(self, row_bytes: int) -> torch.Tensor:
        width, rows = row_bytes // 4, int(16 * common.GIB * self._scale) // row_bytes
        return self._store["feat"].host.view(-1)[: rows * width].view(rows, width)

    def _gathers(self, workload: str) -> dict[str, Turn]:
        feat = self._store["feat"]
        turns = {"gather-53, 512 B": self._uniform(feat, feat.host, 500_000)}
        for row_bytes in WIDTHS:
            view = fs.UnifiedTensor(table := self._first_16_gib(row_bytes))
            view.gather([0])  # compiles its kernel
            name = f"gather-16, {row_bytes} B"
            turns[name] = self._uniform(view, table, min(10**6, 2**28 // row_bytes))
            if row_bytes in (64, 512, 4096):
                turns[f"{name}, 1,000 ids"] = self._uniform(view, table, SMALL)
        return turns

    def _cpu(self, workload: str) -> dict[str, Turn]:
        turns = {}
        for row_bytes, count in ((64, 10**6), (512, SMALL), (512, 2**19), (4096, 2**16)):
            view = fs.UnifiedTensor(table := self._first_16_gib(row_bytes))
            name = f"CPU gather, {row_bytes} B, {count:,} ids"
            turns[name] = self._uniform(view, table, count, on_cpu=True)
        return turns

    def _cache(self, workload: str) -> dict[str, Turn]:
        feat, degrees = self._store["feat"], workloads.shape_of(workload, self._scale).weights()
        ends, count = degrees.mul(1024).long().cumsum(0), max(SMALL, int(430_000 * self._scale))

        def draw(generator: torch.Generator) -> torch.Tensor:
            points = torch.randint(int(ends[-1]), (count,), generator=generator, device=ends.device)
            return torch.searchsorted(ends, points, right=True)

        cached = feat.cached(feat.nbytes // 10, degrees)
        cached.gather([0])  # fills it
        return {"10% cache": self._time_gathers(cached.gather, feat.host, draw, 9)}

    def _whole(self, workload: str) -> dict[str, Turn]:
        feat = self._store["feat"]
        cached = feat.cached(feat.nbytes)
        return {"whole table on the GPU": self._uniform(cached, feat.host, 430_000)}

    def _compact(self, workload: str) -> dict[str, Turn]:
        turns = {}
        for storage, view in self._store.items():
            view.gather([0])
            turns[f"4 KiB rows as {storage}"] = self._uniform(view, view, 65_536)
        return turns

    def _time_loader(
        self, loader: Any, consume: Callable[[Any], Any], count: int | None = None
    ) -> Turn:
        """A whole epoch; or `count` batches after its start, which would weigh too much in them."""
        skip = min(WARM_UP, len(loader) - 1) if count else 0

        def turn(number: int) -> float:
            loader.set_epoch(number)
            span = (count, skip) if number else (WARM_UP, 0)
            figures, last = time_loop(loader, consume, *span)
            ids, rows = (last.n_id, last.x) if isinstance(last, Data) else _ids_and_rows(last)
            epochs.check_rows(self._store["feat"], ids, rows)
            common.synchronize()  # a window that was under way must not run into the other's turn
            return figures["ms"]

        return turn

    def _loaders(self, workload: str) -> dict[str, Turn]:
        store, shape = self._store, workloads.shape_of(workload, self._scale)
        options = {"shuffle": True, "gpu_memory": workloads.budget_of(workload, self._scale)}
        loader = fs.NeighborLoader(
            store, store["train_ids"], FANOUTS, BATCH, features="feat", labels="label", **options
        )
        loader.plan()
        step = models.sage_step(shape, "feat", own=False, bfloat16=False, capturable=False)
        timer = functools.partial(self._time_loader, loader)
        turns = {
            f"{workload}: sampling and features": timer(lambda b: b["feat"].sum()),
            f"{workload}: a step": timer(step, STEPS),
        }
        if workload == "products":
            degrees = store["indptr"].host.to(common.device()).diff()
            targets = torch.repeat_interleave(degrees.int()).cpu()
            edges = torch.stack([store["indices"].host, targets])
            data = Data(store["feat"].host, edges, y=store["label"].host)
            seeds = store["train_ids"][:]
            stand_in = pyg.NeighborLoader(data, FANOUTS, seeds, batch_size=BATCH, seed=0, **options)
            stand_in.plan()
            turn = self._time_loader(stand_in, lambda batch: batch.x.sum())
            turns["products: the PyG stand-in"] = turn
        return turns


def _ids_and_rows(batch: fs.Batch) -> tuple[torch.Tensor, torch.Tensor]:
    return batch.node_ids, batch["feat"]
