"""`Trials`: finds the fastest way to do a recurring job on the host where it runs."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter
from typing import TypeVar

Way = TypeVar("Way", bound=Hashable)

ROUNDS = 3  # turns for each way; its best counts, as the first often pays for starting threads
PERIOD = 1000  # calls from one trial to the next, since the host's other work comes and goes
_MARGIN = 0.99  # a way must be this much faster to displace an earlier one


class _Timings:
    """How often one job has run, and each way's best time in the latest trial."""

    def __init__(self, ways: int) -> None:
        self.calls = itertools.count()
        self.seconds_per_item = [math.inf] * ways

    def winner(self) -> int:
        best = 0
        for index, seconds in enumerate(self.seconds_per_item):
            if seconds < self.seconds_per_item[best] * _MARGIN:
                best = index
        return best


class Trials:
    """Lets the ways take turns at a job's first calls, and gives later calls the fastest.

    No work is done twice, so every way must give the same result. Threads may share it: calls
    that overlap can spoil a choice until the next trial, but never a result.
    """

    def __init__(self) -> None:
        self._jobs: dict[Hashable, _Timings] = {}

    @contextlib.contextmanager
    def choose(
        self, job: Hashable, ways: tuple[Way, ...], items: int, drain: Callable[[], None]
    ) -> Iterator[Way]:
        """The way for one call, whose work must be complete at the end of the block.

        Args:
            job: Whatever else affects the speed. Sizes within a factor of two count as one job.
            ways: Those that take the least from other work come first.
            items: The call's size.
            drain: Waits for earlier work, which would otherwise be timed too.
        """
        timings = self._jobs.setdefault((job, ways, items.bit_length()), _Timings(len(ways)))
        turn = next(timings.calls) % PERIOD
        if len(ways) == 1 or turn >= ROUNDS * len(ways):
            yield ways[timings.winner()]
            return
        if turn == 0:
            timings.seconds_per_item = [math.inf] * len(ways)
        # Each round starts one way further on, or two kinds of call that alternate would each
        # always meet the same way.
        index = (turn + turn // len(ways)) % len(ways)
        drain()
        start = perf_counter()
        yield ways[index]
        seconds = (perf_counter() - start) / items
        timings.seconds_per_item[index] = min(timings.seconds_per_item[index], seconds)
