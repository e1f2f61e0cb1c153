"""Runs the passes of csrc/lists.h on either processor, for all batches of a window at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cuda
from featstore.kernels.native import library
from featstore.runtime.driver import get_driver

Numbers = npt.NDArray[np.int64]  # one for each batch
Field = int | Numbers
Ids = tuple[Field, int]  # addresses, and the bytes in an id

MOST_ITEMS = 2**31 - 1  # in a list that is scanned or hashed
_THREADS, _SCAN_TILE = 256, 2048
_MOST_BLOCKS = 1 << 16
_HOST_BLOCKS = 128  # more would only wait for the link, in the way of other GPU work


def id_type(limit: int) -> torch.dtype:
    """The narrowest type for ids below `limit`."""
    return torch.int32 if limit <= MOST_ITEMS else torch.int64


def ids_of(tensor: torch.Tensor) -> Ids:
    return tensor.data_ptr(), tensor.element_size()


class Lists:
    """An uninitialised array for each batch. Unless `apart`, they share one allocation."""

    def __init__(
        self, lengths: Numbers, dtype: torch.dtype, device: torch.device, apart: bool = False
    ) -> None:
        self.lengths, self.width = lengths, dtype.itemsize
        sizes = lengths.tolist() if apart else [int(lengths.sum())]
        self._blocks = [torch.empty(size, dtype=dtype, device=device) for size in sizes]
        self._addresses = np.array([block.data_ptr() for block in self._blocks], np.int64)
        if not apart:
            self._addresses = self._addresses + (lengths.cumsum() - lengths) * self.width

    @classmethod
    def of(
        cls, arrays: Sequence[npt.NDArray[Any]], dtype: torch.dtype, device: torch.device
    ) -> "Lists":
        lists = cls(np.array([len(array) for array in arrays], np.int64), dtype, device)
        block = lists._blocks[0]
        if block.is_cpu:
            np.concatenate(arrays, out=block.numpy())
        else:
            block.copy_(torch.from_numpy(np.concatenate(arrays, dtype=f"i{lists.width}")))
        return lists

    def at(self, offset: Field = 0) -> Numbers:
        return self._addresses + offset * self.width

    def ids(self, offset: Field = 0) -> Ids:
        return self.at(offset), self.width

    def tensors(self) -> Sequence[torch.Tensor]:
        if len(self._blocks) == len(self.lengths):
            return self._blocks
        return self._blocks[0].split_with_sizes(self.lengths.tolist())


class Runner:
    """Runs passes on CPU threads, or queues them on a GPU's current stream."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self._threads = max(1, threads)
        if device.type == "cuda":
            cuda.function(device.index, "passes.cu", "run_Fill")  # raises if there are no kernels

    def lists(self, lengths: Numbers, dtype: torch.dtype = torch.int32) -> Lists:
        return Lists(lengths, dtype, self.device)

    def run(
        self,
        name: str,
        count: Field,
        reads_host: bool = False,
        /,
        **fields: Field | Sequence[Field],
    ) -> None:
        """Run a pass. `fields` come in the struct's order, with an inner struct as a sequence."""
        packed = _pack(count, *fields.values())
        if not (longest := int(packed[:, 0].max())):
            return
        if self.device.type == "cpu":
            return self._on_cpu(name, packed)
        most = -(-_HOST_BLOCKS // len(packed)) if reads_host else _MOST_BLOCKS
        self._on_gpu(f"run_{name}", packed, min(most, -(-longest // _THREADS)))

    def scan(self, every: Sequence[Lists]) -> list[Numbers]:
        """Turn int32 values into the sums of those before them. Wait, and return the totals.

        Each list's last element is only room for its total.
        """
        counts = np.concatenate([lists.lengths for lists in every]) - 1
        totals = torch.empty(len(counts), dtype=torch.int64, device=self.device)
        tiles = self.lists(counts // _SCAN_TILE + 1, torch.int64)
        values = np.concatenate([lists.at() for lists in every])
        packed = _pack(counts, values, totals.data_ptr() + 8 * np.arange(len(counts)), tiles.at())
        if self.device.type == "cpu":
            self._on_cpu("Scan", packed)
        else:
            for kernel in ("sum_tiles", "scan_tiles"):
                self._on_gpu(kernel, packed, int(tiles.lengths.max()))
        return list(totals.cpu().numpy().reshape(len(every), -1))

    def _on_cpu(self, name: str, packed: Numbers) -> None:
        arguments = name.encode(), packed.tobytes(), *packed.shape, self._threads
        if not library().fs_pass_on_cpu(*arguments):
            raise TypeError(f"there is no pass {name} with {packed.shape[1]} fields")

    def _on_gpu(self, name: str, packed: Numbers, blocks: int) -> None:
        driver, index = get_driver(), self.device.index
        kernel = int(cuda.function(index, "passes.cu", name))
        handles = driver.context(index), kernel, cuda.current_stream(index)
        launched = library().fs_pass_on_gpu(*handles, packed.tobytes(), *packed.shape, blocks)
        driver.checked(f"the kernel {name}", launched)


def _pack(count: Field, *fields: Field | Sequence[Field]) -> Numbers:
    flat: list[Any] = [count]
    for field in fields:
        flat += field if isinstance(field, tuple) else (field,)
    packed = np.empty((np.size(count), len(flat)), np.int64)
    for column, value in enumerate(flat):
        packed[:, column] = value
    return packed
