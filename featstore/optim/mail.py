"""Passes one embedding's gradients among the ranks of a host, through shared memory.

Each rank posts its own, and then takes everyone's for one run of rows, which it alone steps.
"""

import contextlib
import zlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from featstore.distributed import groups, hosts
from featstore.distributed.share import swap
from featstore.memory.segment import Segment
from featstore.optim.gradients import Sparse
from featstore.tensor.table import Table

_NONE, _FAILED = -1, -2  # as counts; the first, from a rank that has had no backward pass


def _tell(count: int, grown: bool = False, terms: int = 0) -> list[list[int]]:
    """Collective. Each of those numbers, by rank."""
    sent = torch.tensor([count, grown, terms], device="cpu")
    heard = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(heard, sent, groups.for_cpu())
    numbers: list[list[int]] = torch.stack(heard).T.tolist()
    if count != _FAILED and _FAILED in numbers[0]:
        raise RuntimeError(f"the step failed on rank {numbers[0].index(_FAILED)}; see its error")
    return numbers


@contextlib.contextmanager
def telling_others(collective: bool) -> Iterator[None]:
    """On an error, say so in place of this rank's next message."""
    try:
        yield
    except Exception:
        if collective:
            _tell(_FAILED)
        raise


class Mail:
    def __init__(self, table: Table) -> None:
        self._table, self._identity = table, hosts.bytes_of(table)
        self._own: Segment | None = None
        self._boxes: list[Segment | None] = []
        self._count, self._grown = _NONE, False

    def post(self, own: Sparse | None) -> None:
        self._count = _NONE if own is None else len(own.rows)
        if own is not None:
            needed = self._count * (8 + self._table.row_bytes)
            if self._own is None or self._own.nbytes < needed:
                self._own = Segment.create(needed * 3 // 2, f"the gradients of {self._table.label}")
                self._grown = True
            _pin(self._own, own.values.device)
            rooms = _open(self._own, self._count, self._table.row_bytes // 4)
            for room, tensor in zip(rooms, own, strict=True):
                room.copy_(tensor)

    def collect(self, terms: object) -> list[Sparse]:
        """Collective. All posts for this rank's rows, in place. The ranks must agree on `terms`."""
        table, digest = self._table, zlib.crc32(repr((terms, self._identity)).encode())
        counts, grown, digests = _tell(self._count, self._grown, digest)
        if len(set(digests)) > 1:
            raise RuntimeError(
                f"the ranks differ in the table, the settings or the step count for {table.label}. "
                "Call optimisers in one order, and their schedulers on every rank."
            )
        if any(grown):
            self._boxes, self._grown = swap(self._own), False
        width = table.row_bytes // 4
        posted = [_open(self._boxes[r], n, width) for r, n in enumerate(counts) if n >= 0]
        if not posted:
            return []
        ends = _own_rows(max((part.rows for part in posted), key=len), table.shape[0])
        spans = [slice(*part.rows.numpy().searchsorted(ends).tolist()) for part in posted]
        return [Sparse(p.rows[span], p.values[span]) for p, span in zip(posted, spans, strict=True)]

    def bring(self, parts: list[Sparse], device: torch.device) -> list[Sparse]:
        for box in self._boxes:
            _pin(box, device)
        return [Sparse(part.rows.to(device), part.values.to(device)) for part in parts]

    def finish(self) -> None:
        """Collective. Wait until every rank has stepped its rows."""
        _tell(0)


def anywhere(found: bool) -> bool:
    """Collective. Whether any rank has found it."""
    return any(_tell(int(found))[0])


def _pin(box: Segment | None, device: torch.device) -> None:
    if box is not None and device.type == "cuda":
        box.pin(device.index)  # if that is refused, so is the table, which says so


def _open(box: Segment | None, count: int, width: int) -> Sparse:
    assert box is not None
    raw = box.tensor(0, box.nbytes)
    rows, values = raw[: 8 * count], raw[8 * count : (8 + 4 * width) * count]
    return Sparse(rows.view(torch.int64), values.view(torch.float32).view(count, width))


def _own_rows(sample: torch.Tensor, rows: int) -> list[int]:
    """This rank's first row and its end, so that ranks get like numbers of the ascending sample."""
    rank, size = dist.get_rank(), dist.get_world_size()
    marks = sample if len(sample) else sample.new_zeros(1)
    inner = [int(marks[index * len(marks) // size]) for index in range(1, size)]
    return [0, *inner, rows][rank : rank + 2]
