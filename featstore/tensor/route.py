"""What this process has learnt about reading one table on one GPU."""

import torch

from featstore.kernels import cuda
from featstore.kernels.rows import Rows
from featstore.memory.region import Region
from featstore.runtime.driver import CudaError
from featstore.runtime.messages import format_size, warn
from featstore.tensor import plan
from featstore.tensor.table import Table


class Route:
    def __init__(self, table: Table, device: int) -> None:
        self._device = device
        self._subject = f"{table.label} ({format_size(table.nbytes)})"
        self._kernels: dict[tuple[torch.dtype, int, int, bool], cuda.Gather | None] = {}
        self._costs: plan.Costs | None = None
        self._warned = False

    def kernel(
        self, region: Region, rows: Rows, dtype: torch.dtype, out: int, window: bool = False
    ) -> cuda.Gather | None:
        """The kernel for this call, with the table pinned; or None, which is said once."""
        if cause := region.pin(self._device):
            self._give_up(f"cannot be pinned: {cause}", region.remedy())
            return None
        key = (dtype, rows.address % 128, out % 16, window)
        if key not in self._kernels:
            try:
                self._kernels[key] = cuda.Gather(self._device, rows, dtype, out, window)
            except CudaError as error:
                self._kernels[key] = None
                self._give_up(f"has no gather kernel: {error}", "`featstore doctor` tells more.")
        return self._kernels[key]

    def plan(self, rows: Rows, length: int, threads: int, may_wait: bool) -> cuda.Plan:
        if plan.is_small(rows, length):
            return plan.PLAIN
        if self._costs is None and may_wait:
            self._costs = plan.measure(self._device, rows)
        return plan.choose(self._costs or plan.assume(rows), rows, length, threads * may_wait)

    def _give_up(self, problem: str, remedy: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"{self._subject} {problem}. CPU threads will stage its rows for GPU "
                f"{self._device}, which is slower, uses no cache and makes the host wait. {remedy}"
            )


def route_of(table: Table, device: int) -> Route:
    route: Route = table.routes.get(device) or table.routes.setdefault(device, Route(table, device))
    return route
