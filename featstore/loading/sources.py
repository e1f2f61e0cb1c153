"""Where a pipeline's batches come from."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from featstore.graph import types
from featstore.graph.batch import Batch
from featstore.loading.reads import EDGES, Bounds, Read
from featstore.runtime import forks

Pause = Callable[[], contextlib.AbstractContextManager[None]]


class Item(NamedTuple):
    batch: Batch  # on the pipeline's device, and the pipeline's own
    bounds: Bounds


class Source(Protocol):
    foreign: bool  # its batches may have any size, and each is complete as soon as it is added
    scratch_bytes: int  # for each batch, while the latest window was sampled
    ended: bool  # it is known to have no more

    def take(self, count: int, into: list[Item], pause: Pause) -> None:
        """Add up to `count` batches, on the current stream. Run other people's code in `pause`."""


def footprint(batch: Batch, scratch_bytes: int) -> int:
    """The memory that each batch of a window's width costs: one is sampled, two are kept, and
    one is handed over with ids of twice the width.
    """
    sizes: list[int] = []

    def count(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    batch._map(count)
    return (4 * sum(sizes) + scratch_bytes) * 9 // 8 + 1  # see `gpu_memory.reusable`


def _require_batch(given: object) -> Batch:
    if not isinstance(given, Batch):
        raise TypeError(
            f"fetch takes Batch objects, and was given a {type(given).__name__}. Wrap ids as "
            "featstore.Batch(node_ids); give a DataLoader batch_size=None."
        )
    return given


class Given:
    """The user's iterator. It runs on the user's stream, as it would without `fetch`."""

    foreign, scratch_bytes, ended = True, 0, False

    def __init__(self, batches: Iterator[Any], reads: Sequence[Read], device: torch.device) -> None:
        self._batches, self._reads, self._device = batches, reads, device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def take(self, count: int, into: list[Item], pause: Pause) -> None:
        for _ in range(count):
            with pause():
                if (batch := self._pull()) is None:
                    self.ended = True
                    return
            batch = batch.to(self._device)
            into.append(Item(batch, self._bounds(batch)))

    def _pull(self) -> Batch | None:
        """The next batch, safe from an iterator that fills the same tensors again."""
        stream, queued = self._stream, False

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal queued
            if tensor.is_cpu and stream is not None:
                return tensor.contiguous()  # it goes to the GPU before the next pull
            queued = True
            return tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)

        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            if (given := next(self._batches, self)) is self:
                return None
            with forks.torch_ops():
                batch = _require_batch(given)._map(copy)
        if stream is not None and queued:
            stream.synchronize()
        return batch

    def _bounds(self, batch: Batch) -> Bounds:
        bounds = {}
        for read in self._reads:
            ids = read.ids(batch)
            if ids is None or (read.role, read.kind) in bounds:
                continue
            if ids.dtype not in (torch.int32, torch.int64) or ids.ndim != 1:
                raise TypeError(
                    f"a batch's ids must be one-dimensional int32 or int64, not {ids!r}"
                )
            with forks.torch_ops():
                low, high = torch.stack(ids.aminmax()).tolist() if len(ids) else (0, -1)
                if low < 0:
                    name = "edge_ids" if read.role == EDGES else "node_ids"
                    raise IndexError(
                        f"id {low} at position {int(ids.argmin())} of a batch's "
                        f"{name}{types.of(read.kind)} is negative"
                    )
            bounds[read.role, read.kind] = high + 1
        return bounds
