"""Times a host embedding's forward pass, backward pass and Adam step, and a scatter.

It needs a GPU. docs/performance.md gives the method.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import torch
import wholegraph_peer

import featstore as fs

WIDTH, COUNT, RATE = 128, 500_000, 0.01
Record = dict[str, Any]
Action = Callable[[torch.Tensor, torch.Tensor], Any]  # of ids, and a row for each


class Clock:
    """Every call has fresh ids, and both libraries get the same ones."""

    def __init__(self, table: torch.Tensor, repeats: int) -> None:
        self._table, self._repeats = table, repeats
        self._values = torch.randn(COUNT, WIDTH, generator=common.generator(1), device="cuda")
        self._uses = torch.zeros(len(table), dtype=torch.int32, device="cuda")

    def measure(self, name: str, action: Action, seed: int) -> Record:
        seconds, busy = [], 0.0
        for repeat in range(common.TRIALS + self._repeats):
            ids = common.draw_ids(len(self._table), COUNT, seed + repeat).cuda()
            self._uses.index_add_(0, ids, torch.ones_like(ids, dtype=torch.int32))
            fresh = (self._uses[ids] == 1).nonzero().view(-1)[::500]
            if not len(fresh):
                raise ValueError("the table is too small to have untouched rows; raise --scale")
            before = self._table[ids[fresh].cpu()]
            time.sleep(0.02)  # torch's threads spin after their work
            start, began = time.perf_counter(), time.process_time()
            action(ids, self._values)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            busy += (time.process_time() - began) * (repeat >= common.TRIALS)
            _check("step" in name, before, self._table[ids[fresh].cpu()], self._values[fresh].cpu())
        timed = seconds[common.TRIALS :]
        figures = common.summarise(timed, self._values.nbytes)
        return common.show(name, **figures, cores=busy / sum(timed))


def _check(stepped: bool, before: torch.Tensor, after: torch.Tensor, given: torch.Tensor) -> None:
    """A row's first Adam step goes against its gradient. The libraries differ in how far."""
    clear = given.abs() > 1e-3
    moved = torch.equal((before - after).sign()[clear], given.sign()[clear])
    if not (moved if stepped else torch.equal(after, given)):
        raise AssertionError("the table has wrong rows")


def run_wholegraph(wholegraph: Any, communicator: Any, rows: int, repeats: int) -> list[Record]:
    made = wholegraph.create_embedding(
        communicator, "continuous", "cpu", torch.float32, [rows, WIDTH]
    )
    optimiser = wholegraph.create_wholememory_optimizer(made, "adam", {})
    embedding, tensor = wholegraph.WholeMemoryEmbeddingModule(made), made.get_embedding_tensor()
    common.fill(table := tensor.get_local_tensor(host_view=True)[0])

    def step(ids: torch.Tensor, gradient: torch.Tensor) -> None:
        embedding(ids).backward(gradient)
        optimiser.step(RATE)

    clock = Clock(table, repeats)
    return [
        clock.measure("step, WholeGraph", step, 0),
        clock.measure("scatter, WholeGraph", lambda ids, rows: tensor.scatter(rows, ids), 1000),
    ]


def run_featstore(rows: int, repeats: int) -> list[Record]:
    view = fs.FeatureStore().empty("table", (rows, WIDTH))
    common.fill(view.host)
    embedding, clock = fs.nn.Embedding(view), Clock(view.host, repeats)
    optimiser = fs.optim.Adam([embedding], lr=RATE)

    def step(ids: torch.Tensor, gradient: torch.Tensor) -> None:
        embedding(ids).backward(gradient)
        optimiser.step()

    records = [clock.measure("step, featstore", step, 0)]
    for threads in (4, 0):
        embedding.table.cpu_threads = threads
        records.append(
            clock.measure(f"step, featstore, {threads} threads", step, 100 + 50 * threads)
        )
    return [*records, clock.measure("scatter, featstore", view.__setitem__, 1000)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the table's size")
    parser.add_argument("--no-wholegraph", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    rows, results = int(16 * args.scale * common.GIB) // (4 * WIDTH), []
    if peer := None if args.no_wholegraph else wholegraph_peer.version():
        results += wholegraph_peer.run(run_wholegraph, rows, args.repeats)
    else:
        print("Left out: WholeGraph.")
    results += common.in_own_process(run_featstore, rows, args.repeats)
    report = {"machine": common.machine() | {"wholegraph": peer}, "results": results}
    common.write_report(args.out / "embedding.json", report)


if __name__ == "__main__":
    main()
