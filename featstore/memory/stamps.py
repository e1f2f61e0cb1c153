"""Version words, by which a write to a region reaches the caches of every process.

There is a stamp for the whole region and one for each of its equal parts, so that a small write
costs a small refill. A writer changes the data, then the parts' stamps, then the whole's; a reader
looks in the opposite order. Stamps are random, not counted, so writers need no lock: no stamp can
return to a value that a reader has seen.
"""

import ctypes
import os

import numpy as np
import numpy.typing as npt

from featstore.memory.region import Region
from featstore.memory.segment import TRAILER_BYTES, Segment

_PARTS = TRAILER_BYTES // 8 - 1

Snapshot = npt.NDArray[np.int64]


class Stamps:
    def __init__(self, region: Region) -> None:
        # A segment's stamps are its own trailer. Other memory's are known to this process alone.
        self._home = None if isinstance(region, Segment) else Segment.create(0, "version words")
        home = self.home(region)
        self.address = home.address + home.nbytes - TRAILER_BYTES
        self._words = (ctypes.c_int64 * (1 + _PARTS)).from_address(self.address)
        self._parts = np.frombuffer(memoryview(self._words), np.int64)[1:]
        self._part_bytes = max(1, -(-region.nbytes // _PARTS))

    def home(self, region: Region) -> Region:
        """The region that holds the stamps of `region`."""
        return self._home or region

    def whole(self) -> int:
        return int(self._words[0])

    def snapshot(self) -> Snapshot:
        return self._parts.copy()

    def mark(self, offsets: npt.NDArray[np.int64], nbytes: int) -> None:
        """Record that `nbytes` have changed from each of `offsets`."""
        opened = np.bincount(offsets // self._part_bytes, minlength=_PARTS + 1)
        closed = np.bincount((offsets + nbytes - 1) // self._part_bytes + 1, minlength=_PARTS + 1)
        stamp = int.from_bytes(os.urandom(8), "little", signed=True)
        self._parts[np.cumsum(opened - closed)[:_PARTS] > 0] = stamp
        self._words[0] = stamp

    def changes(self, before: Snapshot, after: Snapshot) -> list[tuple[int, int]]:
        """The byte ranges that were written between two snapshots."""
        edges = np.flatnonzero(np.diff(before != after, prepend=False, append=False))
        return [(start, end) for start, end in (edges.reshape(-1, 2) * self._part_bytes).tolist()]


def of(region: Region) -> Stamps:
    """The region's stamps. They are valid while it lives. Call this under `region.guard`."""
    stamps: Stamps = region.stamps or vars(region).setdefault("stamps", Stamps(region))
    return stamps
