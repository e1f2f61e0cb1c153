"""Times sampling, the loader and a training step, beside WholeGraph and a plain zero-copy gather.

It needs a GPU, PyG and CuPy. docs/performance.md gives the method.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import common
import epochs
import link
import torch
import wholegraph_peer
from epochs import Batches, Case, Clock, Record, Sample
from shapes import BATCH, FANOUTS, SHAPES, Shape
from unordered import Unordered

import featstore as fs
from featstore.loading import schedule

# The first epoch of each case. All libraries get the same seeds in it.
SAMPLING, LOADER, STEP = 0, 100, 200


def peak_of(action: Callable[[], Any], free_at_start: int) -> int:
    """GPU memory in use, as the driver sees it, before torch gives back what `action` needed."""
    torch.cuda.empty_cache()
    action()
    return free_at_start - torch.cuda.mem_get_info()[0]


def free_memory() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def run_wholegraph(
    wholegraph: Any, communicator: Any, shape: Shape, whole: bool, repeats: int, loader_only: bool
) -> list[Record]:
    training, indptr = shape.training_ids().cuda(), shape.indptr().cpu()
    torch.rand(1, device="cuda").sum()  # load torch's kernels before measuring memory
    free = free_memory()
    arrays = [
        wholegraph.create_wholememory_tensor(communicator, "continuous", "cuda", [n], dtype, [1])
        for n, dtype in ((shape.nodes + 1, torch.int64), (shape.edges, torch.int32))
    ]
    offsets, indices = (array.get_local_tensor()[0] for array in arrays)
    shape.fill_indices(offsets.copy_(indptr), indices)
    graph = wholegraph.GraphStructure()
    graph.set_csr_graph(*arrays)
    cache = "none" if whole else "local_device"
    embedding = wholegraph.create_embedding(
        communicator,
        "continuous",
        "cuda" if whole else "cpu",
        shape.dtype,
        [shape.nodes, shape.width],
        cache_policy=wholegraph.create_builtin_cache_policy(
            cache, "continuous", "cpu", "readonly", 0.1
        ),
    )
    table = embedding.get_embedding_tensor().get_local_tensor(host_view=not whole)[0]
    common.fill(table)

    def batches(gathers: bool, adapts: bool = False, ahead: bool = False) -> Batches:
        def epoch(number: int) -> Iterator[Sample]:
            embedding.set_adjust_cache(adapts and not whole)
            order = torch.from_numpy(schedule.generator(0, number, 0).permutation(len(training)))
            for seeds in training[order.cuda()].split(BATCH):
                nodes, edges, *_ = graph.multilayer_sample_without_replacement(seeds.int(), FANOUTS)
                layers = list(zip(edges, map(len, nodes[1:]), strict=True))
                rows = embedding.gather(nodes[0]) if gathers else None
                yield Sample(nodes[0], layers, rows, seeds % shape.classes if gathers else None)

        return (lambda number: epochs.one_ahead(epoch(number))) if ahead else epoch

    clock = Clock(table, (indptr, indices), repeats)
    peak = peak_of(lambda: clock.trial(batches(True, adapts=True), epochs.read, None), free)
    cases, uses = [], [("loader", epochs.read, LOADER)]
    if shape.storage == "float32" and not loader_only:
        cases.append(Case("sampling, WholeGraph", batches(False), epochs.ignore, SAMPLING))
        uses.append(("step", epochs.Trainer(shape), STEP))
    for case, consume, first in uses:
        ways = list(itertools.product([False] if whole else [False, True], [False, True]))
        for _ in range(2):  # the first round warms up
            trials = {way: clock.trial(batches(True, *way), consume) for way in ways}
        adapts, ahead = min(trials, key=trials.get)
        notes = {"gpu_bytes": peak, "cache_adapts": adapts, "side_stream": ahead}
        cases.append(
            Case(f"{case}, WholeGraph", batches(True, adapts, ahead), consume, first, notes)
        )
    return clock.measure(*cases)


def as_samples(batches: Iterable[fs.Batch]) -> Iterator[Sample]:
    for batch in batches:
        layers = [(block.edge_index, block.num_dst) for block in batch.blocks]
        rows = batch["feat"] if batch.keys() else None
        yield Sample(batch.node_ids, layers, rows, batch.labels)


def make_loader(
    store: fs.FeatureStore, size: int = BATCH, **options: Any
) -> tuple[fs.NeighborLoader, Batches]:
    loader = fs.NeighborLoader(store, store["train_ids"], FANOUTS, size, shuffle=True, **options)

    def epoch(number: int) -> Iterator[Sample]:
        loader.set_epoch(number)
        return as_samples(loader)

    return loader, epoch


def run_featstore(
    shape: Shape, budget: int | None, repeats: int, loader_only: bool
) -> list[Record]:
    """`budget` is for all that the loader takes, the pins' page tables and the batches too."""
    store = shape.store(csc := shape.csc())
    fs.UnifiedTensor(torch.ones(1, shape.width)).gather([0]).sum()
    free, clock = free_memory(), Clock(store["feat"], csc, repeats)
    options = {"features": "feat", "labels": "label", "gpu_memory": budget or "auto"}
    for attempt in itertools.count():
        loader, filled = make_loader(store, **options)
        _, seconds = common.timed(loader.plan)
        peak = peak_of(lambda filled=filled: clock.trial(filled, epochs.read, None), free)
        if budget is None or (peak <= budget and attempt >= 2):
            break
        options["gpu_memory"] -= peak - budget + (64 << 20)
    print(loader.plan(), flush=True)
    stats = loader.stats()["feat"]
    notes = {"gpu_bytes": peak, "plan_seconds": seconds, "hit_rate": stats.hit_rate}
    notes["from_host"] = stats.host_bytes / (stats.rows * store["feat"].stored_bytes / shape.nodes)
    notes |= link.window_rates(lambda: clock.trial(filled, epochs.read, None))
    alone = Case("loader, featstore", filled, epochs.read, LOADER, notes)
    if shape.storage != "float32" or loader_only:
        return clock.measure(alone)
    _, bare = make_loader(store)
    sampler = fs.NeighborSampler(store.graph, FANOUTS, gpu_memory=0)  # the loader's copy serves it

    def one_by_one(number: int) -> Iterator[Sample]:
        seeds = store["train_ids"][:].cuda().split(BATCH)
        return as_samples(map(sampler.sample, seeds, itertools.count(number * len(seeds))))

    _, labelled = make_loader(store, labels="label")
    gather, trainer = Unordered(store["feat"].as_cuda()), epochs.Trainer(shape)

    def unordered(number: int) -> Iterator[Sample]:
        return (sample._replace(rows=gather(sample.node_ids)) for sample in labelled(number))

    ready = list(itertools.islice(filled(STEP), 8))

    def again(number: int) -> Iterator[Sample]:
        return itertools.islice(itertools.cycle(ready), len(loader))

    records = clock.measure(
        Case("sampling, featstore", bare, epochs.ignore, SAMPLING),
        Case("sampling, featstore, one batch a call", one_by_one, epochs.ignore, SAMPLING),
        alone,
        Case("step, featstore", filled, trainer, STEP),
        Case("step, model alone", again, trainer, STEP),
    )
    return records + clock.measure(
        Case("loader, unordered zero-copy", unordered, epochs.read, LOADER),
        Case("step, unordered zero-copy", unordered, trainer, STEP),
        repeats=1,  # they are slow and steady
    )


