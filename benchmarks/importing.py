"""Times `featstore import` on generated files, with its peak of private memory. It needs no GPU."""

import argparse
import gzip
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import common
import numpy as np
import pyarrow as pa
from pyarrow import csv
from shapes import SHAPES

import featstore as fs

# Each prints its own seconds, so that starting Python and torch does not count.
_TIMED = "import sys, time; {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
OURS = _TIMED.format("from featstore.cli import main", "assert not main(sys.argv[1:])")
OGB = _TIMED.format(
    "from ogb.io.read_graph_raw import read_csv_graph_raw as read", "read(sys.argv[1], True)"
)


def run(code: str, *args: object) -> dict[str, float]:
    """Private memory is what the kernel cannot drop: anonymous and shared pages, but no file's."""
    os.sync()  # what earlier steps have written must not slow this one
    command, peak = [sys.executable, "-c", code, *map(str, args)], 0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as child:
        while child.poll() is None:
            lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            sizes = [own.split()[1] for own in lines if own.startswith(("RssAnon", "RssShmem"))]
            peak = max(peak, sum(map(int, sizes)) * 1024)
            time.sleep(0.01)
        if child.returncode:
            raise RuntimeError(f"{command} failed")
        return {"seconds": float(child.stdout.read().split()[-1]), "peak_gib": peak / common.GIB}


def measure(name: str, folder: Path, check: Callable[[Any], bool], *args: object) -> dict[str, Any]:
    figures = run(OURS, "import", "-q", "-o", folder / "out.fs", *args)
    store, figures["open_s"] = common.timed(fs.open, folder / "out.fs")
    if not check(store):
        raise AssertionError(f"{name}: the store is wrong")
    shutil.rmtree(folder / "out.fs")
    return common.show(name, **figures)


def summary(name: str, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    seconds, peak = [own["seconds"] for own in runs], max(own["peak_gib"] for own in runs)
    figures = {"seconds": statistics.median(seconds), "low": min(seconds), "high": max(seconds)}
    return common.show(name, **figures, peak_gib=peak)


def repeated(
    name: str, repeats: int, folder: Path, check: Callable[[Any], bool], *args: object
) -> dict[str, Any]:
    return summary(name, [measure("  a run", folder, check, *args) for _ in range(repeats)])


def npz(folder: Path, gib: float, deflated: bool, repeats: int) -> dict[str, Any]:
    block = np.random.default_rng(0).standard_normal((1 << 14, 128), np.float32)
    blocks, path = round(gib * common.GIB / block.nbytes), folder / "data.npz"
    method = zipfile.ZIP_DEFLATED if deflated else zipfile.ZIP_STORED
    with (
        zipfile.ZipFile(path, "w", method, compresslevel=1) as archive,
        archive.open("x.npy", "w", force_zip64=True) as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (blocks * len(block), 128)}
        np.lib.format.write_array_header_1_0(file, header)
        for index in range(blocks):
            file.write((block + index).data)
    name = f"{gib:.2g} GiB npz, {'deflated' if deflated else 'stored'}"
    last = block[-1] + (blocks - 1)
    return repeated(
        name, repeats, folder, lambda store: (store["feat"][-1].numpy() == last).all(), path
    )


def write_rows(file: IO[bytes], rows: Any, separator: str = ",") -> None:
    table, sink = (
        pa.table(list(rows.T), [str(n) for n in range(rows.shape[1])]),
        pa.BufferOutputStream(),
    )
    csv.write_csv(table, sink, csv.WriteOptions(include_header=False, delimiter=separator))
    file.write(sink.getvalue())


def snap(folder: Path, edges: int, repeats: int) -> dict[str, Any]:
    """Ids with gaps, and sixteen edges for each node."""
    random, path = np.random.default_rng(0), folder / "edges.txt"
    with path.open("wb") as file:
        for start in range(0, edges, 1 << 22):
            write_rows(
                file, 7 * random.integers(edges // 16, size=(min(1 << 22, edges - start), 2)), "\t"
            )
    name = f"{edges:,} edges as text"
    return repeated(
        name, repeats, folder, lambda store: store.graph.num_edges == edges, "--edges", path
    )


def ogb_csv(folder: Path, scale: float, repeats: int) -> list[dict[str, Any]]:
    """The products shape. Both add the reverse edges."""
    shape, raw, random = (
        SHAPES["products"].scaled(scale),
        folder / "products/raw",
        np.random.default_rng(0),
    )
    raw.mkdir(parents=True)
    for name, count, make in (
        ("edge", shape.edges // 2, lambda n: random.integers(shape.nodes, size=(n, 2))),
        ("node-feat", shape.nodes, lambda n: random.standard_normal((n, shape.width), np.float32)),
        ("num-node-list", 1, lambda _: np.array([[shape.nodes]])),
        ("num-edge-list", 1, lambda _: np.array([[shape.edges // 2]])),
    ):
        with gzip.open(raw / f"{name}.csv.gz", "wb", 1) as file:
            for start in range(0, count, 1 << 16):
                write_rows(file, make(min(1 << 16, count - start)))
    cases = {
        "featstore": lambda: measure(
            "  a run", folder, lambda s: len(s["feat"]) == shape.nodes, raw.parent
        )
    }
    if importlib.util.find_spec("ogb"):
        cases["ogb"] = lambda: run(OGB, raw)
    else:
        print("Left out: ogb.")
    rounds = [[case() for case in cases.values()] for _ in range(repeats)]
    by_case = zip(cases, zip(*rounds, strict=True), strict=True)
    return [summary(f"OGB's csv layout, {name}", runs) for name, runs in by_case]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--folder", type=Path, help="for 20 GB of files; default: a temporary one")
    parser.add_argument(
        "--cases", nargs="+", choices=["npz", "edges", "ogb"], default=["npz", "edges", "ogb"]
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the files' sizes")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder, scales = Path(name), (args.scale / 10, args.scale)
        if "npz" in args.cases:
            results += [
                npz(folder, 8 * scale, deflated, args.repeats)
                for deflated in (False, True)
                for scale in scales
            ]
        if "edges" in args.cases:
            results += [snap(folder, round(1e8 * scale), args.repeats) for scale in scales]
        if "ogb" in args.cases:
            results += ogb_csv(folder, args.scale, args.repeats)
    common.write_report(
        args.out / "importing.json", {"machine": common.machine(), "results": results}
    )


if __name__ == "__main__":
    main()
