"""Compares a pooled cache with a cache on each GPU, for several numbers of GPUs.

Where there are fewer GPUs than workers, only hit rates are given. docs/performance.md has more.
"""

import argparse
from pathlib import Path
from typing import Any

import cache
import common
import torch
import torch.distributed as dist

import featstore as fs


def work(worker: fs.Worker, store: fs.FeatureStore, budget: int, repeats: int) -> list[Any]:
    view, records = store["feat"], []
    draw, degrees = cache.by_degree(len(view)), cache.degrees(len(view))
    batches = [draw(1000 * worker.rank + seed) for seed in range(common.TRIALS + repeats)]
    for name, nbytes, pooled in (
        ("a cache each", budget, False),
        ("pooled", budget, True),
        ("one cache of 0.9 times their sum", int(0.9 * worker.world_size * budget), False),
    ):
        cached = view.cached(nbytes, degrees, pooled=pooled)
        cached.gather(batches[0])
        dist.barrier()
        figures = common.time_batches(cached.gather, view.host, batches, common.TRIALS)
        if worker.world_size > torch.cuda.device_count():
            figures = {}
        stats = cached.stats()
        figures |= {"hit_rate": stats.hit_rate, "rows": stats.cached_rows}
        records.append((name, figures | {"gpu_bytes": stats.cache_bytes}))
        dist.barrier()
        del cached
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--gpus", type=int, nargs="+", default=[2], help="the numbers of workers")
    parser.add_argument("--share", type=float, default=0.02, help="of the table, for each worker")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the table's size")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    store, results = fs.FeatureStore(), []
    common.fill(store.empty("feat", (int(cache.NODES * args.scale), cache.WIDTH)).host)
    budget = int(store["feat"].nbytes * args.share)
    for workers in args.gpus:
        for name, figures in fs.launch(work, store, budget, args.repeats, workers=workers)[0]:
            results.append(common.show(f"{workers} workers, {name}", **figures))
    common.write_report(args.out / "pooled.json", {"machine": common.machine(), "results": results})


if __name__ == "__main__":
    main()
