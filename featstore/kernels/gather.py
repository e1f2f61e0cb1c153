"""Calls the gather of csrc/launch.cpp: its kernels on a GPU, and their twin on the CPU."""

import ctypes
import math
from typing import NamedTuple

import torch

from featstore.kernels import cpu
from featstore.kernels.backend import Backend
from featstore.kernels.cuda import Macros
from featstore.kernels.dtypes import CAST_TYPES
from featstore.kernels.native import library
from featstore.kernels.rows import Rows
from featstore.kernels.structs import Address, Handle, Struct, zero
from featstore.memory import pins
from featstore.runtime import gpu_memory

MAX_IDS = 1 << 26  # in one launch; positions have 32 bits, and ordering takes 12 bytes an id


class CacheArgs(Struct):
    """Where the kernel finds a cache."""

    header = "arguments.h"
    rows: Address = zero()
    index: Address = zero()
    hits: Address = zero()
    stamp: Address = zero()
    filled: Address = zero()
    near_rows: Address = zero()
    near_index: Address = zero()


class WindowArgs(Struct):
    """Where the kernel finds the rows that were prefetched for a window."""

    header = "arguments.h"
    rows: Address = zero()
    index: Address = zero()


class GatherCall(Struct):
    """One gather, from its ids to its output."""

    header = "launch.h"
    gather: Handle
    count_buckets: Handle
    scan_buckets: Handle
    place_ids: Handle
    from_type: int
    to_type: int
    out_row_bytes: int
    scales: Address
    table: Address = zero()
    rows: int = zero()
    row_bytes: int
    ids: Address = zero()
    id_bytes: int = zero()
    count: int = zero()
    positions: Address = zero()
    out: Address = zero()
    fault: Address = zero()
    mark: int = zero()
    blocks: int = zero()
    buckets: int = zero()
    helpers: int = zero()
    ascending: int = zero()
    wait: int = zero()
    scratch: Address = zero()
    ring: Handle = zero()
    host_ids: Address = zero()
    cache: CacheArgs = zero()
    window: WindowArgs = zero()


class Plan(NamedTuple):
    """How a gather runs on a GPU."""

    blocks: int  # 0: the whole chip
    buckets: int = 0  # order the ids into at most so many parts of the table; 0: as they come
    threads: int = 0  # CPU threads that share an ordered gather
    ascending: bool = False  # the ids come in order


ON_DEVICE = Plan(0)  # for rows that lie in the device's own memory
ONE_PASS = 1 << 29  # as a plan's blocks: as many as the rows' bytes fill; kOnePass in C++


