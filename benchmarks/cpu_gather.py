"""Times the CPU gather beside torch.index_select, on the same table and cores."""

import argparse
import functools
import itertools
import time
from pathlib import Path

import common
import torch

import featstore as fs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    flat = fs.FeatureStore().empty("feat", int(args.gib * common.GIB) // 4).host
    common.fill(flat)
    results, seeds = [], itertools.count(0, 10**7)
    print("row bytes       ids  featstore ms  index_select ms  ratio")
    for row_bytes in (64, 256, 400, 512, 4096):
        width = row_bytes // 4
        table = flat[: len(flat) // width * width].view(-1, width)
        methods = {
            "featstore": fs.UnifiedTensor(table).__getitem__,
            "index_select": functools.partial(torch.index_select, table, 0),
        }
        for count in (1000, 30_000, min(len(table), 10**6, 2**28 // row_bytes)):
            record = {"row_bytes": row_bytes, "ids": count}
            repeats = args.repeats * (10 if count == 1000 else 1)
            rounds = {name: [] for name in methods}
            for _, (name, gather) in itertools.product(range(3), methods.items()):
                time.sleep(0.05)  # until the other's idle threads have stopped spinning
                # Each has ids of its own, or the second would find its rows in the CPU's cache.
                figures = common.time_gather(gather, table, count, repeats, "cpu", next(seeds))
                rounds[name].append(figures)
            for name, found in rounds.items():
                record[name] = sorted(found, key=lambda figures: figures["ms"])[1]
            ours, theirs = (record[name]["ms"] for name in methods)
            print(f"{row_bytes:9} {count:9,} {ours:13.3f} {theirs:16.3f} {theirs / ours:6.2f}")
            results.append(record)
    report = {"machine": common.machine(), "gib": args.gib, "results": results}
    common.write_report(args.out / "cpu_gather.json", report)


if __name__ == "__main__":
    main()
