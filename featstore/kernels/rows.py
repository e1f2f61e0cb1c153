"""What the kernels of both processors are told about a table."""

from typing import NamedTuple

import torch


class Rows(NamedTuple):
    """`length` rows of `row_bytes` each, one after another from `address`."""

    address: int
    length: int
    row_bytes: int
    dtype: torch.dtype  # as stored
    decoded: torch.dtype | None = None  # what the bytes stand for, if they are scaled codes
    scales: int = 0  # the host address of their `Scale`s

    def bytes_as(self, dtype: torch.dtype) -> int:
        """The size of a row that has been cast to `dtype`."""
        return self.row_bytes // self.dtype.itemsize * dtype.itemsize


class BadId(Exception):
    """A kernel met an id out of range. The table that it was for words the error."""

    def __init__(self, value: int, position: int) -> None:
        self.value = value
        self.position = position
