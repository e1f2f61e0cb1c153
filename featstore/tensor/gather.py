"""The one gather path: look up the cache, order the misses, fetch them, decode."""

import weakref
from typing import NamedTuple

import torch

from featstore.kernels import cpu, cuda
from featstore.kernels.rows import BadId, Rows
from featstore.memory import pins
from featstore.memory.region import Region
from featstore.runtime import devices, forks, gpu_memory, placement
from featstore.tensor import cache, disk, faults, plan, staging
from featstore.tensor.faults import FaultSlot
from featstore.tensor.route import Route, route_of
from featstore.tensor.stats import Stats
from featstore.tensor.table import Table

CPU, KERNEL, SHARED, STAGED = "cpu", "kernel", "kernel+threads", "staged"


class Gatherer:
    """One view's reads by id: its settings, its counts, and the errors that await it."""

    def __init__(
        self, table: Table, cpu_threads: int | None, request: cache.Request | None
    ) -> None:
        self.table = table
        self.cpu_threads = cpu_threads
        self.request = request
        self._later: FaultSlot | None = None
        self._paths: dict[str, int] = {}
        self._path: str | None = None
        self._loose_bytes = 0  # stored bytes read without going by row
        self._graph_memory: list[object] = []  # what the replays of captured calls use
        self.rows_ahead = 0  # read from the host into windows
        self.remote_bytes = 0  # of those, from other hosts
        self.block_rows = 0  # that the memory of a loader's latest batch had room for
        self._hits = 0
        self._hit_counters: dict[int, torch.Tensor] = {}

    def threads(self) -> int:
        return placement.threads(self.cpu_threads)

    def count(self, path: str, rows: int, loose_bytes: int = 0) -> None:
        self._path = path
        self._paths[path] = self._paths.get(path, 0) + rows
        self._loose_bytes += loose_bytes

    def stats(self) -> Stats:
        table, rows, hits, held = self.table, sum(self._paths.values()), self._hits, []
        from_windows = 0
        if not forks.cuda_is_lost():
            for device, counter in self._hit_counters.items():
                torch.cuda.synchronize(device)
                hits += int(counter[0])
                from_windows += int(counter[1])
        if self.request is not None:
            held = [built for built in table.caches.get(self.request, {}).values() if built]
        stored = rows * table.row_bytes + self._loose_bytes
        host_bytes = stored + (self.rows_ahead - from_windows - hits) * table.row_bytes
        return Stats(
            rows=rows,
            cache_hits=hits,
            host_bytes=host_bytes,
            remote_bytes=self.remote_bytes,
            path=self._path,
            paths=dict(self._paths),
            bytes_saved=stored // table.stored_dtype.itemsize * table.dtype.itemsize - host_bytes,
            cached_rows=sum(built.length for built in held),
            cache_bytes=sum(built.nbytes for built in held),
        )

    def raise_reported(self) -> None:
        if self._later is not None:
            try:
                self._later.check()
            except BadId as bad:
                error = self.table.out_of_range(bad.value, bad.position)
                raise IndexError(f"{error}; an earlier non-blocking gather gave zeros") from None

    def to_cpu(
        self, ids: torch.Tensor, dtype: torch.dtype, out: torch.Tensor | None
    ) -> torch.Tensor:
        table, region, fresh = self.table, self.table.open(), out is None
        ids = ids.cpu()
        if out is None:
            out = torch.empty((*ids.shape, *table.shape[1:]), dtype=dtype, device=devices.CPU)
        with region.guard:
            rows = table.rows(region)
            region.settle()
            try:
                if region.on_disk:
                    disk.gather(rows, ids, out, self.threads())
                else:
                    cpu.gather(rows, ids, out.data_ptr(), dtype, self.threads(), fresh)
            except BadId as bad:
                raise table.out_of_range(bad.value, bad.position) from None
        self.count(CPU, ids.numel())
        return out

    def to_gpu(
        self,
        ids: torch.Tensor,
        device: torch.device,
        dtype: torch.dtype,
        out: torch.Tensor | None,
        wait: bool,
        window: cuda.WindowArgs = cuda.NO_WINDOW,
    ) -> torch.Tensor:
        """Gather on the current stream. Unless told to wait, only queue the kernel.

        `window` holds rows that were fetched ahead. It is tried after the cache.
        """
        table, region = self.table, self.table.open()
        devices.require_cuda()
        capturing = torch.cuda.is_current_stream_capturing()
        if capturing and (wait or not ids.is_cuda):
            raise RuntimeError(
                "a CUDA graph can capture only u.gather(cuda_ids, non_blocking=True)"
            )
        kept = self._graph_memory if capturing else None
        if out is None:
            out = gpu_memory.empty((*ids.shape, *table.shape[1:]), dtype, device, kept)
        with region.guard:
            try:
                path = self._fill(region, _Call(table.rows(region), ids, out, wait, kept, window))
            except BadId as bad:
                raise table.out_of_range(bad.value, bad.position) from None
        if not capturing:
            self.count(path, ids.numel())
        return out

    def build_cache(self, device: torch.device) -> cache.Cache | None:
        """Take now the GPU memory that the first gather would."""
        table, region = self.table, self.table.open()
        if self.request is not None and table.nbytes:
            devices.require_cuda()
            with region.guard:
                region.refresh()
                if not region.pin(device.index):
                    return cache.find(self.request, table, region, device.index)
        return None

    def _fill(self, region: Region, call: "_Call") -> str:
        rows, ids, out, wait, kept, window = call
        table, device, threads = self.table, out.get_device(), self.threads()
        if not table.nbytes or not ids.numel():
            # There are no bytes to read, yet the ids may be wrong.
            if ids.numel() and (wait or ids.is_cpu or not rows.length):
                cpu.check_ids(rows, ids.cpu(), threads)
            return KERNEL
        route = route_of(table, device)
        kernel = route.kernel(region, rows, out.dtype, out.data_ptr(), bool(window.words))
        if kernel is None:
            region.settle()
            staging.gather_alone(rows, ids.cpu(), out, threads, region.on_disk)
            return STAGED
        if ids.is_cpu and not wait:
            cpu.check_ids(rows, ids, threads)
        held, cached = self._cache(region, rows, device, kept is not None, window)
        if wait:
            slot = faults.for_this_thread()
            pins.registry.catch_up()
        else:
            slot = self._later = self._later or FaultSlot()
        helped = _run(route, kernel, call, cached, slot, threads)
        if not wait:
            region.work(device).note(holder=None if kept is None else self)
        else:
            try:
                slot.check()
            except BadId:
                self.count(KERNEL, ids.numel() if cached.hits else 0)  # as its hits were counted
                cpu.check_ids(rows, ids.cpu(), threads)  # names the first; the kernel names any
                raise
        if held and held.whole and kept is None:
            self._hits += ids.numel()
        return SHARED if helped else KERNEL

    def _cache(
        self, region: Region, rows: Rows, device: int, capturing: bool, window: cuda.WindowArgs
    ) -> tuple[cache.Cache | None, cuda.CacheArgs]:
        if held := self.request and cache.find(self.request, self.table, region, device):
            self._graph_memory += [held.for_graphs] * capturing
            counter = 0 if held.whole or capturing else self.hit_counter(device)
            return held, held.arguments(rows, counter, capturing)
        return None, cuda.CacheArgs(
            hits=self.hit_counter(device)
        ) if window.words else cuda.NO_CACHE

    def hit_counter(self, device: int) -> int:
        if device not in self._hit_counters:
            counter = torch.zeros(2, dtype=torch.int64, device=device)
            torch.cuda.current_stream(device).synchronize()  # before any stream adds to it
            pins.retire_with(self, device, counter)
            self._hit_counters.setdefault(device, counter)
        return self._hit_counters[device].data_ptr()


