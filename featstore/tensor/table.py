"""A table: a region's bytes with a shape and an element type. Views of it share one `Table`."""

import math
import operator
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cpu
from featstore.kernels.rows import Rows
from featstore.memory.region import Region
from featstore.memory.segment import Segment
from featstore.runtime import placement

_PICKLE_VERSION = 1
_PICKLE_CHUNK = 1 << 28


class Table:
    def __init__(
        self,
        region: Region,
        offset: int,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        label: str = "the table",
    ) -> None:
        self._region: Region | None = region
        self.offset = offset
        self.shape = shape
        self.dtype = dtype
        self.label = label  # how messages name it
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes = shape[0] * self.row_bytes
        self.routes: dict[int, Any] = {}  # what this process knows of reading it on each GPU

    @classmethod
    def allocate(
        cls, shape: int | Iterable[int], dtype: torch.dtype, label: str = "the table"
    ) -> "Table":
        """A zeroed table in shared memory."""
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise TypeError(f"shape must be a sequence of integers, not {shape!r}") from None
        if not sizes or min(sizes) < 0:
            raise ValueError(f"shape needs one or more sizes, none negative, not {sizes}")
        segment = Segment.create(math.prod(sizes) * dtype.itemsize, label)
        return cls(segment, 0, sizes, dtype, label)

    def open(self) -> Region:
        """The memory. Holding it keeps it valid, even if another thread closes the table."""
        region = self._region
        if region is None:
            raise ValueError(f"{self.label} is closed")
        return region

    def close(self) -> None:
        region, self._region = self._region, None
        if region is not None:
            region.settle(to_write=True)

    def alias(self) -> "Table":
        """The same bytes, to be closed separately."""
        return Table(self.open(), self.offset, self.shape, self.dtype, self.label)

    def rows(self, region: Region) -> Rows:
        """Where the rows are now. Valid while `region.guard` is held."""
        region.refresh()
        return Rows(region.address + self.offset, self.shape[0], self.row_bytes, self.dtype)

    def tensor(self, region: Region) -> torch.Tensor:
        """The rows as a CPU tensor, in place."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return region.tensor(self.offset, self.nbytes).view(self.dtype).view(self.shape)

    def raw(self, region: Region) -> npt.NDArray[np.uint8]:
        region.refresh()
        return region.array(self.offset, self.nbytes)

    def require_writable(self, action: str) -> Region:
        region = self.open()
        if not region.writable:
            raise ValueError(
                f"{self.label} is read-only, so {action}. Take a copy with u[:] or store[key] = u."
            )
        return region

    def out_of_range(self, value: int, position: int | None = None) -> IndexError:
        where = "" if position is None else f" at position {position}"
        return IndexError(
            f"id {value}{where} is out of range for {self.label} "
            f"({self.shape[0]:,} row{'s' * (self.shape[0] != 1)})"
        )

    def clone(self, label: str) -> "Table":
        """A copy in shared memory."""
        region = self.open()
        table = Table.allocate(self.shape, self.dtype, label)
        with region.guard:
            source = self.rows(region).address
            region.settle()
            cpu.copy(table.open().address, source, self.nbytes, placement.core_share())
        return table

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return self.clone(self.label)

    def __reduce__(self) -> tuple[Any, ...]:
        region = self.open()
        with region.guard:
            raw = self.raw(region)
            region.settle()
            # In pieces, as pickle protocols below 4 hold no single value of 4 GiB.
            starts = range(0, self.nbytes, _PICKLE_CHUNK)
            chunks = [raw[start : start + _PICKLE_CHUNK].tobytes() for start in starts]
        name = str(self.dtype).removeprefix("torch.")
        return _load, (_PICKLE_VERSION, self.shape, name, self.label, chunks)


def _load(version: int, *fields: Any) -> Table:
    """Stored pickles name this function: keep its place, and every version that it reads."""
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"this pickle has format version {version}, and this featstore reads up to "
            f"{_PICKLE_VERSION}; upgrade featstore"
        )
    shape, name, label, chunks = fields
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{label} holds torch.{name}, which torch {torch.__version__} lacks")
    if sum(map(len, chunks)) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the pickle of {label} is damaged: its data does not fill {shape}")
    table = Table.allocate(shape, dtype, label)
    raw, start = table.raw(table.open()), 0
    for chunk in chunks:
        raw[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
        start += len(chunk)
    return table


def _by_handle(table: Table) -> tuple[Any, ...]:
    region = table.open()
    if not region.shared:
        raise ValueError(
            "a view of private memory has no handle to send to another process. Put the data in a "
            "FeatureStore with store[key] = x, or call x.share_memory_() before wrapping it."
        )
    return Table, (region, table.offset, table.shape, table.dtype, table.label)


reduction.register(Table, _by_handle)
