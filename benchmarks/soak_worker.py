"""One worker of the soak: it takes random steps on the shared store, and checks each."""

import contextlib
import copy
import faulthandler
import json
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from soak_checks import (
    FANOUTS,
    TABLES,
    Edges,
    Fault,
    Holdings,
    Ledger,
    Mirror,
    require,
    shared_array,
)

import featstore as fs
from featstore.runtime.driver import bindings
from featstore.store import opening

STEPS = {"gather": 30, "write": 60, "load": 6, "link": 1, "fetch": 1}  # with their weights
STEPS |= {"save": 0.4, "open": 1.2, "verify": 0.4}
COUNTS = [*(f"{step} {end}" for step in STEPS for end in ("done", "interrupted"))]
COUNTS += ["batches checked", "whole epochs", "rows checked", "rows written", "cache hits"]
COUNTS += ["leak checks", "interrupts that Python dropped", "warnings"]
# A worker's line on the board. `doing` is its step's place in STEPS while it is in featstore, and
# `asked` that of a step to repeat; else they are -1.
_STATE = ("beats", "ready", "doing", "asked", "stop")
LINE = np.dtype([(name, np.int64) for name in (*_STATE, *COUNTS)])

SAVED = "saved.fs"
_READS = {"features": ["feat", "compact"], "edge_features": ["weight"]}
_RUN = 16  # neighbouring rows that have one writer
_SEEDS, _BATCH = 2000, 64
_ROUND_SECONDS = 3.0


