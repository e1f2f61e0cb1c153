"""Turns a user's tensor or array into a table: in place, or as a copy in shared memory."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cpu
from featstore.memory import queued, wrapped
from featstore.runtime import forks, placement
from featstore.runtime.messages import format_size, warn
from featstore.tensor import cupy_arrays, wrapper_tensors
from featstore.tensor.table import Table

Data = torch.Tensor | npt.NDArray[Any]


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether torch has yet to negate or conjugate its bytes, or has none, for a zero gradient."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def unwrap(value: Any) -> Any:
    """A wrapper tensor or a CuPy array as a plain tensor; anything else as it is."""
    return wrapper_tensors.unwrap(cupy_arrays.to_torch(value))


def resolve(value: Any) -> Any:
    """As `unwrap`, for a tensor whose bytes are its values."""
    value = unwrap(value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or value.is_nested:
        found, remedy = ("nested", "unbind") if value.is_nested else (value.layout, "to_dense")
        raise TypeError(f"ids and values must be dense, not {found}; call .{remedy}() first")
    if not is_lazy(value):
        return value
    with forks.torch_ops():
        return value.clone()


def element_type(data: object) -> torch.dtype:
    """Check that `data` can be a table, and return its dtype."""
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise TypeError(
            f"a table is made from a torch tensor or a NumPy array, not {type(data).__name__}"
        )
    if data.ndim == 0:
        raise ValueError("a table needs rank 1 or more, and this is a scalar")
    if isinstance(data, torch.Tensor):
        if data.layout != torch.strided or data.is_nested or data.is_quantized or data.is_meta:
            raise TypeError(
                "a table is made from a dense tensor with values, not a sparse, nested, quantized "
                "or meta one; convert it first, as with .to_dense() or .dequantize()"
            )
        return data.dtype
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a table has no mask; pass array.filled(value)")
    dtype = getattr(torch, data.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"torch has no type for NumPy's {data.dtype}; convert it with .astype()")
    return dtype


def obstacle(data: Data) -> str | None:
    """Why kernels cannot read `data` where it lies, if they cannot."""
    if isinstance(data, torch.Tensor):
        if not data.is_cpu:
            return f"is on {data.device}"
        if is_lazy(data):
            return "is a lazy view"
        contiguous = data.is_contiguous()
        aligned = data.data_ptr() % min(data.element_size(), 8) == 0
    else:
        if not data.dtype.isnative:
            return "has the wrong byte order"
        contiguous, aligned = data.flags.c_contiguous, data.flags.aligned
    if not contiguous:
        return "is not contiguous"
    return None if aligned else "is not aligned"


def as_tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """An array as a tensor, copied only if torch cannot take its layout or byte order."""
    return torch.from_numpy(np.require(array, np.dtype(array.dtype.name), ("C", "A", "W")))


def wrap(data: Data) -> Table:
    dtype, data = element_type(data), wrapper_tensors.unwrap(data)
    if reason := obstacle(data):
        table = copy(data, "the table")
        warn(
            f"the input {reason}, so its {format_size(table.nbytes)} were copied, and the view "
            "does not share writes with it. A contiguous CPU tensor is used where it lies."
        )
        return table
    if isinstance(data, torch.Tensor):
        return Table(*wrapped.wrap_tensor(data), tuple(data.shape), dtype)
    return Table(*wrapped.wrap_array(data), data.shape, dtype)


def copy(data: Data, label: str) -> Table:
    """Copy `data` once, whatever its layout or device, straight into shared memory."""
    dtype, data = element_type(data), wrapper_tensors.unwrap(data)
    table = Table.allocate(data.shape, dtype, label)
    region = table.open()
    if not table.nbytes:
        return table
    if obstacle(data) is None:
        source = data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data
        queued.wait(source, source + table.nbytes, to_write=False)
        cpu.copy(region.address, source, table.nbytes, placement.core_share())
    elif isinstance(data, torch.Tensor):
        with forks.torch_ops():
            table.tensor(region).copy_(data.detach())
    else:
        native = data.dtype.newbyteorder("=")
        np.copyto(table.raw(region).view(native).reshape(data.shape), data)
    return table
