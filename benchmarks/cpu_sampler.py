"""Times the CPU sampler beside pyg-lib's, on a synthetic graph of the products shape."""

import argparse
import importlib.util
import statistics
from collections.abc import Callable
from pathlib import Path

import common
import torch
from shapes import FANOUTS, SHAPES

import featstore as fs

Sampler = Callable[[torch.Tensor, int], torch.Tensor]  # from seeds and a step to node ids


def ours(graph: fs.Graph, threads: int | None) -> Sampler:
    sampler = fs.NeighborSampler(graph, FANOUTS, cpu_threads=threads)
    return lambda seeds, step: sampler.sample(seeds, step).node_ids


def pyg_lib_sampler(indptr: torch.Tensor, indices: torch.Tensor) -> Sampler:
    from pyg_lib.sampler import neighbor_sample

    arrays, options = (indptr.to(indices.dtype), indices), {"csc": True, "return_edge_id": False}
    return lambda seeds, _: neighbor_sample(*arrays, seeds.to(indices.dtype), FANOUTS, **options)[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--repeats", type=int, default=25)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the graph's size")
    args = parser.parse_args()
    shape = SHAPES["products"].scaled(args.scale)
    (indptr, indices), training = shape.csc(), shape.training_ids()
    graph = fs.Graph.from_csc(indptr, indices)
    samplers = {"featstore, 1 thread": ours(graph, 1), "featstore, all cores": ours(graph, None)}
    peer = None
    if importlib.util.find_spec("pyg_lib"):
        peer = importlib.import_module("pyg_lib").__version__
        samplers["pyg-lib, int32"] = pyg_lib_sampler(indptr, indices)
        samplers["pyg-lib, int64"] = pyg_lib_sampler(indptr, indices.long())
    else:
        print("Left out: pyg-lib.")
    torch.set_num_threads(1)
    results = []
    for size in (32, 1024):
        steps = range(common.WARM_UPS + args.repeats)
        batches = [training[common.draw_ids(len(training), size, step)].unique() for step in steps]
        for name, sample in samplers.items():
            runs = [common.timed(sample, batches[step], step) for step in steps][common.WARM_UPS :]
            low, median, high = statistics.quantiles([1e3 * seconds for _, seconds in runs], n=4)
            rows = statistics.mean(len(nodes) for nodes, _ in runs)
            figures = {"ms": median, "ms_low": low, "ms_high": high, "rows": rows}
            results.append(common.show(f"{size} seeds, {name}", **figures))
    report = {"machine": common.machine() | {"pyg_lib": peer}, "results": results}
    common.write_report(args.out / "cpu_sampler.json", report)


if __name__ == "__main__":
    main()
