"""Spawn workers on one shared table, check every row, and time their gathers."""

import argparse
import statistics
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from featstore.distributed.launch import launch
from featstore.distributed.worker import Worker
from featstore.runtime import devices
from featstore.runtime.messages import format_size
from featstore.store.feature_store import FeatureStore
from featstore.tensor.unified import UnifiedTensor

_FEATURE_KEYS = ("features", "node_features", "node_feat", "feat", "x")
_BATCH_BYTES = 64 << 20
_REPEATS = 7


class Report(NamedTuple):
    device: torch.device
    wrong_rows: int
    path: str | None
    gb_per_second: float


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="FILE.npz", help="default: a generated table")
    parser.add_argument("--workers", type=_positive, help="default: one for each GPU")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if not devices.gpu_count():
        print("No GPU is visible, so this runs on the CPU. `featstore doctor` tells why.")
    source = _read_features(args.data) if args.data else _generate()
    with FeatureStore() as store:
        table = store.add("feat", source)
        print(
            f"{args.data.name if args.data else 'Generated table'}: "
            f"{' x '.join(f'{size:,}' for size in table.shape)} {source.dtype}, "
            f"{format_size(table.nbytes)}, held once in shared memory",
            flush=True,
        )
        # Taken from the source, so that the check also covers the copy into the store.
        store["digest"] = _digests(np.ascontiguousarray(source, source.dtype.newbyteorder("=")))
        rows = len(table)
        del source
        reports = launch(_check_and_time, store, workers=args.workers)
    for rank, report in enumerate(reports):
        verdict = f"{report.wrong_rows:,} WRONG of" if report.wrong_rows else "exact on all"
        print(
            f"worker {rank} on {report.device}: {verdict} {rows:,} rows, "
            f"path {report.path}, {report.gb_per_second:.1f} GB/s"
        )
    if len({report.device for report in reports}) < len(reports):
        print("The workers share a device, and so its speed.")
    return int(any(report.wrong_rows for report in reports))


def _generate() -> npt.NDArray[Any]:
    return np.random.default_rng(0).random((1 << 19, 128), dtype=np.float32)


def _read_features(path: Path) -> npt.NDArray[Any]:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not an npz file, or is cut short")
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = archive.files
            key = next((key for key in _FEATURE_KEYS if key in names), None)
            features = None if key is None else np.asarray(archive[key])
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if features is None:
        raise ValueError(f"{path} has none of the arrays {list(_FEATURE_KEYS)}, only {names}")
    if not features.ndim or not features.size:
        raise ValueError(f"'{key}' in {path} has no rows to gather: its shape is {features.shape}")
    return features


def _digests(rows: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    return np.array([zlib.crc32(row.data) for row in rows.reshape(len(rows), -1)], np.int64)


def _check_and_time(worker: Worker, store: FeatureStore) -> Report:
    table, expected = store["feat"], np.asarray(store["digest"])
    batch = min(1 << 20, max(1, _BATCH_BYTES * len(table) // table.nbytes))
    generator = torch.Generator().manual_seed(worker.rank)
    wrong = 0
    for ids in torch.randperm(len(table), generator=generator).split(batch):
        rows = table.gather(ids.to(worker.device)).cpu().numpy()
        wrong += int((_digests(rows) != expected[ids.numpy()]).sum())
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
