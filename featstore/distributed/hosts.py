"""Which ranks are on one host, and which memory they have in common."""

import os
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

from featstore.distributed import groups
from featstore.memory import stamps
from featstore.tensor.table import Table


def identity() -> str:
    """Equal for processes that can reach each other's abstract sockets, and that their launcher
    counts as one node. Ray and torchrun can each run several nodes on a machine.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    ray, node = sys.modules.get("ray"), os.environ.get("GROUP_RANK", "")
    if ray is not None and ray.is_initialized():
        node = ray.get_runtime_context().get_node_id()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{node}"


def ranks() -> list[list[int]]:
    """Collective. The ranks of each host, in the order of their lowest."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(groups.from_all(identity())):
        by_host.setdefault(host, []).append(rank)
    return list(by_host.values())


def neighbours() -> list[int]:
    """Collective. The ranks of this host."""
    return next(own for own in ranks() if dist.get_rank() in own)


def bytes_of(table: Table) -> tuple[Any, ...]:
    """Equal in the processes of a host that see the same table, and each other's writes to it."""
    region = table.open()
    with region.guard:
        file: Any = region if hasattr(region, "fd") else stamps.of(region).home(region)
    status = os.fstat(file.fd)
    return status.st_dev, status.st_ino, table.offset, table.shape