class Repeat:
    """The choices of one gather from GPU memory, kept for others like it.

    It serves valid ids on the current stream, until the table is written.
    """

    def __init__(self, gatherer: Gatherer, device: int, window: cuda.WindowArgs) -> None:
        table, region = gatherer.table, gatherer.table.open()
        self._gatherer, self._device, self._window = gatherer, device, window
        self._rows, self._work = table.rows(region), region.work(device)
        route, self._stream = route_of(table, device), cuda.current_stream(device)
        self._kernel = route.kernel(region, self._rows, table.dtype, 0, bool(window.words))
        held, self._cached = gatherer._cache(region, self._rows, device, False, window)
        self._held = weakref.ref(held) if held else None  # a new plan must be able to free it
        self._whole = bool(held and held.whole)

    def run(self, ids: cuda.Ids, out: int) -> bool:
        """Queue the gather, or return False if these choices do not hold."""
        held = self._held() if self._held else None
        if (
            self._kernel is None
            or (self._held is not None and (held is None or held.has_ended()))
            or not (self._whole or self._window.words)
            or not 0 < ids.length <= cuda.MAX_IDS
            or self._stream != cuda.current_stream(self._device)
        ):
            return False
        self._kernel.run(
            self._rows, ids, out, plan.ON_GPU, (0, 0), False, self._cached, self._window
        )
        self._work.note()
        self._gatherer.count(KERNEL, ids.length)
        self._gatherer._hits += ids.length * self._whole
        return True


class _Call(NamedTuple):
    rows: Rows
    ids: torch.Tensor
    out: torch.Tensor
    wait: bool
    graph_memory: list[object] | None  # None unless a CUDA graph is being captured
    window: cuda.WindowArgs


def _run(
    route: Route,
    kernel: cuda.Gather,
    call: _Call,
    cached: cuda.CacheArgs,
    slot: FaultSlot,
    threads: int,
) -> int:
    """Return how many rows CPU threads delivered."""
    rows, ids, out, wait, kept, window = call
    device, width, helped = out.get_device(), rows.bytes_as(out.dtype), 0
    parts = (ids,) if ids.numel() <= cuda.MAX_IDS else ids.view(-1).split(cuda.MAX_IDS)
    for index, part in enumerate(parts):
        if part.get_device() != device:
            part = part.to(device, non_blocking=True)
        if window.words or (cached.rows and not cached.words):
            chosen = plan.ON_GPU
        else:
            chosen = plan.widen(route.plan(rows, part.numel(), threads, wait), rows, out.dtype)
        start = index * cuda.MAX_IDS
        target, fault = out.data_ptr() + start * width, slot.argument(start)
        arguments = (rows, cuda.Ids.of(part), target, chosen, fault, wait, cached, window)
        if chosen.threads:
            stage = staging.stage_of(device)
            with stage.lock:
                helped += kernel.run(*arguments, ring=stage.ring)
        else:
            kernel.run(*arguments, graph_memory=kept)
    return helped
