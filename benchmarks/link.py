"""How fast rows cross the link: in one contiguous copy, and while a loader fetches its windows."""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import common
import torch

import featstore as fs
from featstore.tensor import window


def time_copy(pinned: torch.Tensor, repeats: int) -> dict[str, float]:
    out, seconds = pinned.cuda(), []
    for _ in range(repeats):
        start = time.perf_counter()
        out.copy_(pinned)
        seconds.append(time.perf_counter() - start)
    return common.summarise(seconds, pinned.nbytes)


def window_rates(epoch: Callable[[], Any]) -> dict[str, float]:
    """GB/s of the rows that an epoch's fetch kernels bring, and of a contiguous copy."""
    spans, crossed, fetch = [], [], window._Folded.fetch

    def timed(ahead: Any) -> None:
        spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        spans[-1][0].record()
        fetch(ahead)
        spans[-1][1].record()
        crossed.append((ahead._ids < ahead.table.shape[0]).sum() * ahead.table.row_bytes)

    with mock.patch.object(window._Folded, "fetch", timed):
        epoch()
    if not spans:
        return {}
    torch.cuda.synchronize()
    table = fs.FeatureStore().empty("copied", 1 << 26)  # on huge pages, as the loader's table is
    common.fill(table.as_cuda())
    return {
        "window_gb_s": int(sum(crossed)) / sum(a.elapsed_time(b) for a, b in spans) / 1e6,
        "copy_gb_s": time_copy(table.host, 9)["gb_s"],
    }
