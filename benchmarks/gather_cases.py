"""What gather.py asks its two sides to time."""

from typing import NamedTuple

import common

SMALL_BATCH = 1000


class Case(NamedTuple):
    """A table, and the number of ids in a call."""

    gib: float
    row_bytes: int
    ids: int
    in_full: bool  # with the baselines, and with a small batch too

    @classmethod
    def of(cls, gib: float, row_bytes: int) -> "Case":
        """A million ids, or 256 MiB of rows if that is less."""
        return cls(gib, row_bytes, min(10**6, 2**28 // row_bytes), in_full=True)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.gib * common.GIB) // self.row_bytes, self.row_bytes // 4
