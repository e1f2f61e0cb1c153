"""Slots of pinned memory in which kernels report a bad id, for the host to read without waiting."""

import ctypes
import itertools
import os
import threading
import weakref

import torch

from featstore.kernels.rows import BadId
from featstore.runtime import forks

_SLOTS_PER_SLAB = 256
_POSITION_BITS = 40

# Slabs are never freed, as a queued kernel may report after its view has gone. The ticket in each
# report lets the slot's next user tell that it is not meant.
_free: list[int] = []
_tickets = itertools.count()
_own = threading.local()
os.register_at_fork(after_in_child=_free.clear)


class FaultSlot:
    """One `Fault` of csrc/gather.h."""

    def __init__(self) -> None:
        self._address = _take()
        self._words = (ctypes.c_int64 * 2).from_address(self._address)
        self.clear()
        self._ticket = next(_tickets) % (2**23 - 1) + 1
        self._pid = os.getpid()
        weakref.finalize(self, _give_back, self._address, self._pid).atexit = False

    def clear(self) -> None:
        self._words[1] = 0

    def argument(self, first_position: int = 0) -> tuple[int, int]:
        return self._address, (self._ticket << _POSITION_BITS) + first_position

    def check(self) -> None:
        """Raise `BadId` for a report that has arrived, once."""
        if self._pid != os.getpid():
            return  # a forked child may not inherit this memory
        while mark := self._words[1]:
            value = self._words[0]
            if mark == self._words[1]:  # else another report came in between
                self._words[1] = 0
                if mark >> _POSITION_BITS == self._ticket:
                    raise BadId(value, mark % 2**_POSITION_BITS)


def for_this_thread() -> FaultSlot:
    """The slot for calls that wait for their kernel, emptied."""
    slot: FaultSlot | None = getattr(_own, "slot", None)
    if slot is None:
        slot = _own.slot = FaultSlot()
    slot.clear()
    return slot


def _give_back(address: int, pid: int) -> None:
    if pid == os.getpid():
        _free.append(address)


def _take() -> int:
    while True:
        try:
            return _free.pop()
        except IndexError:
            slab = torch.empty(_SLOTS_PER_SLAB, 2, dtype=torch.int64, device="cpu", pin_memory=True)
            forks.abandon(slab)
            _free.extend(range(slab.data_ptr(), slab.data_ptr() + slab.nbytes, 16))
