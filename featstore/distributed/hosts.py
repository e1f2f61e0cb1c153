"""Which ranks are on one host."""

import os
import sys
from pathlib import Path

from featstore.distributed import groups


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
