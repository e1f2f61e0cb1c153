"""This worker's place on the host: the cores near its GPU, and its share of them."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from torch.utils.data import get_worker_info

from featstore.runtime import cgroups
from featstore.runtime.driver import CudaError, get_driver

PCI_DEVICES = Path("/sys/bus/pci/devices")

_bound_share: int | None = None


def parse_cpu_list(text: str) -> set[int]:
    """Read the kernel's ``0-3,8`` notation."""
    cores: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


def gpu_attribute(device: int, name: str) -> str | None:
    """One of the GPU's files in sysfs, such as ``numa_node``; None where it is hidden."""
    try:
        return (PCI_DEVICES / get_driver().pci_address(device) / name).read_text().strip()
    except (OSError, CudaError):
        return None


def cores_near(device: int | None) -> set[int]:
    """The allowed cores on the GPU's NUMA node, or all allowed cores if there are none such."""
    allowed = os.sched_getaffinity(0)
    listed = None if device is None else gpu_attribute(device, "local_cpulist")
    return allowed & parse_cpu_list(listed or "") or allowed


def bind(rank: int, devices: Sequence[int | None]) -> int:
    """Keep this process on its GPU's NUMA node, and return its share of that node's cores.

    `devices` holds the GPU of every worker on the host, by rank.
    """
    global _bound_share
    places = [cores_near(device) for device in devices]
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), places[rank])
    share = len(places[rank]) // places.count(places[rank])
    if (quota := cgroups.cpu_quota()) is not None:
        share = min(share, quota // len(devices))
    _bound_share = max(1, share)
    return _bound_share


def local_workers() -> int:
    """How many workers the host has, as torchrun and its kin tell it."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(told)) if told.isdecimal() else 1


@functools.cache
def _process_share() -> int:
    cores = len(os.sched_getaffinity(0))
    cores = min(cores, cgroups.cpu_quota() or cores)
    return max(1, cores // local_workers())


os.register_at_fork(after_in_child=_process_share.cache_clear)


def core_share() -> int:
    """How many threads this process may keep busy."""
    share = _bound_share or _process_share()
    loader = get_worker_info()
    return max(1, share // loader.num_workers) if loader else share


def threads(most: int | None) -> int:
    """The core share, within a user's limit."""
    return core_share() if most is None else min(core_share(), most)
