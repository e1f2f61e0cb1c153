"""The source of a table that the device reads in place: pinned for a GPU, or simply in memory."""

import torch

from featstore.kernels import gather
from featstore.kernels.backend import Backend
from featstore.kernels.gather import Plan
from featstore.kernels.rows import Rows
from featstore.runtime import placement
from featstore.runtime.driver import CudaError
from featstore.runtime.trials import Trials
from featstore.tensor.sources import base, gather_plan
from featstore.tensor.sources.base import RowRequest, RowSource
from featstore.tensor.table import Table


class PinnedSource(RowSource):
    """A kernel fetches the rows over the link, and the host never waits for it.

    Attributes:
        trials: Which plans have proved fastest on this table, for gathers and optimisers' steps.
    """

    in_place = True
    path = base.KERNEL

    def __init__(self, table: Table, backend: Backend) -> None:
        super().__init__(table, backend)
        self.trials = Trials()
        self._costs: gather_plan.Costs | None = None

    def start(self, request: RowRequest) -> None:
        with self.region.guard:
            rows, ids = self.layout(), None
            # The table may have moved since this source was chosen.
            if self.backend.is_gpu and (cause := self.region.pin(self.backend.device.index)):
                raise CudaError(f"{self.table.label} has moved, and cannot be pinned: {cause}")
            if isinstance(request.ids, range):
                address = rows.address + request.ids.start * rows.row_bytes
                rows = rows._replace(address=address, length=len(request.ids))
            elif isinstance(request.ids, torch.Tensor):
                ids = request.ids
            else:
                ids = torch.from_numpy(request.ids)
            gather.copy_rows(self.backend, rows, ids, request.out, request.plan)

    def plans(
        self, rows: Rows, length: int, cpu_threads: int | None, may_wait: bool
    ) -> tuple[Plan, ...]:
        """How a GPU could gather so many ids, in any order, straight from the table.

        A call that may not wait cannot be timed, and so gets only the first plan.
        """
        if gather_plan.is_small(rows, length):
            return (gather_plan.PLAIN,)
        if not may_wait:
            costs = self._costs or gather_plan.assume(rows)
            return gather_plan.propose(costs, rows, length, threads=0, whole_gpu=False)[:1]
        if self._costs is None:
            self._costs = gather_plan.measure(self.backend, rows)
        threads = placement.threads(cpu_threads)
        # A gather on a stream of its own is meant to run beside other work.
        whole_gpu = self.backend.on_default_stream()
        return gather_plan.propose(self._costs, rows, length, threads, whole_gpu)
