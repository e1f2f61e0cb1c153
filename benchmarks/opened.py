"""Times a store that is opened from files beside one in memory, and counts its copies."""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import common
import copies
import torch

import featstore as fs

ROUNDS = 5


def read_from(worker: fs.Worker, path: Path) -> dict[str, float]:
    """The workers share nothing but the path."""
    return copies.read_everything(worker, fs.open(path))


def proportional_bytes(path: Path, workers: int) -> tuple[float, float]:
    found = fs.launch(read_from, path, workers=workers)
    return sum(own["pss"] for own in found), max(own["first_read_s"] for own in found)


def in_turns(stores: dict[str, fs.FeatureStore], count: int, repeats: int) -> list[dict[str, Any]]:
    """Each store's median round, fastest and slowest. They take turns, as the host drifts."""
    table, rounds = stores["in memory"]["feat"].host, {name: [] for name in stores}
    for turn, name in itertools.product(range(ROUNDS), stores):
        gather, seed = stores[name]["feat"].gather, turn * (common.WARM_UPS + repeats)
        rounds[name].append(
            common.time_gather(gather, table, count, repeats, common.device(), seed)
        )
    records = []
    for name, own in rounds.items():
        own.sort(key=lambda figures: figures["ms"])
        case = f"{count:,} ids, {name}, {stores[name]['feat'].stats().path}"
        spread = {"ms_low": own[0]["ms"], "ms_high": own[-1]["ms"]}
        records.append(common.show(case, **own[ROUNDS // 2], **spread))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--folder", type=Path, help="for the store; default: a temporary one")
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    rows, store, results = int(args.gib * common.GIB) // (4 * copies.WIDTH), fs.FeatureStore(), []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        small, large = Path(folder, "small.fs"), Path(folder, "large.fs")
        store["feat"] = torch.ones(copies.BATCH, copies.WIDTH)
        store.save(small)
        common.fill(store.empty("feat", (copies.BATCH + rows, copies.WIDTH)).host)
        _, saving = common.timed(store.save, large)
        opened, opening = common.timed(fs.open, large)
        _, pinning = common.timed(opened["feat"].gather, [0])
        results.append(common.show("seconds", save=saving, open=opening, first_read=pinning))
        for count in (1000, 524_288):
            results += in_turns({"in memory": store, "opened": opened}, count, args.repeats)
        opened.close()
        del opened
        base, (full, first) = (
            proportional_bytes(small, args.workers)[0],
            proportional_bytes(large, args.workers),
        )
        held = (full - base) / (rows * 4 * copies.WIDTH)
        results.append(common.show(f"{args.workers} processes", copies=held, first_read_s=first))
    common.write_report(args.out / "opened.json", {"machine": common.machine(), "results": results})


if __name__ == "__main__":
    main()
