"""Launches the CUDA kernels. Tensors are contiguous, and on the GPU that is named."""

import ctypes
import functools
import math
import struct
from typing import Any, NamedTuple

import torch

from featstore.kernels import nvrtc
from featstore.kernels.dtypes import CAST_TYPES
from featstore.kernels.native import library
from featstore.kernels.rows import Rows
from featstore.memory import pins
from featstore.runtime import gpu_memory
from featstore.runtime.driver import get_driver

Macros = tuple[tuple[str, object], ...]

MAX_IDS = 1 << 26  # in one launch; positions have 32 bits, and ordering takes 12 bytes an id
_BLOCK = 1024
_ORDER_KERNELS = ("count_buckets", "scan_buckets", "place_ids")

_pack_call = struct.Struct("33q").pack  # `Call` in csrc/launch.cpp
_pack_scatter = struct.Struct("6q").pack


@functools.cache
def module(device: int, source: str, macros: Macros) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    return get_driver().load(device, nvrtc.build(source, dict(macros), major * 10 + minor))


@functools.cache
def function(device: int, source: str, name: str, macros: Macros = ()) -> Any:
    return get_driver().function(device, module(device, source, macros), name)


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


class Plan(NamedTuple):
    """How a gather runs."""

    blocks: int  # 0: the whole chip
    buckets: int = 0  # order the ids into at most so many parts of the table; 0: as they come
    threads: int = 0  # CPU threads that share an ordered gather
    ascending: bool = False  # the ids come in order


class CacheArgs(NamedTuple):
    """Addresses that csrc/arguments.h explains."""

    rows: int = 0
    words: int = 0
    hits: int = 0
    stamp: int = 0
    filled: int = 0
    near_rows: int = 0
    near_words: int = 0


class WindowArgs(NamedTuple):
    """Likewise."""

    rows: int = 0
    words: int = 0


class Ids(NamedTuple):
    """Ids that the GPU can address."""

    address: int
    itemsize: int
    length: int

    @classmethod
    def of(cls, ids: torch.Tensor) -> "Ids":
        return cls(ids.data_ptr(), ids.element_size(), ids.numel())


NO_CACHE, NO_WINDOW = CacheArgs(), WindowArgs()


class Ring:
    """Pinned buffers through which CPU threads share a gather. One call at a time may use it."""

    def __init__(self, device: int) -> None:
        nbytes, driver = library().fs_ring_bytes(), get_driver()
        self._buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        created = library().fs_create_ring(driver.context(device), self._buffer.data_ptr())
        self.handle = driver.checked("starting the staging ring", created)


class Gather:
    """The gather's kernels, compiled and loaded for one row shape."""

    def __init__(
        self, device: int, rows: Rows, dtype: torch.dtype, out_address: int, window: bool = False
    ) -> None:
        self._device = torch.device("cuda", device)
        self._driver = get_driver()
        self._scales = None
        if rows.decoded is not None:
            host = (ctypes.c_char * (8 * rows.row_bytes)).from_address(rows.scales)
            self._scales = torch.frombuffer(host, dtype=torch.uint8).to(self._device)
            pins.retire_with(self, device, self._scales)
        macros = gather_macros(rows, dtype, out_address, window)
        self._handles = (
            self._driver.context(device),
            int(function(device, "gather.cu", "gather", macros)),
            *(int(function(device, "order.cu", name)) for name in _ORDER_KERNELS),
        )

    def run(
        self,
        rows: Rows,
        ids: Ids,
        out: int,
        plan: Plan,
        fault: tuple[int, int],
        wait: bool,
        cache: CacheArgs = NO_CACHE,
        window: WindowArgs = NO_WINDOW,
        ring: Ring | None = None,
        graph_memory: list[object] | None = None,
    ) -> int:
        """Gather on the current stream, and return how many rows CPU threads delivered.

        `fault` is the address at which to report a bad id, and the mark to add to its position.
        A plan with threads needs `ring`, and always waits. While a CUDA graph is captured,
        `graph_memory` takes what its replays will need.
        """
        length, scratch, host_ids = ids.length, None, None
        if plan.buckets or plan.ascending:
            nbytes = library().fs_scratch_bytes(length if plan.buckets else 0, plan.buckets)
            scratch = gpu_memory.empty((nbytes,), torch.uint8, self._device, graph_memory)
        if ring is not None:
            host_ids = torch.empty(length, dtype=torch.int64, device="cpu", pin_memory=True)
        call = _pack_call(
            *self._handles,
            current_stream(self._device.index),
            *rows[:3],
            *ids,
            out,
            *fault,
            *plan,
            wait,
            0 if scratch is None else scratch.data_ptr(),
            0 if ring is None else ring.handle,
            0 if host_ids is None else host_ids.data_ptr(),
            0 if self._scales is None else self._scales.data_ptr(),
            *cache,
            *window,
        )
        return self._driver.checked("the gather", library().fs_run_gather(call))


def current_stream(device: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(device)


def scatter(rows: Rows, row_ids: torch.Tensor, values: torch.Tensor, stream: int) -> None:
    """Write `values` to valid, non-negative int64 rows. Of repeated rows the last wins."""
    device = values.device.index
    piece = math.gcd(rows.address, rows.row_bytes, values.data_ptr(), 16)
    kernel = function(device, "scatter.cu", "scatter", (("FS_PIECE", piece),))
    ordered, positions = torch.sort(row_ids, stable=True)
    pieces = rows.row_bytes // piece
    argument = _pack_scatter(
        rows.address,
        ordered.data_ptr(),
        positions.data_ptr(),
        len(ordered),
        values.data_ptr(),
        pieces,
    )
    blocks = min(32, -(-len(ordered) * pieces // _BLOCK))
    get_driver().launch(device, kernel, blocks, _BLOCK, stream, argument)
