"""The one gather path. Every read of rows by id comes through `to_cpu` or `to_gpu`."""

import torch

from featstore.kernels import cpu, cuda
from featstore.kernels.rows import BadId, Rows
from featstore.tensor import faults, staging
from featstore.tensor.faults import FaultSlot
from featstore.tensor.route import Route, route_of
from featstore.tensor.table import Table

CPU, KERNEL, SHARED, STAGED = "cpu", "kernel", "kernel+threads", "staged"


def to_cpu(table: Table, ids: torch.Tensor, out: torch.Tensor, threads: int, fresh: bool) -> str:
    """Fill `out` from CPU ids. `fresh` says that it was allocated for this call."""
    region = table.open()
    with region.guard:
        rows = table.rows(region)
        region.settle()
        try:
            cpu.gather(rows, ids, out.data_ptr(), out.dtype, threads, fresh)
        except BadId as bad:
            raise table.out_of_range(bad.value, bad.position) from None
    return CPU


def to_gpu(
    table: Table, ids: torch.Tensor, out: torch.Tensor, threads: int, later: FaultSlot | None
) -> str:
    """Fill `out` on the current stream, and return the path taken.

    Given `later`, the kernel is only queued, and reports a bad id there.
    """
    region, device = table.open(), out.get_device()
    capturing = torch.cuda.is_current_stream_capturing()
    if capturing and (later is None or not ids.is_cuda):
        raise RuntimeError(
            "a CUDA graph can capture only u.gather(ids, non_blocking=True), with ids on the GPU"
        )
    with region.guard:
        rows = table.rows(region)
        try:
            if not table.nbytes or not ids.numel():
                # There are no bytes to read, yet the ids may be wrong.
                if ids.numel() and (later is None or ids.is_cpu or not rows.length):
                    cpu.check_ids(rows, ids.cpu(), threads)
                return KERNEL
            route = route_of(table, device)
            kernel = route.kernel(region, rows, out.dtype, out.data_ptr())
            if kernel is None:
                region.settle()
                staging.gather_alone(rows, ids.cpu(), out, threads)
                return STAGED
            if later is None:
                return _gather_now(route, kernel, rows, ids, out, threads)
            if ids.is_cpu:
                cpu.check_ids(rows, ids, threads)
            _run(route, kernel, rows, ids, out, 0, later, wait=False)
            region.work(device).note(holder=later if capturing else None)
            return KERNEL
        except BadId as bad:
            raise table.out_of_range(bad.value, bad.position) from None


def _gather_now(
    route: Route,
    kernel: cuda.Gather,
    rows: Rows,
    ids: torch.Tensor,
    out: torch.Tensor,
    threads: int,
) -> str:
    slot = faults.for_this_thread()
    helped = _run(route, kernel, rows, ids, out, threads, slot, wait=True)
    try:
        slot.check()
    except BadId:
        cpu.check_ids(rows, ids.cpu(), threads)  # names the first, where the kernel names any
        raise
    return SHARED if helped else KERNEL


def _run(
    route: Route,
    kernel: cuda.Gather,
    rows: Rows,
    ids: torch.Tensor,
    out: torch.Tensor,
    threads: int,
    slot: FaultSlot,
    wait: bool,
) -> int:
    """Return how many rows CPU threads delivered."""
    device, width, helped = out.get_device(), rows.bytes_as(out.dtype), 0
    parts = (ids,) if ids.numel() <= cuda.MAX_IDS else ids.view(-1).split(cuda.MAX_IDS)
    for index, part in enumerate(parts):
        if part.get_device() != device:
            part = part.to(device, non_blocking=True)
        start = index * cuda.MAX_IDS
        target, fault = out.data_ptr() + start * width, slot.argument(start)
        plan = route.plan(rows, part.numel(), threads, wait)
        if plan.threads:
            stage = staging.stage_of(device)
            with stage.lock:
                helped += kernel.run(rows, part, target, plan, fault, wait, stage.ring)
        else:
            kernel.run(rows, part, target, plan, fault, wait)
    return helped
