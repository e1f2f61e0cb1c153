"""Steps rows of host tables in place.

Adam reads and writes three rows for each gradient, so a kernel is bound by the link. CPU threads
need only the gradient to cross. The two work towards each other through the list, in pieces.
Whether threads help, and how many reads the kernel needs in flight, is timed on the host.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from featstore.kernels import steps
from featstore.kernels.backend import Backend, Event
from featstore.kernels.steps import Numbers, Target
from featstore.nn.pending import Sparse
from featstore.runtime import placement
from featstore.tensor import scatter
from featstore.tensor.sources.choice import has_kernel_access, source_of
from featstore.tensor.sources.pinned import PinnedSource
from featstore.tensor.table import Table

_PIECE_BYTES = 8 << 20  # of gradients
_LEAST_THREADS = 2
_THREADS_PER_GPU = 16  # so many step a piece as fast as the kernel does, or faster
# By rule, as a thread reads a weight and each of its moments at once. Too few leave the link idle,
# and too many scatter the addresses in flight. A slower link may want twice as many.
_BLOCKS = 9, 4, 3


class _Plan(NamedTuple):
    """How a step runs on a GPU."""

    blocks: int
    threads: int = 0  # CPU threads that take some of the rows


def apply(
    tables: Sequence[Table], sparse: Sparse, numbers: Numbers, backend: Backend, most: int | None
) -> None:
    """`tables` has the weights, and then any state. The step is complete on return."""
    if not sparse.values.numel():
        return
    regions, threads = [table.open() for table in tables], placement.threads(most)
    with regions[0].guard:
        layouts = [table.rows(region) for table, region in zip(tables, regions, strict=True)]
        state = (layouts[1].address, tables[1].shape[1]) if tables[1:] else (0, 0)
        target = Target(layouts[0].address, *state)
        regions[0].settle(to_write=True)
        try:
            if backend.is_gpu and all(has_kernel_access(table, backend) for table in tables):
                source = source_of(tables[0], backend)
                assert isinstance(source, PinnedSource)
                _from_gpu(source, target, Sparse(*map(backend.upload, sparse)), numbers, threads)
            else:  # where there is a GPU, the table's source has said why
                steps.run(target, sparse.rows.cpu(), sparse.values.cpu(), numbers, threads)
            scatter.announce(tables[0], sparse.rows)
        except BaseException:  # some of it may have landed, or be on its way
            backend.synchronize()
            scatter.announce(tables[0], None)
            raise


def _from_gpu(
    source: PinnedSource, target: Target, sparse: Sparse, numbers: Numbers, threads: int
) -> None:
    backend, main = source.backend, source.backend.current_stream()
    plans = _propose(target, sparse, threads)
    with source.trials.choose(target.rule, plans, len(sparse.rows), main.synchronize) as plan:
        if plan.threads:
            _share(target, sparse, numbers, backend, plan)
        else:
            steps.run(target, sparse.rows, sparse.values, numbers, 0, backend, plan.blocks)
            main.synchronize()


def _propose(target: Target, sparse: Sparse, threads: int) -> tuple[_Plan, ...]:
    """The plans that may be fastest. Those that take less of the GPU and the CPU come first."""
    grids = _BLOCKS[target.rule], 2 * _BLOCKS[target.rule]
    plans = [_Plan(blocks) for blocks in grids]
    pieces = len(sparse.rows) / _piece_rows(sparse)
    # Under SGD a row is no larger than its gradient, so threads would spare the link nothing.
    if target.rule and threads >= _LEAST_THREADS and pieces > 2 * _pieces_ahead(threads):
        plans += [_Plan(blocks, threads) for blocks in grids]
    return tuple(plans)


def _piece_rows(sparse: Sparse) -> int:
    return max(1, _PIECE_BYTES // sparse.values[0].nbytes)


def _pieces_ahead(threads: int) -> int:
    """So many keep the kernel busy while the threads step one."""
    return 2 + _THREADS_PER_GPU // threads


def _share(target: Target, sparse: Sparse, numbers: Numbers, backend: Backend, plan: _Plan) -> None:
    """The kernel takes pieces from the start of the list, and the threads from its end."""
    rows, values = sparse
    main, step, ahead = backend.current_stream(), _piece_rows(sparse), _pieces_ahead(plan.threads)
    side, on_host = backend.new_stream(), rows.to("cpu", non_blocking=True)
    ready = backend.record(main)
    with backend.use(side):
        backend.wait_for(ready)  # so a piece that has arrived has its rows on the host too
    # Two buffers stay in the CPU's caches, and the host's memory is what limits both sides.
    buffers = backend.pinned(2 * values[:step].numel(), values.dtype).view(2, step, -1)
    starts = collections.deque(range(0, len(rows), step))
    queued: collections.deque[Event] = collections.deque()
    coming: tuple[int, torch.Tensor, Event] | None = None
    try:
        for buffer in itertools.cycle(buffers):
            while queued and queued[0].query():
                queued.popleft()
            while starts and len(queued) < ahead:
                piece = slice(start := starts.popleft(), start + step)
                steps.run(target, rows[piece], values[piece], numbers, 0, backend, plan.blocks)
                queued.append(backend.record(main))
            arrived, coming = coming, None
            if starts:
                sent = values[(start := starts.pop()) : start + step]
                with backend.use(side):
                    sent = buffer[: len(sent)].copy_(sent, non_blocking=True)
                coming = start, sent, backend.record(side)
            if arrived:
                start, sent, event = arrived
                event.synchronize()
                steps.run(target, on_host[start : start + step], sent, numbers, plan.threads)
            if not coming:
                break
    finally:
        main.synchronize()
        side.synchronize()
