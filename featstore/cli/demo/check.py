"""Checks every row that a worker gathers, and times its gathers."""

import statistics
import time
import zlib
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from featstore.distributed.worker import Worker
from featstore.store.feature_store import FeatureStore
from featstore.tensor.unified import UnifiedTensor

_BATCH_BYTES = 64 << 20
_REPEATS = 7


class Report(NamedTuple):
    device: torch.device
    wrong_rows: int
    path: str | None
    gb_per_second: float


def digests(rows: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    rows = np.ascontiguousarray(rows, rows.dtype.newbyteorder("="))
    return np.array([zlib.crc32(row.data) for row in rows.reshape(len(rows), -1)], np.int64)


def check_and_time(worker: Worker, store: FeatureStore) -> Report:
    table, expected = store["feat"], np.asarray(store["digest"])
    batch = min(1 << 20, max(1, _BATCH_BYTES * len(table) // table.nbytes))
    generator = torch.Generator().manual_seed(worker.rank)
    wrong = 0
    for ids in torch.randperm(len(table), generator=generator).split(batch):
        rows = table.gather(ids.to(worker.device)).cpu().numpy()
        wrong += int((digests(rows) != expected[ids.numpy()]).sum())
    dist.barrier()
    rate = _measure(table, batch, generator)
    return Report(worker.device, wrong, table.stats().path, rate)


def _measure(table: UnifiedTensor, batch: int, generator: torch.Generator) -> float:
    out = torch.empty((batch, *table.shape[1:]), dtype=table.dtype, device=table.device)
    seconds = []
    for _ in range(_REPEATS):
        ids = torch.randint(len(table), (batch,), generator=generator).to(table.device)
        start = time.perf_counter()
        table.gather(ids, out=out)
        seconds.append(time.perf_counter() - start)
    return out.nbytes / statistics.median(seconds) / 1e9
