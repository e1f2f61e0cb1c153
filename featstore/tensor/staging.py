"""Pinned buffers through which CPU threads bring rows to a GPU, alone or beside the kernel."""

import functools
import os
import threading
from collections.abc import Iterable

import torch

from featstore.kernels import cpu, cuda
from featstore.kernels.rows import Rows
from featstore.runtime import forks
from featstore.tensor import disk

_SLOT_BYTES = 8 << 20
_SLOTS = 4


class Stage:
    """One GPU's staging memory. A call holds `lock`, and leaves no work queued on it."""

    def __init__(self, device: int) -> None:
        self.lock = threading.Lock()
        self._device = device
        forks.abandon(self)

    @functools.cached_property
    def ring(self) -> cuda.Ring:
        return cuda.Ring(self._device)

    @functools.cached_property
    def slots(self) -> tuple[torch.Tensor, ...]:
        shape = (_SLOTS, _SLOT_BYTES)
        try:
            return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True).unbind()
        except RuntimeError:
            # The user has been told that pinning fails. Copies work without it.
            return torch.empty(shape, dtype=torch.uint8, device="cpu").unbind()


_stages: dict[int, Stage] = {}
os.register_at_fork(after_in_child=_stages.clear)


def stage_of(device: int) -> Stage:
    return _stages.get(device) or _stages.setdefault(device, Stage(device))


def gather_alone(
    rows: Rows, ids: torch.Tensor, out: torch.Tensor, threads: int, on_disk: bool
) -> None:
    """Fill `out` from CPU ids and wait. It needs no kernel, and no pin on the table."""
    cpu.check_ids(rows, ids, threads)
    ids, width = ids.view(-1), rows.bytes_as(out.dtype)
    stream, stage = torch.cuda.current_stream(out.device), stage_of(out.device.index)
    with stage.lock:
        slots = stage.slots
        if width > len(slots[0]):
            slots = (torch.empty(width, dtype=torch.uint8, device="cpu"),)
        sent = [torch.cuda.Event() for _ in slots]
        step = len(slots[0]) // width
        raw = out.view(-1).view(torch.uint8).view(-1, width)
        pieces: Iterable[tuple[torch.Tensor, torch.Tensor]]
        pieces = (
            disk.in_order(rows, ids, step)
            if on_disk
            else zip(ids.split(step), raw.split(step), strict=True)
        )
        try:
            for turn, (piece, target) in enumerate(pieces):
                slot, event = slots[turn % len(slots)], sent[turn % len(slots)]
                event.synchronize()
                cpu.gather(rows, piece, slot.data_ptr(), out.dtype, threads)
                staged = slot[: len(piece) * width].view(-1, width)
                if on_disk:  # the target is the piece's positions
                    raw[target.to(raw.device)] = staged.to(raw.device, non_blocking=True)
                else:
                    target.copy_(staged, non_blocking=True)
                event.record(stream)
        finally:
            stream.synchronize()
