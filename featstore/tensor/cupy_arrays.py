"""CuPy arrays in and out, by DLPack. CuPy is never imported here: whoever has an array has it."""

import contextlib
import sys
from typing import Any

import torch


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def to_torch(value: Any) -> Any:
    """A CuPy array as a tensor; anything else as it is."""
    if not is_cupy(value):
        return value
    if any(stride < 0 for stride in value.strides):  # which torch cannot express
        value = value.copy()
    return torch.from_dlpack(value)  # type: ignore[attr-defined]


def from_torch(rows: torch.Tensor) -> Any:
    return sys.modules["cupy"].from_dlpack(rows) if rows.is_cuda else rows


def on_its_stream(array: Any) -> contextlib.AbstractContextManager[Any]:
    """Make CuPy's current stream torch's too, so that the result is allocated and filled on it."""
    device = array.device.id
    handle = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    if not handle:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(handle, device))
