"""`Gatherer`: reads a table by ids, through its cache and its source."""

import functools
import os

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cpu, gather
from featstore.kernels.backend import CPU, Backend, backend_of
from featstore.kernels.gather import CacheArgs, GatherCall, GatherKernel, Plan, Ring
from featstore.kernels.rows import BadId, Rows
from featstore.kernels.structs import Address
from featstore.memory import pins
from featstore.runtime import devices, forks, locks, placement
from featstore.tensor import cache, faults, hotness
from featstore.tensor.cache import DeviceCache
from featstore.tensor.faults import FaultSlot
from featstore.tensor.row_window import Heap, IdLists, RowWindow
from featstore.tensor.sources import base, gather_plan
from featstore.tensor.sources.base import HostIds, RowRequest, RowSource
from featstore.tensor.sources.choice import source_of
from featstore.tensor.sources.pinned import PinnedSource
from featstore.tensor.stats import Counters, Stats
from featstore.tensor.table import Table


class Gatherer:
    """One view's or one loader's reads of a table: its settings, counts and pending errors.

    Attributes:
        request: The cache that it reads through, if any.
    """

    def __init__(
        self, table: Table, cpu_threads: int | None, request: cache.Request | None
    ) -> None:
        self.table = table
        self.cpu_threads = cpu_threads
        self.request = request
        self.counters = Counters()
        self._later: FaultSlot | None = None
        self._graph_memory: list[object] = []  # what the replays of captured calls use

    def threads(self) -> int:
        return placement.threads(self.cpu_threads)

    def stats(self) -> Stats:
        caches = [] if self.request is None else cache.built_for(self.request, self.table)
        return self.counters.summarise(
            self.table,
            cached_rows=sum(built.length for built in caches),
            cache_bytes=sum(built.nbytes for built in caches),
        )

    def raise_reported(self) -> None:
        """Raise for a bad id that a non-blocking gather has met since the last call."""
        if self._later is not None:
            try:
                self._later.check()
            except BadId as bad:
                error = self.table.out_of_range(bad.value, bad.position)
                raise IndexError(f"{error}; an earlier non-blocking gather gave zeros") from None

    def cache_for(self, source: RowSource) -> DeviceCache | None:
        """The cache on the source's device. The first call takes its memory."""
        if self.request is None or not source.backend.is_gpu or not self.table.nbytes:
            return None
        with source.region.guard:
            if source.kernel(source.layout(), self.table.dtype, 0) is None:
                return None
            return cache.find(self.request, self.table, source)

    def build_cache(self, device: torch.device) -> DeviceCache | None:
        """Take now the GPU memory that the first gather would, and start to fill it."""
        if self.request is None or not self.table.nbytes:
            return None
        devices.require_cuda()
        source = source_of(self.table, backend_of(device))
        held = self.cache_for(source)
        if held is not None:
            with source.region.guard:
                held.arguments(source, 0, capturing=False)
        return held

    def to_device(self, ids: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The rows in their own type, complete on return."""
        if device.type == "cpu":
            return self.to_cpu(ids, self.table.dtype, None)
        return self.to_gpu(ids, device, self.table.dtype, None, wait=True)

    def to_cpu(
        self,
        ids: torch.Tensor,
        dtype: torch.dtype,
        out: torch.Tensor | None,
        earlier: RowWindow | None = None,
    ) -> torch.Tensor:
        """Gather with CPU threads. `earlier` is as for `to_gpu`."""
        table, region, fresh = self.table, self.table.open(), out is None
        ids, source = ids.cpu(), source_of(table, CPU)
        if out is None:
            out = torch.empty((*ids.shape, *table.shape[1:]), dtype=dtype, device=devices.CPU)
        with region.guard:
            rows = table.rows(region)
            region.settle()
            try:
                if source.in_place or not table.nbytes:
                    cpu.gather(rows, ids, out.data_ptr(), dtype, self.threads(), fresh)
                else:
                    self._through_windows(source, ids, out, earlier)
            except BadId as bad:
                raise table.out_of_range(bad.value, bad.position) from None
        self.counters.add(base.CPU, ids.numel())
        return out

    def to_gpu(
        self,
        ids: torch.Tensor,
        device: torch.device,
        dtype: torch.dtype,
        out: torch.Tensor | None,
        wait: bool,
        earlier: RowWindow | None = None,
    ) -> torch.Tensor:
        """Gather on the current stream. Unless told to wait, only queue the kernel if that will do.

        A source that is not read in place is spared the rows that the window `earlier` holds.
        """
        table, region, backend = self.table, self.table.open(), backend_of(device)
        devices.require_cuda()
        capturing = backend.is_capturing()
        if capturing and (wait or not ids.is_cuda):
            raise RuntimeError(
                "a CUDA graph can capture only u.gather(cuda_ids, non_blocking=True)"
            )
        if out is None:
            kept = self._graph_memory if capturing else None
            out = gather.allocate(backend, (*ids.shape, *table.shape[1:]), dtype, kept)
        with region.guard:
            try:
                path = self._fill(backend, table.rows(region), ids, out, wait, capturing, earlier)
            except BadId as bad:
                raise table.out_of_range(bad.value, bad.position) from None
        if not capturing:
            self.counters.add(path, ids.numel())
        return out

    def _fill(
        self,
        backend: Backend,
        rows: Rows,
        ids: torch.Tensor,
        out: torch.Tensor,
        wait: bool,
        capturing: bool,
        earlier: RowWindow | None,
    ) -> str:
        """Choose the way to a GPU, take it, and return its name."""
        if not self.table.nbytes or not ids.numel():
            # There are no bytes to read, yet the ids may be wrong.
            if ids.numel() and (wait or not backend.holds(ids) or not rows.length):
                cpu.check_ids(rows, backend.download(ids), self.threads())
            return base.KERNEL
        source = source_of(self.table, backend)
        if isinstance(source, PinnedSource):
            if kernel := source.kernel(rows, out.dtype, out.data_ptr()):
                return self._in_place(source, kernel, rows, ids, out, wait, capturing)
        elif source.kernel(source.layout(), out.dtype, out.data_ptr(), window=True):
            self._through_windows(source, backend.download(ids), out, earlier)
            return source.path
        self._without_kernels(rows, backend.download(ids), out)
        return base.STAGED

    def _in_place(
        self,
        source: PinnedSource,
        kernel: GatherKernel,
        rows: Rows,
        ids: torch.Tensor,
        out: torch.Tensor,
        wait: bool,
        capturing: bool,
    ) -> str:
        """One native call, in which the kernel reads the cache and the table."""
        backend, helped = source.backend, 0
        on_device = backend.holds(ids)
        if not wait and not on_device and ids.is_cpu:
            cpu.check_ids(rows, ids, self.threads())
        held = None if self.request is None else cache.find(self.request, self.table, source)
        cached = None if held is None else self._cache_arguments(held, source, capturing)
        if wait:
            slot = faults.for_this_thread(backend)
            pins.registry.catch_up()
        else:
            slot = self._later = self._later or FaultSlot(backend)
        graph_memory = self._graph_memory if capturing else None
        pieces = (ids,) if ids.numel() <= gather.MAX_IDS else ids.view(-1).split(gather.MAX_IDS)
        for index, piece in enumerate(pieces):
            if not on_device:
                piece = backend.upload(piece, non_blocking=True)
            start = index * gather.MAX_IDS
            call = kernel.call(rows, piece, out.data_ptr())
            call.out += start * call.out_row_bytes
            call.fault, call.mark = slot.argument(start)
            call.wait = wait
            if cached is not None:
                call.cache = cached
            plans: tuple[Plan, ...] = (gather.ON_DEVICE,)
            if held is None or not held.whole:
                plans = source.plans(rows, piece.numel(), self.cpu_threads, wait)
                plans = gather_plan.widen(plans, rows, out.dtype)
            if len(plans) == 1 and not plans[0].threads:
                kernel.run(call, plans[0], graph_memory=graph_memory)
            else:
                helped += _run_fastest(source, kernel, call, plans)
        if wait:
            try:
                slot.check()
            except BadId:
                if cached is not None and cached.hits:  # its hits have been counted
                    self.counters.add(base.KERNEL, ids.numel())
                # This names the first bad id, and the kernel names any.
                cpu.check_ids(rows, backend.download(ids), self.threads())
                raise
        else:
            source.region.work(backend.device.index).note(holder=self if capturing else None)
        if held is not None and held.whole and not capturing:
            self.counters.whole_cache_hits += ids.numel()
        return base.SHARED if helped else base.KERNEL

    def _cache_arguments(self, held: DeviceCache, source: RowSource, capturing: bool) -> CacheArgs:
        hits: Address = 0
        if capturing:
            self._graph_memory.append(held.for_graphs)
        elif not held.whole:
            hits = self.counters.on_device(source.backend)
        return held.arguments(source, hits, capturing)

    def _through_windows(
        self, source: RowSource, ids: torch.Tensor, out: torch.Tensor, earlier: RowWindow | None
    ) -> None:
        """Treat the ids, which are on the host, as windows of one batch each."""
        backend, rows, threads = source.backend, source.layout(), self.threads()
        cpu.check_ids(rows, ids, threads)
        kernel = source.kernel(rows, out.dtype, out.data_ptr(), window=True)
        assert kernel is not None
        held, hits = self.cache_for(source), self.counters.on_device(backend)
        cached = CacheArgs(hits=hits) if held is None else held.arguments(source, hits, False)
        valid = ids.numpy().reshape(-1).astype(np.int64) % rows.length
        if len(valid) * rows.row_bytes < min(hotness.index_bytes(rows.length), source.piece_bytes):
            return self._without_index(source, valid, out, held, cached)
        step, order = max(1, source.piece_bytes // rows.row_bytes), None
        if step < len(valid) < 2**31:  # each piece then reads its own part of the table
            order = np.argsort(valid).astype(np.int32)
            valid = valid[order]
        for start in range(0, len(valid), step):
            piece = backend.upload(torch.from_numpy(valid[start : start + step]))
            # A cache of the whole table has no index, and then nothing is left to fetch.
            lists = IdLists.of([piece[:0] if held is not None and held.whole else piece])
            window = RowWindow(source, lists, cached.index or 0, Heap(backend), threads)
            window.allocate(Heap(backend))
            if earlier is not None and earlier.source is source:
                window.carry_from(earlier, self.counters.window_hits_on(backend))
            window.start(blocks=0)
            window.finish(self.counters)
            self.counters.prefetched_rows += len(window.ids)
            call = kernel.call(rows, piece, out.data_ptr())
            if order is None:
                call.out += start * call.out_row_bytes
            else:
                positions = backend.upload(torch.from_numpy(order[start : start + step]))
                call.positions = positions.data_ptr()
            call.cache, call.window, call.wait = cached, window.arguments, True
            kernel.run(call, gather.ON_DEVICE, threads)
            del window  # before the next takes its memory

    def _without_index(
        self,
        source: RowSource,
        ids: HostIds,
        out: torch.Tensor,
        held: DeviceCache | None,
        cached: CacheArgs,
    ) -> None:
        """For a few rows of a large table, which a window's index would outweigh."""
        backend, rows, threads = source.backend, source.layout(), self.threads()
        kernel = source.kernel(rows, out.dtype, out.data_ptr())
        assert kernel is not None

        def place(
            layout: Rows, wanted: HostIds, where: npt.NDArray[np.bool_], hot: CacheArgs
        ) -> None:
            on_device = backend.upload(torch.from_numpy(wanted))
            positions = backend.upload(torch.from_numpy(np.flatnonzero(where).astype(np.int32)))
            call = kernel.call(layout, on_device, out.data_ptr())
            call.positions, call.cache, call.wait = positions.data_ptr(), hot, True
            if len(wanted):
                kernel.run(call, gather.ON_DEVICE, threads)

        is_hit = np.zeros(len(ids), np.bool_)
        if isinstance(held, cache.Cache):
            is_hit = held.contains(ids)
            place(rows, ids[is_hit], is_hit, cached)
        missed, places = np.unique(ids[~is_hit], return_inverse=True)
        memory, listed = Heap(backend).take(len(missed) * rows.row_bytes), torch.from_numpy(missed)
        request = RowRequest(backend.upload(listed), memory.data_ptr(), gather.ON_DEVICE, threads)
        source.start(request)
        source.finish(request)
        self.counters.add_fetch(request)
        self.counters.prefetched_rows += len(missed) - len(places)  # a repeat is not read again
        fetched = rows._replace(address=memory.data_ptr(), length=len(missed))
        place(fetched, places, ~is_hit, CacheArgs())

    def _without_kernels(self, rows: Rows, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Gather on the CPU, and copy the result."""
        cpu.check_ids(rows, ids, self.threads())
        step = max(1, RowSource.piece_bytes // rows.bytes_as(out.dtype))
        targets = out.view(-1, *self.table.shape[1:]).split(step)
        on_cpu = Gatherer(self.table, self.cpu_threads, None)
        for piece, target in zip(ids.view(-1).split(step), targets, strict=True):
            target.copy_(on_cpu.to_cpu(piece, out.dtype, None))


def _run_fastest(
    source: PinnedSource, kernel: GatherKernel, call: GatherCall, plans: tuple[Plan, ...]
) -> int:
    """Run a gather that waits, and return how many rows CPU threads delivered."""
    backend, job = source.backend, (call.out_row_bytes, bool(call.cache.rows))
    with source.trials.choose(job, plans, call.count, backend.current_stream().synchronize) as plan:
        if not plan.threads:
            return kernel.run(call, plan)
        helpers = _helpers_of(backend)
        with helpers.lock:
            return kernel.run(call, plan, ring=helpers.ring)


class _Helpers:
    """The ring through which CPU threads share one GPU's gathers. A call holds `lock`."""

    def __init__(self, backend: Backend) -> None:
        self.lock, self._backend = locks.plain(), backend
        forks.abandon(self)

    @functools.cached_property
    def ring(self) -> Ring:
        return Ring(self._backend)


_helpers: dict[Backend, _Helpers] = {}
os.register_at_fork(after_in_child=_helpers.clear)


def _helpers_of(backend: Backend) -> _Helpers:
    return _helpers.get(backend) or _helpers.setdefault(backend, _Helpers(backend))
