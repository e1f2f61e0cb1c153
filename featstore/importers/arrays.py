"""Arrays that are read in slices: from memory, .npy, safetensors and raw files."""

import bisect
import io
import itertools
import json
import math
import os
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch

from featstore.graph import checks
from featstore.tensor import inputs
from featstore.tensor.table import Table
from featstore.tensor.unified import UnifiedTensor

if TYPE_CHECKING:
    from featstore.importers.workshop import Workshop

NPY = b"\x93NUMPY"
_MOST_HEADER_BYTES, _MOST_NPY_HEADER_BYTES = 64 << 20, 16 << 10
_SAFETENSORS = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
_SAFETENSORS |= {
    f"{name[0].upper()}{bits}": f"{name}{bits}"
    for name in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
}


@dataclass
class Array:
    name: str  # for messages
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], torch.Tensor]  # fastest in order
    whole: Callable[[], Any]  # as a NumPy array that takes no private memory
    table: Table | None = None  # if it is already a file of the new store

    def with_rows(self) -> "Array":
        if not self.shape:
            raise ValueError(f"{self.name} is a single number, and has no rows")
        return self

    def __len__(self) -> int:
        return self.with_rows().shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return self.read(*rows.indices(len(self))[:2])

    def counted(self, advance: Callable[[int], object]) -> "Array":
        def read(start: int, stop: int) -> torch.Tensor:
            advance((stop - start) * self.row_bytes)
            return self.read(start, stop)

        return replace(self, read=read)


class NotNumbers(ValueError):
    """An array that no table can hold."""


def torch_type(dtype: np.dtype[Any], name: str) -> torch.dtype:
    found = vars(torch).get(dtype.name)
    if not isinstance(found, torch.dtype):
        raise NotNumbers(
            f"{name} holds {'objects' if dtype.hasobject else dtype}, not a dense array of numbers"
        )
    return found


def check_shape(shape: tuple[Any, ...], name: str) -> None:
    """No file's size bounds the sizes of an empty array."""
    are_sizes = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not are_sizes or math.prod(size or 1 for size in shape) >= (2**31 if 0 in shape else 2**58):
        raise ValueError(f"{name} cannot have the shape {reprlib.repr(shape)}")


def of_memory(data: Any, name: str) -> Array:
    if isinstance(data, torch.Tensor) and (data.layout != torch.strided or data.is_quantized):
        raise NotNumbers(f"{name} is not a dense tensor")
    if not isinstance(data, torch.Tensor | UnifiedTensor):
        try:
            data = np.asarray(data)
        except (ValueError, TypeError, RuntimeError):
            raise NotNumbers(f"{name} is not a dense array of numbers") from None
    check_shape(tuple(data.shape), name)
    dtype = torch_type(data.dtype, name) if isinstance(data, np.ndarray) else data.dtype

    def read(start: int, stop: int) -> torch.Tensor:
        part = inputs.resolve(data[start:stop])
        return inputs.as_tensor(part) if isinstance(part, np.ndarray) else part.detach().cpu()

    return Array(name, tuple(data.shape), dtype, read, lambda: checks.on_host(data))


def of_table(table: Table) -> Array:
    return replace(of_memory(table.tensor(table.open()), table.label), table=table)


def of_bytes(
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    fill: Callable[[int, memoryview], object],
    shop: "Workshop",
    swapped: bool = False,
) -> Array:
    """`fill` fills a buffer with the bytes from an offset on."""
    check_shape(shape, name)
    width = math.prod(shape[1:])

    def elements(start: int, stop: int) -> torch.Tensor:
        found = torch.empty(stop - start, dtype=dtype, device="cpu")
        if stop > start:
            fill(start * dtype.itemsize, found.view(torch.uint8).numpy().data)
            if swapped:
                found.numpy().byteswap(inplace=True)
        return found

    def read(start: int, stop: int) -> torch.Tensor:
        return elements(start * width, stop * width).view(stop - start, *shape[1:])

    def whole() -> Any:
        flat = Array(name, (math.prod(shape),), dtype, elements, whole)
        return of_table(shop.table(flat, name)).whole().reshape(shape)

    return Array(name, shape, dtype, read, whole)


