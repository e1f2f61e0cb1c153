"""Times the GPU cache beside WholeGraph's, and compact storage beside float32.

The cache runs on a synthetic table of ogbn-papers100M's shape, with ids drawn in proportion to
log-normal degrees. docs/performance.md gives the method.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import torch
import wholegraph_peer
from common import show
from shapes import SHAPES

import featstore as fs

PAPERS = SHAPES["papers"]
NODES, WIDTH, BATCH = PAPERS.nodes, PAPERS.width, 430_000
EPOCH = 1179  # batches of 1,024 in 1,207,179 training nodes
Record = dict[str, Any]


def degrees(nodes: int) -> torch.Tensor:
    return PAPERS._replace(nodes=nodes).weights()


def by_degree(nodes: int) -> Callable[[int], torch.Tensor]:
    """A function from a seed to a batch of ids."""
    bounds = degrees(nodes).double().cumsum(0)

    def draw(seed: int) -> torch.Tensor:
        generator = torch.Generator("cuda").manual_seed(seed)
        points = torch.rand(BATCH, dtype=torch.float64, device="cuda", generator=generator)
        return torch.searchsorted(bounds, points * bounds[-1]).clamp_(max=nodes - 1)

    return draw


def taken_by(action: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the GPU memory that stays in use, as the driver sees it."""
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info()[0]
    result = action()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return result, before - torch.cuda.mem_get_info()[0]


def run_wholegraph(wholegraph: Any, communicator: Any, nodes: int, repeats: int) -> list[Record]:
    draw = by_degree(nodes)
    policy = wholegraph.create_builtin_cache_policy(
        "local_device", "continuous", "cpu", "readonly", 0.1
    )

    def warmed() -> Any:
        made = wholegraph.create_embedding(
            communicator, "continuous", "cpu", torch.float32, [nodes, WIDTH], cache_policy=policy
        )
        common.fill(made.get_embedding_tensor().get_local_tensor(host_view=True)[0])
        for step in range(EPOCH):
            made.gather(draw(10**6 + step))
        return made

    torch.rand(1, device="cuda"), draw(0)  # load torch's kernels before measuring memory
    embedding, nbytes = taken_by(warmed)
    tensor, records = embedding.get_embedding_tensor(), []
    batches = [draw(seed) for seed in range(common.TRIALS + repeats)]
    # Frozen comes first, so that the cache has not yet seen these ids when it adapts to them.
    for name, adjusts, gather in (
        ("no cache", False, tensor.gather),
        ("cache frozen", False, embedding.gather),
        ("cache adapting", True, embedding.gather),
    ):
        embedding.set_adjust_cache(adjusts)
        figures = common.time_batches(
            gather, tensor.get_local_tensor(host_view=True)[0], batches, common.TRIALS
        )
        records.append(show(f"WholeGraph, {name}", **figures, gpu_bytes=nbytes))
    return records


def run_cache(nodes: int, repeats: int, peer_bytes: int | None) -> list[Record]:
    draw = by_degree(nodes)
    batches = [draw(seed) for seed in range(common.TRIALS + repeats)]
    fs.UnifiedTensor(torch.ones(1, WIDTH)).gather([0])  # load the kernels before measuring memory
    view = fs.FeatureStore().empty("feat", (nodes, WIDTH))
    table = view.host
    common.fill(table)
    _, mapping_bytes = taken_by(lambda: len(view.gather([0])))
    # A tenth of the table in all, or less if WholeGraph has taken less.
    budget = min(view.nbytes // 10, (peer_bytes or view.nbytes) - mapping_bytes)
    useless = torch.ones(nodes)
    useless[torch.cat(batches).cpu()] = 0
    records = []
    for name, hotness in (
        ("no cache", None),
        ("10% by degree", degrees(nodes)),
        ("never hits", useless),
    ):
        cached = view.to("cuda") if hotness is None else view.cached(budget, hotness)
        _, nbytes = taken_by(lambda cached=cached: len(cached.gather(batches[0])))
        for label, threads in (("no threads", 0), ("threads", None)):
            timed = cached.to("cuda")
            timed.cpu_threads = threads
            table[: 1 << 22].sum()  # every case has the same ids: clear them from the CPU's cache
            figures = common.time_batches(timed.gather, table, batches, common.TRIALS)
            figures |= {"hit_rate": timed.stats().hit_rate, "gpu_bytes": nbytes + mapping_bytes}
            records.append(show(f"featstore, {name}, {label}", **figures))
        del cached, timed
    return records


def run_whole(repeats: int) -> list[Record]:
    records = []
    for name, shape in (("products shape", (2_449_029, 100)), ("16 GiB of 512 B", (1 << 25, 128))):
        view = fs.FeatureStore().empty("feat", shape)
        common.fill(view.host)
        cached, on_gpu = view.cached(view.nbytes), view.host.cuda()
        for method, gather in (
            ("featstore", cached.gather),
            ("index_select", lambda ids, on_gpu=on_gpu: on_gpu.index_select(0, ids)),
        ):
            figures = common.time_gather(gather, view.host, BATCH, 4 * repeats)
            records.append(show(f"whole table on GPU, {name}, {method}", **figures))
    return records


def run_storage(gib: float, repeats: int) -> list[Record]:
    store, count = fs.FeatureStore(), 65_536
    source = store.empty("source", (int(gib * common.GIB) // 4096, 1024))
    common.fill(source.host)
    records = []
    for storage in (None, "float16", "bfloat16", "int8"):
        view = source if storage is None else store.add("compact", source.host, storage)
        figures = common.time_gather(view.gather, view.to("cpu"), count, repeats)
        ids = common.draw_ids(len(view), 4096, 0)
        if (view.gather(ids).cpu() - source.host[ids]).abs().max() > 2**-8:
            raise AssertionError(f"{storage} is outside its error bound")
        name = f"4 KiB rows stored as {storage or 'float32'}"
        records.append(show(name, **figures, rows_per_s=count / figures["ms"] * 1e3))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the tables' sizes")
    parser.add_argument("--no-wholegraph", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    nodes, results, peer_bytes = int(NODES * args.scale), [], None
    if peer := None if args.no_wholegraph else wholegraph_peer.version():
        results += wholegraph_peer.run(run_wholegraph, nodes, args.repeats)
        peer_bytes = results[0]["gpu_bytes"]
    else:
        print("Left out: WholeGraph.")
    results += common.in_own_process(run_cache, nodes, args.repeats, peer_bytes)
    results += run_whole(args.repeats) + run_storage(16 * args.scale, args.repeats)
    report = {"machine": common.machine() | {"wholegraph": peer}, "results": results}
    common.write_report(args.out / "cache.json", report)


if __name__ == "__main__":
    main()
