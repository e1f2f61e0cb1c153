"""Measures how many copies of a table the host holds while several workers read all of it."""

import argparse
import json
import time
from pathlib import Path

import common
import torch
import torch.distributed as dist

import featstore as fs

WIDTH = 128
BATCH = 1 << 18
KINDS = ("Shmem", "AnonPages", "PageTables", "Slab", "VmallocUsed")


def kib(path: str, field: str) -> int:
    lines = Path(path).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def read_everything(worker: fs.Worker, store: fs.FeatureStore) -> dict[str, float]:
    view = store["feat"]
    start = time.perf_counter()
    view.gather([0])
    first_read = time.perf_counter() - start
    for first in range(0, len(view), BATCH):
        ids = torch.arange(first, min(len(view), first + BATCH), device=worker.device)
        view.gather(ids)
    dist.barrier()
    figures = {
        "first_read_s": first_read,
        "pss": kib("/proc/self/smaps_rollup", "Pss") * 1024,
        "available": kib("/proc/meminfo", "MemAvailable") * 1024,
        "parent_pss": kib(f"/proc/{parent_id()}/smaps_rollup", "Pss") * 1024,
        **{kind: kib("/proc/meminfo", kind) * 1024 for kind in KINDS},
    }
    dist.barrier()
    return figures


def parent_id() -> int:
    return kib("/proc/self/status", "PPid")


def measure(rows: int, workers: int) -> dict[str, float]:
    with fs.FeatureStore() as store:
        store.empty("feat", (rows, WIDTH)).host.fill_(1)
        found = fs.launch(read_everything, store, workers=workers)
    return {
        "pss": sum(figures["pss"] for figures in found) + found[0]["parent_pss"],
        **{kind: found[0][kind] for kind in ("available", *KINDS)},
        "first_read_s": max(figures["first_read_s"] for figures in found),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--workers", type=int, default=4)
    args = parser.parse_args()
    rows = int(args.gib * common.GIB) // (4 * WIDTH)
    # The same workers on a table of one batch show what Python, torch and CUDA take by themselves.
    base, full = measure(BATCH, args.workers), measure(BATCH + rows, args.workers)
    nbytes = rows * 4 * WIDTH
    results = {
        "copies_by_pss": (full["pss"] - base["pss"]) / nbytes,
        "copies_by_host_memory": (base["available"] - full["available"]) / nbytes,
        "copies_by_kind": {kind: (full[kind] - base[kind]) / nbytes for kind in KINDS},
        "first_read_s": full["first_read_s"],
    }
    print(json.dumps(results))
    report = {"machine": common.machine(), "gib": args.gib, "workers": args.workers, **results}
    common.write_report(args.out / "copies.json", report)


if __name__ == "__main__":
    main()
