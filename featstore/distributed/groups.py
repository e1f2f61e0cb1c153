"""Process groups for featstore's own exchanges."""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from featstore.runtime import forks, tasks

_for_cpu: tuple[Any, Any] | None = None  # a default group, and the gloo group beside it


def spare(group: Any) -> Any:
    """Keep a gloo group from ever being freed.

    In torch 2.3 its destructor holds the GIL while it joins threads that may need the GIL to drop
    their last tensor, and so can hang just after a collective.
    """
    forks.abandon(group)
    return group


def let_threads_finish() -> None:
    """Before exit: a gloo thread that asks for the GIL as Python shuts down aborts the process."""
    for _ in range(100):
        time.sleep(0.01)
        if sum(task.running for task in tasks.find("self/task/*")) <= 1:  # this thread alone
            return


def for_cpu() -> Any:
    """A group of all ranks that needs no GPU. The first call for a default group is collective.

    Over NCCL an exchange would start CUDA, on GPU 0 if the rank has not chosen its own yet.
    """
    global _for_cpu
    world = dist.group.WORLD
    atexit.unregister(let_threads_finish)
    atexit.register(let_threads_finish)
    if "gloo" in dist.get_backend():
        return world
    if _for_cpu is None or _for_cpu[0]() is not world:
        _for_cpu = weakref.ref(world), spare(dist.new_group(backend="gloo"))
    return _for_cpu[1]


def from_all(own: object) -> list[Any]:
    """What each rank passes, by rank."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own, for_cpu())
    return gathered


def is_alone(action: str) -> bool:
    """Whether this process has no group, and needs none."""
    if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError(f"{action} needs torch.distributed.init_process_group() first")
    return not dist.is_initialized()


@contextlib.contextmanager
def together(action: str, collective: bool = True) -> Iterator[None]:
    """An error on one rank is raised on all, or the others would wait for it."""
    if not collective:
        yield
        return
    try:
        yield
    except Exception as error:
        from_all(f"{error}")
        raise
    for rank, problem in enumerate(from_all(None)):
        if problem is not None:
            raise RuntimeError(f"{action} failed on rank {rank}: {problem}")