def gather_macros(rows: Rows, dtype: torch.dtype, out_address: int, window: bool = False) -> Macros:
    """Specialise csrc/gather.cu for a row shape, a cast and the alignment of both sides."""
    align = math.gcd(rows.address, rows.row_bytes, 128)
    if dtype == rows.dtype and rows.decoded is None:
        piece = math.gcd(align, out_address, 16)
        source = target = f"u{8 * min(piece, 4)}"
    else:
        source, target = CAST_TYPES[rows.dtype], CAST_TYPES[dtype]
        if rows.decoded is not None:
            source = f"q8<{CAST_TYPES[rows.decoded]}>"
        piece = min(align, 16)
        while out_address % min(16, piece // rows.dtype.itemsize * dtype.itemsize):
            piece //= 2
    return (
        ("FS_FROM", source),
        ("FS_TO", target),
        ("FS_ROW_BYTES", rows.row_bytes),
        ("FS_ALIGN", align),
        ("FS_PIECE", piece),
        ("FS_WINDOW", int(window)),
    )


class Ring:
    """Pinned buffers through which CPU threads share a gather. One call at a time may use it."""

    def __init__(self, backend: Backend) -> None:
        self._buffer = backend.pinned(library().fs_ring_bytes(), torch.uint8)
        self.handle = backend.call("fs_create_ring", backend.queue(1), self._buffer.data_ptr())


class GatherKernel:
    """The gather, compiled and loaded for one row shape, output type and alignment.

    Only a kernel that is made with `window` looks for rows in one.
    """

    def __init__(
        self, backend: Backend, rows: Rows, dtype: torch.dtype, out: Address, window: bool = False
    ) -> None:
        self._backend, self._scales = backend, None
        if rows.decoded is not None and backend.is_gpu:
            host = (ctypes.c_char * (8 * rows.row_bytes)).from_address(rows.scales)
            self._scales = backend.upload(torch.frombuffer(host, dtype=torch.uint8))
            pins.retire_with(self, backend.device.index, self._scales)
        from_type, to_type = cpu.type_codes(rows, dtype)
        self._template = GatherCall(
            gather=backend.kernel("gather.cu", "gather", gather_macros(rows, dtype, out, window)),
            count_buckets=backend.kernel("order.cu", "count_buckets"),
            scan_buckets=backend.kernel("order.cu", "scan_buckets"),
            place_ids=backend.kernel("order.cu", "place_ids"),
            from_type=from_type,
            to_type=to_type,
            out_row_bytes=rows.bytes_as(dtype),
            scales=rows.scales if self._scales is None else self._scales.data_ptr(),
            row_bytes=rows.row_bytes,
        )

    def call(self, rows: Rows, ids: torch.Tensor | None, out: Address) -> GatherCall:
        """A gather that the caller may add to, and then `run`. No ids means every row, in order."""
        call = GatherCall.from_buffer_copy(self._template)
        call.table, call.rows, call.out = rows.address, rows.length, out
        if ids is None:
            call.count = rows.length
        else:
            call.ids, call.id_bytes, call.count = ids.data_ptr(), ids.element_size(), ids.numel()
        return call

    def run(
        self,
        call: GatherCall,
        plan: Plan,
        threads: int = 1,
        ring: Ring | None = None,
        graph_memory: list[object] | None = None,
    ) -> int:
        """Gather on the current stream, and return how many rows the plan's threads delivered.

        `threads` is for the CPU's twin. A plan with threads needs `ring`, and always waits. While
        a CUDA graph is captured, `graph_memory` takes what its replays will need.
        """
        backend = self._backend
        call.blocks, call.buckets, call.helpers, call.ascending = plan
        if plan.buckets or plan.ascending:
            nbytes = library().fs_scratch_bytes(call.count if plan.buckets else 0, plan.buckets)
            scratch = allocate(backend, (nbytes,), torch.uint8, graph_memory)
            call.scratch = scratch.data_ptr()
        if ring is not None:
            host_ids = backend.pinned(call.count, torch.int64)
            call.ring, call.host_ids = ring.handle, host_ids.data_ptr()
        submit = backend.call if call.wait or ring is not None else backend.launch
        return submit("fs_run_gather", backend.queue(threads), bytes(call))


def allocate(
    backend: Backend, shape: tuple[int, ...], dtype: torch.dtype, graph_memory: list[object] | None
) -> torch.Tensor:
    """`Backend.empty`, made safe while a CUDA graph is captured, when `graph_memory` is given."""
    if graph_memory is None or not gpu_memory.is_pluggable():
        return backend.empty(shape, dtype=dtype)
    # RMM keeps no memory aside for a graph, and its bookkeeping must stay out of the capture.
    with backend.use(backend.new_stream()):
        tensor = backend.empty(shape, dtype=dtype)
    graph_memory.append(tensor)
    return tensor


def copy_rows(
    backend: Backend,
    rows: Rows,
    ids: torch.Tensor | None,
    out: Address,
    plan: Plan,
    positions: torch.Tensor | None = None,
    threads: int = 1,
) -> None:
    """Queue the copy of rows as they are stored. An id out of range leaves its place untouched.

    With int32 `positions`, the i-th row goes to row ``positions[i]`` of `out`.
    """
    stored = Rows(rows.address, rows.length, rows.row_bytes, torch.uint8)
    kernel = GatherKernel(backend, stored, torch.uint8, out)
    call = kernel.call(stored, ids, out)
    if positions is not None:
        call.positions = positions.data_ptr()
    if call.count:
        kernel.run(call, plan, threads)
