"""CPU threads that bring rows to a GPU through pinned buffers, alone or beside the kernel."""

import ctypes
import itertools
import os
import threading

import torch

from featstore.kernels import cpu, cuda
from featstore.kernels.rows import BadId, Rows
from featstore.runtime import forks

SLOT_BYTES = 8 << 20
_SLOTS = 4
PIECE_BYTES = 4 << 20
PIECE_ROWS = 32768
LEAST_ROWS = 1024
DIVISOR = 3
STAGED_BLOCKS = 8
DMA = False
FLAGS = cpu.STREAM
NSTREAMS = 2


def _buffer(nbytes: int) -> torch.Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:
        # Only the staged path gets here, and has said that pinning fails. Its copies still work.
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


class _Ring:
    """One GPU's staging buffers. A call holds `lock`, and leaves no work queued on them."""

    def __init__(self, device: int) -> None:
        self.lock = threading.Lock()
        self.buffers = [_buffer(SLOT_BYTES) for _ in range(_SLOTS)]
        self.sent = [torch.cuda.Event() for _ in range(_SLOTS)]
        self.streams = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        self.progress = _buffer(8)
        self.landing = [torch.empty(SLOT_BYTES, dtype=torch.uint8, device=device) for _ in range(_SLOTS)]
        forks.abandon(self)


_rings: dict[int, _Ring] = {}
os.register_at_fork(after_in_child=_rings.clear)


def _ring(device: int) -> _Ring:
    return _rings.get(device) or _rings.setdefault(device, _Ring(device))


def gather_alone(rows: Rows, ids: torch.Tensor, out: torch.Tensor, threads: int) -> None:
    """Fill `out` from flat CPU ids and wait. It needs no kernel, and no pin on the table."""
    cpu.check_ids(rows, ids, threads)
    width = rows.bytes_as(out.dtype)
    target = out.view(-1).view(torch.uint8)
    stream = torch.cuda.current_stream(out.device)
    ring = _ring(out.device.index)
    with ring.lock:
        buffers = ring.buffers
        if width > SLOT_BYTES:
            buffers = [torch.empty(width, dtype=torch.uint8, device="cpu")]
        step = max(1, PIECE_BYTES // width)
        try:
            for turn, start in enumerate(range(0, len(ids), step)):
                slot, piece = turn % len(buffers), ids[start : start + step]
                ring.sent[slot].synchronize()
                cpu.gather(rows, piece, buffers[slot].data_ptr(), out.dtype, threads, FLAGS)
                part = target[start * width : (start + step) * width]
                part.copy_(buffers[slot][: len(part)], non_blocking=True)
                ring.sent[slot].record(stream)
        finally:
            stream.synchronize()


def gather_beside(
    kernel: cuda.Gather,
    rows: Rows,
    entries: cuda.Entries,
    out: int,
    blocks: int,
    threads: int,
    stream: torch.cuda.Stream,
    fault: tuple[int, int],
) -> int:
    """Share ordered entries between the kernel and CPU threads, wait, and count the threads' rows.

    The kernel works up from the table's start and the threads down from its end, so each side
    keeps its rows dense. They meet wherever their speeds take them. The kernel never waits for the
    threads: it gives up rows only once they are on their way, so a busy CPU costs nothing.
    """
    assert entries.ids is not None and entries.positions is not None
    ring = _ring(stream.device_index)
    host_ids = torch.empty(entries.length, dtype=torch.int64, device="cpu", pin_memory=True)
    most = max(1, min(PIECE_ROWS, PIECE_BYTES // rows.row_bytes))
    end = entries.length
    with ring.lock:
        progress = ctypes.c_int64.from_address(ring.progress.data_ptr())
        progress.value = 0
        try:
            ring.streams[0].wait_stream(stream)
            address = ctypes.addressof(progress)
            kernel.launch(rows, entries, out, blocks, stream.cuda_stream, fault, address)
            with torch.cuda.stream(ring.streams[0]):
                host_ids.copy_(entries.ids)
            for turn in itertools.count():
                slot, side = turn % _SLOTS, ring.streams[turn % NSTREAMS]
                ring.sent[slot].synchronize()
                # Pieces shrink as the two sides close in, so that both finish together.
                length = min(most, (end - progress.value) // DIVISOR)
                if length < min(most, LEAST_ROWS):
                    break
                staged = Rows(ring.buffers[slot].data_ptr(), length, rows.row_bytes, rows.dtype)
                try:
                    piece = host_ids[end - length : end]
                    cpu.gather(rows, piece, staged.address, rows.dtype, threads, FLAGS)
                except BadId:
                    break  # the kernel will reach it, and report its position in the caller's ids
                end -= length
                if DMA:
                    from featstore.runtime.driver import get_driver
                    get_driver()._call_on(0, "cuMemcpyHtoDAsync", ring.landing[slot].data_ptr(), staged.address, length * rows.row_bytes, side.cuda_stream)
                    staged = staged._replace(address=ring.landing[slot].data_ptr())
                places = cuda.Entries(length, None, entries.positions[end:], entries.control)
                taken = entries.length - end
                kernel.launch(staged, places, out, STAGED_BLOCKS, side.cuda_stream, yields=taken)
                ring.sent[slot].record(side)
        finally:
            for busy in (stream, *ring.streams):
                busy.synchronize()
    return entries.length - end
