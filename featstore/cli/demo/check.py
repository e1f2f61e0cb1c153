"""Checks every row that a worker gathers, and times its gathers."""

import statistics
import time
import zlib
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from featstore.distributed.worker import Worker
from featstore.store.feature_store import FeatureStore
from featstore.tensor.unified import UnifiedTensor

_BATCH_BYTES = 64 << 20
_MOST_ROWS = 1 << 20  # to check
_REPEATS = 7


class Report(NamedTuple):
    device: torch.device
    wrong_rows: int
    path: str | None
    gb_per_second: float


def _digests(rows: torch.Tensor) -> npt.NDArray[np.int64]:
    raw = rows.cpu().reshape(len(rows), -1).view(torch.uint8).numpy()
    return np.array([zlib.crc32(row.data) for row in raw], np.int64)


def _batch_of(table: UnifiedTensor) -> int:
    return min(_MOST_ROWS, max(1, _BATCH_BYTES * len(table) // table.nbytes))


def expect(table: UnifiedTensor) -> FeatureStore:
    """Ids to check, and their rows' digests. Slices take another path than the gathers do."""
    step, expected = _batch_of(table), FeatureStore()
    starts = range(0, len(table), step * -(-len(table) // _MOST_ROWS))
    parts = [slice(start, min(start + step, len(table))) for start in starts]
    expected["ids"] = np.r_[tuple(parts)]
    expected["digests"] = np.concatenate([_digests(table[part]) for part in parts])
    return expected


def check_and_time(worker: Worker, table: UnifiedTensor, expected: FeatureStore) -> Report:
    ids, digests, batch = expected["ids"].host, np.asarray(expected["digests"]), _batch_of(table)
    generator = torch.Generator().manual_seed(worker.rank)
    wrong = 0
    for some in torch.randperm(len(ids), generator=generator).split(batch):
        rows = table.gather(ids[some].to(worker.device))
        wrong += int((_digests(rows) != digests[some.numpy()]).sum())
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
