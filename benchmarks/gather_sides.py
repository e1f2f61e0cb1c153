"""The two sides of gather.py. Each holds a table in a process of its own, and times its turns."""

import importlib
import importlib.util
import time
from collections.abc import Callable

import common
import link
import torch
import wholegraph_peer
from gather_cases import SMALL_BATCH, Case
from report import Record
from unordered import Unordered

import featstore as fs

Gather = Callable[[torch.Tensor], torch.Tensor]


class _Side:
    """A subclass makes `_table`, on the host, and the `_methods` that gather from it."""

    _table: torch.Tensor
    _methods: dict[str, Gather]

    def prepare(self, case: Case, rounds: int, calls: int) -> list[str]:
        """Draw the ids, warm each method up, and return the methods' names."""
        self._rounds = {}
        # Each side's first method has the same ids. A second would find their addresses translated.
        for index, (method, gather) in enumerate(self._methods.items()):
            numbers = common.generator(case.ids + index)
            sizes = [common.TRIALS] + [common.WARM_UPS + calls] * rounds
            size = sum(sizes), case.ids
            ids = torch.randint(len(self._table), size, generator=numbers, device="cuda")
            warm_up, *self._rounds[method] = map(list, ids.split(sizes))
            common.time_calls(gather, warm_up)
        return list(self._methods)

    def take_turn(self, method: str, number: int) -> Record:
        rounds = self._rounds[method]
        seconds, cores, rows = common.time_calls(self._methods[method], rounds[number])
        if number == len(rounds) - 1:
            common.check_every_row(self._table, rounds[number][-1], rows)
            time.sleep(0.02)  # torch's threads spin after their work
        return {"seconds": seconds, "cores": cores}


class Featstore(_Side):
    """featstore with and without CPU threads, and the baselines on the same table."""

    def __init__(self) -> None:
        fs.UnifiedTensor(torch.ones(1, 4)).gather([0])  # start CUDA outside the timed part
        self._store = fs.FeatureStore()

    def make_table(self, case: Case) -> float:
        """Returns the seconds that allocating and pinning took."""
        self._table = torch.empty(0)
        self._store.close()
        self._store, start = fs.FeatureStore(), time.perf_counter()
        self._view = self._store.empty("feat", case.shape)
        self._view.as_cuda()
        seconds = time.perf_counter() - start
        self._table = self._view.host
        common.fill(self._table)
        self._methods = {"featstore": self._with(None), "featstore, no threads": self._with(0)}
        return seconds

    def _with(self, threads: int | None) -> Gather:
        view = self._view.to(self._view.device)
        view.cpu_threads = threads
        return view.gather

    def time_baselines(self, case: Case) -> dict[str, Record]:
        table, found, calls = self._table, {}, 100 if case.ids == SMALL_BATCH else 5
        if importlib.util.find_spec("cupy"):
            unordered = Unordered(self._view.as_cuda())
            found["unordered zero-copy"] = common.time_gather(unordered, table, case.ids, calls)
        found["x[ids].cuda()"] = common.time_gather(
            lambda ids: table[ids].cuda(), table, case.ids, calls, "cpu"
        )
        return found

    def time_copy(self, case: Case) -> Record:
        return link.time_copy(self._table[: case.ids], 15)


class WholeGraph(_Side):
    """Its tables are slow to allocate, so all row widths of one size share the same memory."""

    def __init__(self) -> None:
        self._module, self._communicator = wholegraph_peer.start()
        self._memory, self._gib = None, 0.0

    def make_table(self, case: Case) -> float:
        """Returns the seconds that allocating and pinning took, or 0 if the memory was at hand."""
        seconds = 0.0 if case.gib == self._gib else self._allocate(case.gib)
        rows, width = case.shape
        self._table = self._floats[: rows * width].view(rows, width)
        binding = importlib.import_module("pylibwholegraph.binding.wholememory_binding")
        description = binding.PyWholeMemoryTensorDescription()
        description.set_shape([rows, width])
        description.set_stride([width, 1])
        description.set_dtype(self._memory.wmb_tensor.dtype)
        handle = self._memory.wmb_tensor.get_wholememory_handle()
        tensor = type(self._memory)(binding.make_handle_as_wholememory(description, handle))
        self._methods = {"WholeGraph": tensor.gather}
        return seconds

    def _allocate(self, gib: float) -> float:
        if self._memory is not None:
            del self._table, self._floats
            self._module.destroy_wholememory_tensor(self._memory)
        shape, start = [-(-int(gib * common.GIB) // 512), 128], time.perf_counter()
        self._memory = self._module.create_wholememory_tensor(
            self._communicator, "continuous", "cpu", shape, torch.float32, None
        )
        seconds, self._gib = time.perf_counter() - start, gib
        table = self._memory.get_local_tensor(host_view=True)[0]
        common.fill(table)
        self._floats = table.view(-1)
        return seconds

    def close(self) -> None:
        self._module.finalize()
