"""Writes. Each is checked whole before its first byte lands, and is complete when it returns."""

from typing import Any

import numpy as np
import torch

from featstore.kernels import cpu, cuda
from featstore.kernels.rows import BadId, Rows
from featstore.memory.region import Region
from featstore.runtime import forks
from featstore.tensor import keys
from featstore.tensor.route import route_of
from featstore.tensor.table import Table


def write(table: Table, selection: keys.Selection, values: Any, threads: int) -> None:
    region = table.require_writable("it cannot be written")
    with region.guard, forks.torch_ops():
        rows = table.rows(region)
        values = _as_tensor(values, table.dtype)
        region.settle(to_write=True)
        if _overlaps(values, rows):
            values = values.clone()
        try:
            if selection.rows is None:
                _write_general(table.tensor(region), selection.rest, values)
            elif selection.rest:
                ids = keys.expand(selection.rows).cpu()
                cpu.check_ids(rows, ids, threads)
                table.tensor(region)[(ids, *selection.rest)] = values.cpu()
            else:
                _write_rows(table, region, selection.rows, values, threads)
        except BadId as bad:
            raise table.out_of_range(bad.value, bad.position) from None


def _as_tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(np.require(values, np.dtype(values.dtype.name), ("C", "A", "W")))
    if not isinstance(values, torch.Tensor):
        return torch.tensor(values, dtype=dtype, device="cpu")
    if values.layout != torch.strided or not (values.is_cpu or values.is_cuda):
        raise TypeError("the rows to write must be a dense tensor on the CPU or a CUDA GPU")
    if not torch.can_cast(values.dtype, dtype):
        raise TypeError(
            f"writing {values.dtype} rows to a {dtype} table would lose values; "
            f"call .to({dtype}) if that is meant"
        )
    return values.detach().to(dtype).resolve_conj().resolve_neg()


def _overlaps(values: torch.Tensor, rows: Rows) -> bool:
    storage = values.untyped_storage()
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return start < rows.address + rows.length * rows.row_bytes and rows.address < end


def _write_general(host: torch.Tensor, key: tuple[Any, ...], values: torch.Tensor) -> None:
    if any(isinstance(part, torch.Tensor) for part in key):
        host[key]  # torch checks indices as it writes; reading first finds a bad one in time
    host[key] = values.cpu()


def _broadcast(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    fitted = values
    while fitted.ndim > len(shape) and len(fitted) == 1:
        fitted = fitted[0]
    try:
        return fitted.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"cannot write values of shape {tuple(values.shape)} to rows of shape {shape}"
        ) from None


def _write_rows(
    table: Table, region: Region, where: torch.Tensor | range, values: torch.Tensor, threads: int
) -> None:
    rows = table.rows(region)
    if isinstance(where, range) and where.step == 1:
        values = _broadcast(values, (len(where), *table.shape[1:]))
        if values.is_cpu and values.is_contiguous():
            start = rows.address + where.start * rows.row_bytes
            cpu.copy(start, values.data_ptr(), values.nbytes, threads)
        else:
            table.tensor(region)[where.start : where.stop].copy_(values)
        return
    ids = keys.expand(where)
    values = _broadcast(values, (*ids.shape, *table.shape[1:]))
    ids = ids.view(-1)
    if not values.numel() or not table.nbytes:
        return cpu.check_ids(rows, ids.cpu(), threads)
    values = values.reshape(len(ids), -1)
    if values.is_cuda and _write_by_kernel(table, region, ids, values):
        return
    stride = 0 if values.stride(0) == 0 else rows.row_bytes  # one row for all ids stays one row
    source = (values if stride else values[0]).cpu().contiguous()
    cpu.scatter(rows, ids.cpu(), source.data_ptr(), stride, threads)


def _write_by_kernel(table: Table, region: Region, ids: torch.Tensor, values: torch.Tensor) -> bool:
    """Return False where the table has no kernel path, which its route has then said."""
    rows, device = table.rows(region), values.device
    if route_of(table, device.index).kernel(region, rows, table.dtype, 0) is None:
        return False
    ids = ids.to(device, torch.int64)
    if bool(((ids < -rows.length) | (ids >= rows.length)).any()):
        cpu.check_ids(rows, ids.cpu(), 1)
    stream = torch.cuda.current_stream(device)
    try:
        cuda.scatter(rows, ids % rows.length, values.contiguous(), stream.cuda_stream)
    finally:
        stream.synchronize()
    return True
