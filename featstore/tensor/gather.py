"""The one gather path. Every read of rows by id comes through `to_cpu` or `to_gpu`."""

import torch

from featstore.kernels import cpu, cuda
from featstore.kernels.rows import BadId, Rows
from featstore.memory.region import Region
from featstore.runtime.driver import CudaError
from featstore.runtime.messages import format_size, warn
from featstore.tensor import plan, staging
from featstore.tensor.faults import FaultSlot
from featstore.tensor.table import Table

CPU, KERNEL, SHARED, STAGED = "cpu", "kernel", "kernel+threads", "staged"

PIN_REMEDY = (
    "Raise the locked-memory limit (`ulimit -l`; Docker's `--ulimit memlock=-1`), or, for a "
    "mapped file, copy the data with store[key] = x. `featstore doctor` tells more."
)


class Route:
    """What this process has learnt about reading one table on one GPU."""

    def __init__(self, table: Table, device: int) -> None:
        self._device = device
        self._subject = f"{table.label} ({format_size(table.nbytes)})"
        self._kernels: dict[tuple[torch.dtype, int, int], cuda.Gather | None] = {}
        self._warned = False

    def kernel(
        self, region: Region, rows: Rows, dtype: torch.dtype, out: int
    ) -> cuda.Gather | None:
        """The kernel for this call, with the table pinned; or None, which is said once."""
        if cause := region.pin(self._device):
            self._give_up(f"cannot be pinned: {cause}", PIN_REMEDY)
            return None
        key = (dtype, rows.address % 128, out % 16)
        if key not in self._kernels:
            try:
                cuda.load_order(self._device)
                self._kernels[key] = cuda.Gather(self._device, rows, dtype, out)
            except CudaError as error:
                self._kernels[key] = None
                self._give_up(f"has no gather kernel: {error}", "`featstore doctor` tells more.")
        return self._kernels[key]

    def _give_up(self, problem: str, remedy: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"{self._subject} {problem}. CPU threads will stage its rows for GPU "
                f"{self._device}, which is slower and makes the host wait. {remedy}"
            )


def route_of(table: Table, device: int) -> Route:
    route: Route = table.routes.get(device) or table.routes.setdefault(device, Route(table, device))
    return route


def to_cpu(table: Table, ids: torch.Tensor, out: torch.Tensor, threads: int, fresh: bool) -> str:
    """Fill `out` from CPU ids. `fresh` says that it was allocated for this call."""
    region = table.open()
    with region.guard:
        rows = table.rows(region)
        region.settle()
        try:
            cpu.gather(rows, ids, out.data_ptr(), out.dtype, threads, cpu.FRESH * fresh)
        except BadId as bad:
            raise table.out_of_range(bad.value, bad.position) from None
    return CPU


def to_gpu(
    table: Table, ids: torch.Tensor, out: torch.Tensor, threads: int, later: FaultSlot | None
) -> str:
    """Fill `out` on the current stream, and return the path taken.

    Given `later`, the kernel is only queued, and reports a bad id there.
    """
    region, device = table.open(), out.device.index
    capturing = torch.cuda.is_current_stream_capturing()
    if capturing and (later is None or not ids.is_cuda):
        raise RuntimeError(
            "a CUDA graph can capture only u.gather(ids, non_blocking=True), with ids on the GPU"
        )
    ids = ids.view(-1)
    with region.guard:
        rows = table.rows(region)
        try:
            if not out.numel() or not table.nbytes:
                _gather_nothing(rows, ids, waits=later is None or not ids.is_cuda)
                return KERNEL
            route = route_of(table, device)
            kernel = route.kernel(region, rows, out.dtype, out.data_ptr())
            if kernel is None:
                region.settle()
                staging.gather_alone(rows, ids.cpu(), out, threads)
                return STAGED
            if later is None:
                return _gather_now(kernel, rows, ids, out, threads)
            if ids.is_cpu:
                cpu.check_ids(rows, ids, threads)
            _launch(kernel, rows, ids, out, 0, later)
            region.work(device).note(holder=later if capturing else None)
            return KERNEL
        except BadId as bad:
            raise table.out_of_range(bad.value, bad.position) from None


def _gather_nothing(rows: Rows, ids: torch.Tensor, waits: bool) -> None:
    """There are no bytes to read, yet ids may still be wrong."""
    if ids.numel() and (waits or not rows.length):
        cpu.check_ids(rows, ids.cpu(), 1)


def _gather_now(
    kernel: cuda.Gather, rows: Rows, ids: torch.Tensor, out: torch.Tensor, threads: int
) -> str:
    slot = FaultSlot()
    try:
        helped = _launch(kernel, rows, ids, out, threads, slot)
    finally:
        torch.cuda.current_stream(out.device).synchronize()
    try:
        slot.check()
    except BadId:
        cpu.check_ids(rows, ids.cpu(), threads)  # names the first, where the kernel names any
        raise
    return SHARED if helped else KERNEL


def _launch(
    kernel: cuda.Gather,
    rows: Rows,
    ids: torch.Tensor,
    out: torch.Tensor,
    threads: int,
    slot: FaultSlot,
) -> int:
    """Queue the work, and return how many rows CPU threads delivered."""
    stream = torch.cuda.current_stream(out.device)
    width, helped = rows.bytes_as(out.dtype), 0
    for start in range(0, len(ids), cuda.MAX_IDS):
        part = ids[start : start + cuda.MAX_IDS].to(out.device, non_blocking=True)
        target, fault = out.data_ptr() + start * width, slot.argument(start)
        chosen = plan.choose(rows, len(part), threads)
        if chosen.buckets:
            entries = cuda.order(part, rows.length, chosen.buckets, stream.cuda_stream)
        else:
            entries = cuda.Entries(len(part), part)
        if chosen.threads:
            helped += staging.gather_beside(
                kernel, rows, entries, target, chosen.blocks, chosen.threads, stream, fault
            )
        else:
            kernel.launch(rows, entries, target, chosen.blocks, stream.cuda_stream, fault)
    return helped
