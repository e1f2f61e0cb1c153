"""Which ranks are on one host."""

import os
import sys
from pathlib import Path


def identity() -> str:
    """Equal for processes that can reach each other's abstract sockets, and that their launcher
    counts as one node. Ray and torchrun can each run several nodes on a machine.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    ray, node = sys.modules.get("ray"), os.environ.get("GROUP_RANK", "")
    if ray is not None and ray.is_initialized():
        node = ray.get_runtime_context().get_node_id()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{node}"
