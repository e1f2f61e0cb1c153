"""Steps rows of host tables in place.

Adam reads and writes three rows for each gradient, so a kernel is bound by the link. CPU threads
need only the gradient to cross. The two work towards each other through the list, in pieces.
"""

import collections
from collections.abc import Sequence

import torch

from featstore.kernels import steps
from featstore.kernels.steps import Numbers, Target
from featstore.optim.gradients import Sparse
from featstore.runtime import placement
from featstore.tensor import scatter
from featstore.tensor.route import route_of
from featstore.tensor.table import Table

_PIECE_BYTES = 8 << 20  # of gradients
_LEAST_THREADS = 2
_THREADS_PER_GPU = 16  # so many step a piece as fast as the kernel does, or faster


def apply(tables: Sequence[Table], sparse: Sparse, numbers: Numbers, most: int | None) -> None:
    """`tables` has the weights, and then any state. The step is complete on return."""
    if not sparse.values.numel():
        return
    regions, threads = [table.open() for table in tables], placement.threads(most)
    with regions[0].guard:
        layouts = [table.rows(region) for table, region in zip(tables, regions, strict=True)]
        state = (layouts[1].address, tables[1].shape[1]) if tables[1:] else (0, 0)
        target, device = Target(layouts[0].address, *state), sparse.values.device
        regions[0].settle(to_write=True)
        try:
            if device.type == "cuda" and all(
                route_of(table, device.index).kernel(region, rows, table.dtype, 0)
                for table, region, rows in zip(tables, regions, layouts, strict=True)
            ):
                _from_gpu(target, sparse, numbers, threads)
            else:  # where there is a GPU, the route has said why
                steps.run(target, sparse.rows.cpu(), sparse.values.cpu(), numbers, threads)
        finally:
            scatter.announce(tables[0], sparse.rows)


def _from_gpu(target: Target, sparse: Sparse, numbers: Numbers, threads: int) -> None:
    device, step = sparse.values.device, max(1, _PIECE_BYTES // sparse.values[0].nbytes)
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1)
    # Enough for the GPU to stay busy while the threads step one piece.
    ahead = 2 + _THREADS_PER_GPU // max(1, threads)
    shared = threads >= _LEAST_THREADS and target.rule > 0 and len(sparse.rows) > 2 * ahead * step
    pieces = collections.deque([sparse])
    if shared:
        pieces = collections.deque(map(Sparse, sparse.rows.split(step), sparse.values.split(step)))
        side.wait_stream(main)
    queued: collections.deque[torch.cuda.Event] = collections.deque()
    coming: tuple[Sparse, torch.cuda.Event] | None = None
    try:
        while pieces or coming:
            while queued and queued[0].query():
                queued.popleft()
            while pieces and len(queued) < ahead:
                steps.run(target, *pieces.popleft(), numbers, 0)
                queued.append(main.record_event())
            arrived, coming = coming, _send(pieces.pop(), side) if pieces else None
            if arrived:
                arrived[1].synchronize()
                steps.run(target, *arrived[0], numbers, threads)
    finally:
        main.synchronize()
        side.synchronize()


def _send(piece: Sparse, stream: torch.cuda.Stream) -> tuple[Sparse, torch.cuda.Event]:
    with torch.cuda.stream(stream):
        on_host = Sparse(*(tensor.to("cpu", non_blocking=True) for tensor in piece))
    return on_host, stream.record_event()
