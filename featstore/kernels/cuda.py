"""Launches the CUDA kernels. Tensors are contiguous, and on the GPU that is named."""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch

from featstore.kernels import nvrtc
from featstore.kernels.dtypes import CAST_TYPES
from featstore.kernels.rows import Rows
from featstore.runtime.driver import get_driver

Macros = tuple[tuple[str, object], ...]

MAX_IDS = 1 << 26  # in one launch; positions have 32 bits, and ordering takes 12 bytes an id
_BLOCK = 1024
_BUCKET_STEP = 4096
_CONTROL_WORDS = 4
EXTRA: Macros = ()

_pack_gather = struct.Struct("12q").pack
_pack_order = struct.Struct("9q").pack
_pack_scatter = struct.Struct("6q").pack


@functools.cache
def _module(device: int, source: str, macros: Macros) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    return get_driver().load(device, nvrtc.build(source, dict(macros), major * 10 + minor))


@functools.cache
def _function(device: int, source: str, name: str, macros: Macros = ()) -> Any:
    return get_driver().function(device, _module(device, source, macros), name)


def gather_macros(rows: Rows, dtype: torch.dtype, out_address: int) -> Macros:
    """Specialise csrc/gather.cu for a row shape, a cast and the alignment of both sides."""
    align = math.gcd(rows.address, rows.row_bytes, 128)
    if dtype == rows.dtype:
        piece = math.gcd(align, out_address, 16)
        source = target = f"u{8 * min(piece, 4)}"
    else:
        source, target = CAST_TYPES[rows.dtype], CAST_TYPES[dtype]
        piece = min(align, 16)
        while out_address % min(16, piece // rows.dtype.itemsize * dtype.itemsize):
            piece //= 2
    return (
        ("FS_FROM", source),
        ("FS_TO", target),
        ("FS_ROW_BYTES", rows.row_bytes),
        ("FS_ALIGN", align),
        ("FS_PIECE", piece),
        *EXTRA,
    )


class Entries(NamedTuple):
    """A list of rows to read, and of where each goes in the output."""

    length: int
    ids: torch.Tensor | None  # None: entry i reads row i
    positions: torch.Tensor | None = None  # None: entry i fills row i
    control: torch.Tensor | None = None  # a zeroed `Control` of csrc/gather.h


class Gather:
    """The gather kernel, compiled and loaded for one row shape."""

    def __init__(self, device: int, rows: Rows, dtype: torch.dtype, out_address: int) -> None:
        self._device = device
        macros = gather_macros(rows, dtype, out_address)
        self._function = _function(device, "gather.cu", "gather", macros)

    def launch(
        self,
        rows: Rows,
        entries: Entries,
        out: int,
        blocks: int,
        stream: int,
        fault: tuple[int, int] = (0, 0),
        progress: int = 0,
        yields: int = 0,
    ) -> None:
        """Queue a gather. `GatherArgs` in csrc/gather.h explains the last three arguments."""
        length, ids, positions, control = entries
        argument = _pack_gather(
            rows.address,
            rows.length,
            *((0, 0) if ids is None else (ids.data_ptr(), ids.element_size())),
            0 if positions is None else positions.data_ptr(),
            length,
            out,
            *fault,
            0 if control is None else control.data_ptr(),
            progress,
            yields,
        )
        blocks = min(blocks, -(-length * max(16, rows.row_bytes) // (16 * _BLOCK)))
        get_driver().launch(self._device, self._function, blocks, _BLOCK, stream, argument)


def order(ids: torch.Tensor, num_rows: int, buckets: int, stream: int) -> Entries:
    """Order ids by their row, to within one of at most `buckets` equal parts of the table."""
    device, length = ids.device, ids.numel()
    shift = ((num_rows - 1) // buckets).bit_length()
    buckets = (((num_rows - 1) >> shift) // _BUCKET_STEP + 1) * _BUCKET_STEP
    zeros = torch.zeros(_CONTROL_WORDS + buckets, dtype=torch.int32, device=device)
    ordered = torch.empty(length, dtype=torch.int64, device=device)
    positions = torch.empty(length, dtype=torch.int32, device=device)
    argument = _pack_order(
        ids.data_ptr(),
        ids.element_size(),
        length,
        num_rows,
        shift,
        buckets,
        zeros.data_ptr() + 4 * _CONTROL_WORDS,
        ordered.data_ptr(),
        positions.data_ptr(),
    )
    wide = -(-length // _BLOCK)
    for name, blocks in (("count_buckets", wide), ("scan_buckets", 1), ("place_ids", wide)):
        function = _function(device.index, "order.cu", name)
        get_driver().launch(device.index, function, blocks, _BLOCK, stream, argument)
    return Entries(length, ordered, positions, zeros)


def load_order(device: int) -> None:
    """Compile and load what `order` launches."""
    _module(device, "order.cu", ())


def scatter(rows: Rows, row_ids: torch.Tensor, values: torch.Tensor, stream: int) -> None:
    """Write `values` to valid, non-negative int64 rows. Of repeated rows the last wins."""
    device = values.device.index
    piece = math.gcd(rows.address, rows.row_bytes, values.data_ptr(), 16)
    function = _function(device, "scatter.cu", "scatter", (("FS_PIECE", piece),))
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
    get_driver().launch(device, function, blocks, _BLOCK, stream, argument)
