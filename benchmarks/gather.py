"""Times host-to-GPU gathers: featstore beside WholeGraph and three baselines.

    python benchmarks/gather.py --out results

writes results/gather.json and results/gather.png. docs/performance.md gives the method.
"""

import argparse
import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import common
import torch
import wholegraph_peer
from common import GIB, time_gather
from link import time_copy
from unordered import Unordered

import featstore as fs

Record = dict[str, Any]
SMALL_BATCH = 1000


class Case(NamedTuple):
    gib: float
    row_bytes: int
    ids: int

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.gib * GIB) // self.row_bytes, self.row_bytes // 4

    def record(self, method: str, ids: int | None = None, **figures: Any) -> Record:
        found = self._asdict() | {"ids": ids or self.ids, "method": method} | figures
        shown = f"{found['gb_s']:6.1f} GB/s" if "gb_s" in found else ""
        print(
            f"{self.gib:4g} GiB {self.row_bytes:5} B {found['ids']:9,} ids  {method:28}"
            f"{found['ms']:10.3f} ms {shown} {found.get('path', '')}",
            flush=True,
        )
        return found


def run_featstore(cases: list[Case], repeats: int) -> list[Record]:
    fs.UnifiedTensor(torch.ones(1, 4)).gather([0])  # start CUDA outside the timed part
    return [record for case in cases for record in featstore_case(case, repeats)]


def featstore_case(case: Case, repeats: int) -> Iterator[Record]:
    with fs.FeatureStore() as store:
        start = time.perf_counter()
        view = store.empty("feat", case.shape)
        mapped = view.as_cuda()
        yield case.record("featstore: allocate and pin", ms=(time.perf_counter() - start) * 1e3)
        table = view.host
        common.fill(table)
        unordered = Unordered(mapped) if importlib.util.find_spec("cupy") else None
        for count in (case.ids, SMALL_BATCH):
            for method, threads in (("featstore, no threads", 0), ("featstore", None)):
                view.cpu_threads = threads
                figures = time_gather(view.gather, table, count, repeats)
                yield case.record(method, count, **figures, path=view.stats().path)
            if unordered:
                figures = time_gather(unordered, table, count, repeats)
                yield case.record("unordered zero-copy", count, **figures)
            figures = time_gather(lambda ids: table[ids].cuda(), table, count, 5, "cpu")
            yield case.record("x[ids].cuda()", count, **figures)
        yield case.record("contiguous copy", **time_copy(table[: case.ids], repeats))


def run_wholegraph(
    wholegraph: Any, communicator: Any, cases: list[Case], repeats: int
) -> list[Record]:
    records = []
    for case in cases:
        start = time.perf_counter()
        tensor = wholegraph.create_wholememory_tensor(
            communicator, "continuous", "cpu", list(case.shape), torch.float32, None
        )
        elapsed = time.perf_counter() - start
        records.append(case.record("WholeGraph: allocate and pin", ms=elapsed * 1e3))
        table = tensor.get_local_tensor(host_view=True)[0]
        common.fill(table)
        for count in (case.ids, SMALL_BATCH):
            figures = time_gather(tensor.gather, table, count, repeats)
            records.append(case.record("WholeGraph", count, **figures))
        del table
        wholegraph.destroy_wholememory_tensor(tensor)
    return records


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = [r for r in report["results"] if "gb_s" in r and r["ids"] != SMALL_BATCH]
    sizes = list(dict.fromkeys(record["gib"] for record in rates))
    widths = [sorted({r["row_bytes"] for r in rates if r["gib"] == gib}) for gib in sizes]
    order = ["featstore", "featstore, no threads", "WholeGraph", "unordered zero-copy"]
    colours = dict(zip([*order, "x[ids].cuda()"], ["C0", "C9", "C2", "C1", "C7"], strict=True))
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    ratios = [len(listed) for listed in widths]
    (panels,) = figure.subplots(1, len(sizes), sharey=True, squeeze=False, width_ratios=ratios)
    for panel, gib, listed in zip(panels, sizes, widths, strict=True):
        here = [record for record in rates if record["gib"] == gib]
        for place, (method, colour) in enumerate(colours.items()):
            if bars := [record for record in here if record["method"] == method]:
                panel.bar(
                    [listed.index(r["row_bytes"]) + (place - 2) * 0.17 for r in bars],
                    [r["gb_s"] for r in bars],
                    yerr=[
                        [r["gb_s"] - r["gb_s_low"] for r in bars],
                        [r["gb_s_high"] - r["gb_s"] for r in bars],
                    ],
                    width=0.17,
                    color=colour,
                    label=method,
                )
        copy = max(r["gb_s"] for r in here if r["method"] == "contiguous copy")
        panel.axhline(copy, color="black", linestyle=":", label="contiguous copy")
        panel.set_xticks(range(len(listed)), map(str, listed))
        panel.set(title=f"{gib:g} GiB table", xlabel="bytes in a row")
    panels[0].set_ylabel("GB/s")
    figure.suptitle(f"Random rows from host memory: {report['machine']['gpu']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument(
        "--dense", type=int, nargs="*", default=[64, 128, 256, 400, 512, 1536, 4096],
        metavar="BYTES", help="row widths for gather-16",
    )  # fmt: skip
    parser.add_argument(
        "--sparse", type=int, nargs="*", default=[512],
        metavar="BYTES", help="row widths for gather-53",
    )  # fmt: skip
    parser.add_argument("--scale", type=float, default=1, help="multiplies the tables' sizes")
    parser.add_argument("--no-wholegraph", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    cases = [Case(16 * args.scale, width, min(10**6, 2**28 // width)) for width in args.dense]
    cases += [Case(53 * args.scale, width, 500_000) for width in args.sparse]
    peer = None if args.no_wholegraph else wholegraph_peer.version()
    for name, present in (("WholeGraph", peer), ("CuPy", importlib.util.find_spec("cupy"))):
        if not present:
            print(f"Left out: the method that needs {name}.")
    results = common.in_own_process(run_featstore, cases, args.repeats)
    if peer:
        results += wholegraph_peer.run(run_wholegraph, cases, args.repeats)
    report = {"machine": common.machine() | {"wholegraph": peer}, "results": results}
    common.write_report(args.out / "gather.json", report)
    plot(report, args.out / "gather.png")


if __name__ == "__main__":
    main()