def compare(ours: list[Record], peers: list[Record]) -> None:
    """WholeGraph expands earlier nodes again, so its batches are larger: compare time a row."""
    by_case = {record["case"]: record["ms"] / record["rows"] for record in ours + peers}
    for name, reference, told in (
        *((case, f"{case}, WholeGraph", "WholeGraph") for case in ("sampling", "loader", "step")),
        ("step", "step, model alone", "the model alone"),
    ):
        if (own := by_case.get(f"{name}, featstore")) and reference in by_case:
            print(f"{name}: {by_case[reference] / own:.2f}x the speed of {told}, at equal rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["products", "papers"])
    parser.add_argument(
        "--storage", nargs="+", choices=["float32", "float16", "int8"], default=["float32"],
        help="WholeGraph has no int8, so its float32 stands beside that",
    )  # fmt: skip
    parser.add_argument("--repeats", type=int, default=3, help="timed epochs for each case")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the graphs' sizes")
    parser.add_argument("--loader-only", action="store_true", help="time no sampling and no steps")
    parser.add_argument("--no-wholegraph", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    if not (peer := None if args.no_wholegraph else wholegraph_peer.version()):
        print("Left out: WholeGraph.")
    results, peers, options = {}, {}, (args.repeats, args.loader_only)
    for name, storage in itertools.product(args.shapes, args.storage):
        shape, whole = SHAPES[name].scaled(args.scale)._replace(storage=storage), name == "products"
        print(f"Synthetic graph of the {name} shape: {shape}", flush=True)
        # Without the peer: room for the topology and an eighth of the table.
        budget = 8 * shape.nodes + 4 * shape.edges + shape.nodes * shape.width // 2
        plain = shape._replace(storage="float32") if storage == "int8" else shape
        if peer and plain not in peers:
            peers[plain] = wholegraph_peer.run(run_wholegraph, plain, whole, *options)
        if theirs := peers.get(plain, []):
            budget = theirs[-1]["gpu_bytes"]
        ours = common.in_own_process(run_featstore, shape, None if whole else budget, *options)
        compare(ours, theirs)
        results[f"{name}, {storage}"] = theirs + ours
        report = {"machine": common.machine() | {"wholegraph": peer}, "results": results}
        common.write_report(args.out / "loader.json", report)


if __name__ == "__main__":
    main()