def of_files(
    paths: Sequence[Path], offset: int, shape: tuple[int, ...], dtype: torch.dtype, shop: "Workshop"
) -> Array:
    """Raw rows, from `offset` in the first file on."""
    ends = list(itertools.accumulate(path.stat().st_size for path in paths))

    def fill(start: int, buffer: memoryview) -> None:
        start += offset
        while buffer:
            part = min(bisect.bisect_right(ends, start), len(paths) - 1)
            with paths[part].open("rb", 0) as file:
                count = os.preadv(file.fileno(), [buffer], start - (ends[part - 1] if part else 0))
            if not count:
                raise ValueError(f"{paths[part]} is cut short")
            start, buffer = start + count, buffer[count:]

    return of_bytes(str(paths[0]), shape, dtype, fill, shop)


def of_raw(
    paths: Sequence[Path], dtype: torch.dtype, tail: tuple[int, ...], shop: "Workshop"
) -> Array:
    row_bytes, sizes = math.prod(tail) * dtype.itemsize, [path.stat().st_size for path in paths]
    for path, size in zip(paths, sizes, strict=True):
        if size % row_bytes:
            raise ValueError(
                f"{path} has no header, and its {size:,} bytes are no whole number of rows of "
                f"{math.prod(tail)} {dtype}"
            )
    return of_files(paths, 0, (sum(sizes) // row_bytes, *tail), dtype, shop)


def npy_header(file: IO[bytes], name: str, size: int) -> tuple[tuple[int, ...], bool, Any, int]:
    """The shape, whether it is stored by column, the type, and where the values start."""
    formats: Any = np.lib.format
    head = io.BytesIO(file.read(min(size, _MOST_NPY_HEADER_BYTES)))
    try:
        read = (
            formats.read_array_header_1_0
            if formats.read_magic(head)[0] == 1
            else formats.read_array_header_2_0
        )
        shape, by_column, dtype = read(head)
    except Exception as error:  # the header is Python source, whose parser can fail in any way
        raise ValueError(f"{name} is not in NumPy's format: {error}") from None
    torch_type(dtype, name)
    check_shape(shape, name)
    if (needed := head.tell() + math.prod(shape) * dtype.itemsize) != size:
        raise ValueError(
            f"{name} is {'cut short' if size < needed else 'too long'}: it has {size:,} bytes, and "
            f"{dtype} of shape {shape} takes {needed:,}"
        )
    return shape, by_column and len(shape) > 1, dtype, head.tell()


def of_npy(path: Path, shop: "Workshop") -> Array:
    with path.open("rb") as file:
        shape, by_column, dtype, offset = npy_header(file, str(path), path.stat().st_size)
    if not shape or not math.prod(shape):
        return of_memory(np.load(path), str(path))
    mapped = of_memory(
        np.memmap(path, dtype, "r", offset, shape, "F" if by_column else "C"), str(path)
    )
    if by_column or not dtype.isnative:
        return mapped
    return replace(of_files([path], offset, shape, mapped.dtype, shop), whole=mapped.whole)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def of_safetensors(path: Path, shop: "Workshop") -> dict[str, Array]:
    arrays = {}
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        text = file.read(min(size, _MOST_HEADER_BYTES))
    try:
        for key, entry in json.loads(text).items():
            if key != "__metadata__":
                dtype, shape = vars(torch)[_SAFETENSORS[entry["dtype"]]], tuple(entry["shape"])
                start, end = (8 + size + own for own in entry["data_offsets"])
                check_shape(shape, repr(key))
                if type(start) is not int or start < 8 + size:
                    raise ValueError(f"{key!r} cannot have the offsets {entry['data_offsets']}")
                if end - start != math.prod(shape) * dtype.itemsize or end > path.stat().st_size:
                    raise ValueError(f"the data of {key!r} does not fill {shape}")
                arrays[key] = replace(
                    of_files([path], start, shape, dtype, shop), name=f"{path}:{key}"
                )
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    return arrays
