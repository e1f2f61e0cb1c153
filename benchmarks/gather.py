"""Times host-to-GPU gathers: featstore beside WholeGraph and three baselines.

    python benchmarks/gather.py --out results

writes results/gather.json and results/gather.png. docs/performance.md gives the method.
"""

import argparse
import contextlib
import importlib.util
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import common
import torch
import wholegraph_peer
from gather_cases import SMALL_BATCH, Case
from processes import CHECKOUT, Process
from report import Record

OURS, PEER = "gather_sides.Featstore", "gather_sides.WholeGraph"
_HUNG_SECONDS = 300


def record(case: Case, method: str, **figures: Any) -> Record:
    shown = f"{figures['gb_s']:6.1f} GB/s" if "gb_s" in figures else ""
    if "cores" in figures:
        shown += f" {figures['cores']:4.0f} cores"
    print(
        f"{case.gib:4g} GiB {case.row_bytes:5} B {case.ids:9,} ids  {method:28}"
        f"{figures['ms']:10.3f} ms {shown}",
        flush=True,
    )
    return case._asdict() | {"method": method} | figures


def compare(sides: dict[str, Process], case: Case, rounds: int, calls: int) -> Iterator[Record]:
    """The methods take turns, as the link's speed drifts with what else the host is doing."""
    turns = {
        (side, method): list[Record]()
        for side, process in sides.items()
        for method in process.call(f"{side}.prepare", case, rounds, calls)
    }
    for number, (side, method) in itertools.product(range(rounds), turns):
        turns[side, method].append(sides[side].call(f"{side}.take_turn", method, number))
    for (_, method), own in turns.items():
        seconds = [each for turn in own for each in turn["seconds"]]
        figures = common.summarise(seconds, case.ids * case.row_bytes)
        cores = statistics.median(turn["cores"] for turn in own)
        yield record(case, method, **figures, cores=cores)


def run(sides: dict[str, Process], case: Case, args: argparse.Namespace) -> Iterator[Record]:
    for side, process in sides.items():
        if seconds := process.call(f"{side}.make_table", case):
            name = "featstore" if side == OURS else "WholeGraph"
            yield record(case, f"{name}: allocate and pin", ms=seconds * 1e3)
    for own in (case, case._replace(ids=SMALL_BATCH)) if case.in_full else (case,):
        calls = -(-args.repeats // args.rounds) * (10 if own.ids == SMALL_BATCH else 1)
        yield from compare(sides, own, args.rounds, calls)
        if case.in_full:
            for method, figures in sides[OURS].call(f"{OURS}.time_baselines", own).items():
                yield record(own, method, **figures)
    yield record(case, "contiguous copy", **sides[OURS].call(f"{OURS}.time_copy", case))


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = [r for r in report["results"] if "gb_s" in r and r["ids"] != SMALL_BATCH]
    rates = [record for record in rates if record["in_full"]]
    if not rates:
        return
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
    parser.add_argument("--repeats", type=int, default=30, help="timed calls of each method")
    parser.add_argument("--rounds", type=int, default=6, help="turns over which they are spread")
    parser.add_argument(
        "--dense", type=int, nargs="*", default=[64, 128, 256, 400, 512, 1536, 4096],
        metavar="BYTES", help="row widths for gather-16",
    )  # fmt: skip
    parser.add_argument(
        "--sparse", type=int, nargs="*", default=[512],
        metavar="BYTES", help="row widths for gather-53",
    )  # fmt: skip
    parser.add_argument(
        "--small", type=int, nargs="*", default=[128, 400, 512, 4096],
        metavar="BYTES", help="row widths for tables of 1, 2 and 3 GiB",
    )  # fmt: skip
    parser.add_argument("--scale", type=float, default=1, help="multiplies the tables' sizes")
    parser.add_argument("--no-wholegraph", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    cases = [Case.of(16 * args.scale, width) for width in args.dense]
    cases += [Case(53 * args.scale, width, 500_000, in_full=True) for width in args.sparse]
    cases += [
        Case.of(gib * args.scale, width)._replace(in_full=False)
        for gib, width in itertools.product((1, 2, 3), args.small)
    ]
    peer = None if args.no_wholegraph else wholegraph_peer.version()
    for name, present in (("WholeGraph", peer), ("CuPy", importlib.util.find_spec("cupy"))):
        if not present:
            print(f"Left out: the method that needs {name}.")
    results: list[Record] = []
    report = {"machine": common.machine() | {"wholegraph": peer}, "results": results}
    with contextlib.ExitStack() as stack:
        sides = {
            side: stack.enter_context(Process(CHECKOUT, ["gather_sides"], _HUNG_SECONDS))
            for side in ([OURS, PEER] if peer else [OURS])
        }
        if peer:
            stack.callback(sides[PEER].call, f"{PEER}.close")
        for case in cases:
            results += run(sides, case, args)
            common.write_report(args.out / "gather.json", report)
    plot(report, args.out / "gather.png")


if __name__ == "__main__":
    main()
