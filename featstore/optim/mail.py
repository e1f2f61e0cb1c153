"""Passes one embedding's gradients among the ranks of a host, through shared memory.

Each rank posts its own, and then takes everyone's for one run of rows, which it alone steps.
"""

import numpy as np
import torch
import torch.distributed as dist

from featstore.distributed import groups
from featstore.distributed.share import swap
from featstore.memory.segment import Segment
from featstore.optim.gradients import Sparse
from featstore.tensor.table import Table

_NONE = -1  # as a count: this rank has had no backward pass


class Mail:
    def __init__(self) -> None:
        self._own: Segment | None = None
        self._boxes: list[Segment | None] = []

    def exchange(
        self, own: Sparse | None, terms: int, table: Table, device: torch.device
    ) -> list[Sparse]:
        """Collective. `terms` stands for all that the ranks must agree on."""
        count, width = _NONE if own is None else len(own.rows), table.row_bytes // 4
        needed = count * (8 + table.row_bytes)
        if grown := count >= 0 and (self._own is None or self._own.nbytes < needed):
            self._own = Segment.create(needed * 3 // 2, f"the gradients of {table.label}")
        if own is not None:
            for room, tensor in zip(_open(self._own, count, width, device), own, strict=True):
                room.copy_(tensor)
        sent = torch.tensor([count, grown, terms], device="cpu")
        heard = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
        dist.all_gather(heard, sent, groups.for_cpu())
        counts, changes, everyones = torch.stack(heard).T.tolist()
        if any(changes):
            self._boxes = swap(self._own)
        if len(set(everyones)) > 1:
            raise RuntimeError(
                f"the ranks differ in the settings or the step count for {table.label}. Run the "
                "scheduler and load_state_dict on every rank, and call optimisers in one order."
            )
        posted = [_open(self._boxes[r], n, width, device) for r, n in enumerate(counts) if n >= 0]
        if not posted:
            return []
        ends = _own_rows(max((part.rows for part in posted), key=len), table.shape[0])
        spans = [slice(*part.rows.numpy().searchsorted(ends).tolist()) for part in posted]
        return [
            Sparse(part.rows[span].to(device), part.values[span].to(device))
            for part, span in zip(posted, spans, strict=True)
        ]

    def finish(self) -> None:
        """Collective. Wait until every rank has stepped its rows."""
        dist.all_reduce(torch.zeros(1, device="cpu"), group=groups.for_cpu())


def _open(box: Segment | None, count: int, width: int, device: torch.device) -> Sparse:
    assert box is not None
    if device.type == "cuda":
        box.pin(device.index)  # if it is refused, so are the tables, which says so
    raw = box.tensor(0, box.nbytes)
    rows, values = raw[: 8 * count], raw[8 * count : (8 + 4 * width) * count]
    return Sparse(rows.view(torch.int64), values.view(torch.float32).view(count, width))


def _own_rows(sample: torch.Tensor, rows: int) -> list[int]:
    """This rank's first row and its end, so that ranks get like numbers of the ascending sample."""
    rank, size = dist.get_rank(), dist.get_world_size()
    inner = (
        sample.numpy()[np.arange(1, size) * len(sample) // size]
        if len(sample)
        else [0] * (size - 1)
    )
    return [0, *map(int, inner), rows][rank : rank + 2]