class Worker:
    def __init__(
        self, shared: fs.FeatureStore, folder: Path, slot: int, seed: list[int], device: str
    ) -> None:
        board = shared_array(folder, "board")
        self.shared, self.folder, self.slot, self.line = shared, folder, slot, board[slot]
        self.device, self.random = torch.device(device), np.random.default_rng(seed)
        self.edges, self.ledgers = Edges(folder), {name: Ledger(folder, name) for name in TABLES}
        self.own_rows = {
            name: np.flatnonzero(np.arange(len(ledger)) // _RUN % len(board) == slot)
            for name, ledger in self.ledgers.items()
        }
        self._step, self._seconds = -1, dict.fromkeys(STEPS, 0.0)
        self._exposed_from, self._inside, self.interrupted = math.inf, False, False

    def on_interrupt(self, *_: object) -> None:
        """Ctrl-C as usual, but only inside featstore, so that the checks' own books stay right."""
        if self._inside and time.monotonic() >= self._exposed_from:
            self._exposed_from, self.interrupted = math.inf, True
            raise KeyboardInterrupt

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self.line["doing"] = self._step
        try:
            self._inside = True
            return function(*args, **options)
        finally:
            self._inside = False
            self.line["doing"] = -1

    def take(self, step: str, exposed: bool = False) -> None:
        self._step, self.interrupted, begun = list(STEPS).index(step), False, time.monotonic()
        # A long step would otherwise always be interrupted near its start.
        delay = max(0, self.random.uniform(-0.5, 1)) * self._seconds[step]
        self._exposed_from = begun + delay if exposed else math.inf
        try:
            getattr(self, step)()
            self._seconds[step] = time.monotonic() - begun
            self.line[f"{step} done"] += 1
        except (KeyboardInterrupt, Exception) as error:  # threading and NumPy may change its type
            if isinstance(error, Fault) or not self.interrupted:
                raise
            self.line[f"{step} interrupted"] += 1
        self.line["beats"] += 1

    @contextlib.contextmanager
    def round(self) -> Iterator[None]:
        """Views, caches and loaders last for a round. Nothing of them may be left after it."""
        with copy.copy(self.shared) as self.store:
            self.views, self.loader = {}, None
            self.mirrors = {name: Mirror(view) for name, view in self.store.items()}
            for name, view in self.store.items():
                hotness = np.resize(self.edges.out_degrees, len(view))
                budget = view.stored_bytes if name == "label" else view.stored_bytes // 3
                self.views[name] = view.to(self.device).cached(budget, hotness)
            yield
            self.line["cache hits"] += sum(own.stats().cache_hits for own in self.views.values())
            del self.views, self.loader, self.mirrors, view

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def some(self, most: int) -> int:
        """A count that is usually small."""
        return int(most ** (self.random.random() ** 2))

    def anywhere(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values).to(self.pick("cpu", self.device))

    def loader_options(self) -> dict[str, Any]:
        budget = int(self.shared["feat"].nbytes * self.pick(0.1, 0.4, 0.9))
        return _READS | {"device": self.device, "gpu_memory": budget, "window": self.pick(None, 3)}

    def check(self, name: str, ids: Any, rows: torch.Tensor, least: np.ndarray, how: str) -> None:
        self.ledgers[name].check(ids, rows, least, how)
        self.line["rows checked"] += len(ids)

    def read_cached(self, name: str, ids: np.ndarray) -> None:
        least = self.ledgers[name].done[ids]
        self.check(name, ids, self.mirrors[name].gather(ids), least, "the mirror")
        self.check(name, ids, self.views[name].gather(ids), least, "a cached view")

    def gather(self) -> None:
        name = self.pick(*TABLES)
        ledger, cached = self.ledgers[name], self.pick(True, False)
        ids = (self.random.random(self.some(20_000)) ** 3 * len(ledger)).astype(np.int64)
        ids -= self.pick(0, len(ledger))
        view, key = (self.views if cached else self.store)[name], self.anywhere(ids)
        least = ledger.done[ids]
        if self.pick(True, False):
            rows = self.call(view.__getitem__, key)
        else:
            dtype, queued = self.pick(None, torch.float64), self.pick(True, False)
            rows = self.call(view.gather, key, dtype=dtype, non_blocking=queued)
        self.check(name, ids, rows, least, "a cached gather" if cached else "a gather")

    def write(self) -> None:
        # One table at a time, or no window and no cache would ever be current.
        name = list(TABLES)[int(time.monotonic() * 2) % len(TABLES)]
        ledger, view, own = self.ledgers[name], self.store[name], self.own_rows[name]
        form = self.pick("ids", "ids", "general", "slice")
        if form == "slice":
            start = int(own[self.random.integers(len(own))]) // _RUN * _RUN
            key = slice(start, start + self.some(_RUN))
            ids = np.arange(*key.indices(len(ledger)))
        else:
            ids = own[self.random.integers(len(own), size=self.some(20_000))]
            key = self.anywhere(ids - self.pick(0, len(ledger)))
            key = (key, ...) if form == "general" else key
        self.read_cached(name, ids[:500])
        ledger.begun[ids] += 1
        rows = ledger.newest(ids)
        try:
            self.call(view.__setitem__, key, self.anywhere(rows))
        except KeyboardInterrupt:  # whatever has landed, caches must show it
            landed = ids[(view[ids] == rows).reshape(len(ids), -1).all(1).numpy()]
            ledger.done[landed] = ledger.begun[landed]
            self.read_cached(name, ids[:500])
            raise
        ledger.done[ids] = ledger.begun[ids]
        self.line["rows written"] += len(ids)
        self.read_cached(name, ids[:500])

    def checked(
        self, batches: Iterable[fs.Batch], most: int, saved: dict[str, np.ndarray] | None = None
    ) -> list[fs.Batch]:
        """Up to `most` batches, with a write now and then between two."""
        held, found = [self.call(iter, batches)], []
        del batches
        while len(found) < most:
            least = saved or {name: ledger.done.copy() for name, ledger in self.ledgers.items()}
            if (batch := self.call(next, held[0], None)) is None:
                break
            self.edges.check(batch)
            nodes, edges = batch.node_ids.cpu().numpy(), batch.edge_ids.cpu().numpy()
            reads = [(name, nodes, batch[name]) for name in _READS["features"]]
            reads.append(("weight", edges, batch["weight"]))
            if batch.pairs is None:
                reads.append(("label", nodes[: batch.num_seeds], batch.labels))
            for name, ids, rows in reads:
                self.check(name, ids, rows, least[name][ids], "a batch")
            found.append(batch)
            self.line["batches checked"] += 1
            self.line["beats"] += 1
            if self.random.random() < 0.1:
                self.write()
        self.call(held.clear)  # as `break` does
        return found

    def neighbor_loader(self, store: fs.FeatureStore) -> tuple[fs.NeighborLoader, np.ndarray]:
        seeds = self.random.choice(self.edges.nodes, _SEEDS, replace=False)
        options = self.loader_options() | {"labels": "label", "shuffle": True}
        return self.call(fs.NeighborLoader, store, seeds, FANOUTS, _BATCH, **options), seeds

    def load(self) -> None:
        if self.loader is None or self.random.random() < 0.1:
            self.loader = self.neighbor_loader(self.store)
        loader, seeds = self.loader
        most = self.pick(1, 2, 3, 7, len(loader) + 1)
        batches = self.checked(loader, most)
        require(len(batches) == min(most, len(loader)), "an epoch has the wrong length")
        places = torch.cat([own.input_ids for own in batches]).cpu().numpy()
        found = torch.cat([own.node_ids[: own.num_seeds] for own in batches]).cpu().numpy()
        require(np.array_equal(found, seeds[places]), "a batch has the wrong seeds")
        require(len(set(places)) == min(most * _BATCH, _SEEDS), "an epoch repeats or skips seeds")
        self.line["whole epochs"] += most > len(loader)

    def link(self) -> None:
        pairs = self.random.integers(self.edges.nodes, size=(2, 200))
        loader = self.call(fs.LinkLoader, self.store, pairs, FANOUTS, 20, **self.loader_options())
        for batch in self.checked(loader, self.pick(2, 99)):
            given = pairs[:, batch.input_ids.cpu().numpy()]
            found = batch.node_ids[batch.pairs].cpu().numpy()[:, : given.shape[1]]
            require(np.array_equal(found, given), "a batch has the wrong pairs")

    def fetch(self) -> None:
        sampler = fs.NeighborSampler(self.store.graph, FANOUTS, edge_ids=True)
        seeds = self.random.choice(self.edges.nodes, (10, _BATCH), replace=False)
        sampled = (sampler.sample(own, step) for step, own in enumerate(seeds))
        options = self.loader_options() | {"labels": "label"}
        self.checked(self.call(fs.fetch, self.store, sampled, **options), self.pick(2, 99))

    def save(self) -> None:
        before = {name: ledger.done.copy() for name, ledger in self.ledgers.items()}
        self.call(self.store.save, self.folder / SAVED)
        for name, ledger in self.ledgers.items():
            ledger.saved[:] = before[name]

    def open(self) -> None:
        saved = {name: ledger.saved.copy() for name, ledger in self.ledgers.items()}
        store = self.call(fs.open, self.folder / SAVED, writable=self.random.random() < 0.2)
        if self.random.random() < 0.2:  # its files become links
            self.call(store.save, own := self.folder / f"copy-{self.slot}.fs")
            store = self.call(fs.open, own)
        self.checked(self.neighbor_loader(store)[0], 2, saved)
        if self.pick(True, False):
            self.call(store.close)

    def verify(self) -> None:
        problems = self.call(opening.verify, self.folder / SAVED, int)[1]
        require(not problems, f"verify says {problems}")

    def warm_up(self) -> None:
        """Do the imports and the lasting allocations, before interrupts and leak checks."""
        if self.device.type == "cuda":
            start_nvrtc()
        with self.round():
            for step in [*STEPS, *["gather", "write"] * 20]:
                self.take(step)

    def run(self) -> None:
        self.warm_up()
        holdings, parent = (
            Holdings(self.folder, self.device.type == "cuda"),
            multiprocessing.parent_process(),
        )
        steps, chances = list(STEPS), np.array(list(STEPS.values())) / sum(STEPS.values())
        self.line["ready"] = 1
        while not self.line["stop"] and parent.is_alive():
            end = time.monotonic() + _ROUND_SECONDS
            with self.round():
                while time.monotonic() < end and not self.line["stop"]:
                    asked = self.line["asked"]
                    step = steps[asked] if asked >= 0 else self.random.choice(steps, p=chances)
                    # Some steps are spared, so that long ones end too, and a hang stays one.
                    self.take(step, self.random.random() < 0.7)
            growth = holdings.check()
            self.line["leak checks"] += 1
            (self.folder / f"growth-{os.getpid()}").write_text(json.dumps(growth))


def start_nvrtc() -> None:
    """For some 60 ms of a process's first compilation, NVRTC answers SIGINT by ending it."""
    nvrtc = bindings("nvrtc")
    nvrtc.nvrtcCompileProgram(nvrtc.nvrtcCreateProgram(b"", b"empty.cu", 0, [], [])[1], 0, [])


def main(store: fs.FeatureStore, folder: Path, slot: int, seed: list[int], device: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    worker, said = Worker(store, folder, slot, seed, device), set()

    def fail(error: BaseException) -> NoReturn:
        traceback.print_exception(error, limit=-8)
        (folder / f"fault-{os.getpid()}").write_text(f"{type(error).__name__}: {error}")
        sys.stderr.flush()
        os._exit(1)

    def on_unraisable(report: Any) -> None:
        if not isinstance(report.exc_value, KeyboardInterrupt):
            fail(report.exc_value)
        worker.line["interrupts that Python dropped"] += 1  # it came in a finaliser
        worker.interrupted = False

    def on_warning(message: Warning, *_: object) -> None:
        worker.line["warnings"] += 1
        if slot == 0 and (text := str(message))[-40:] not in said:
            said.add(text[-40:])
            print(f"warning: {text}", file=sys.stderr, flush=True)

    sys.unraisablehook, warnings.showwarning = on_unraisable, on_warning
    threading.excepthook = lambda report: fail(report.exc_value)
    signal.signal(signal.SIGINT, worker.on_interrupt)
    try:
        worker.run()
    except BaseException as error:
        fail(error)
