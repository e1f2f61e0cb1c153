"""Process groups for featstore's own exchanges."""

import atexit
import contextlib
import datetime
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from featstore.runtime import forks, tasks

_PATIENCE = datetime.timedelta(days=7)  # a rank that dies ends the wait by closing its sockets
# By timeout: a default group, and a gloo group beside it.
_beside: dict[datetime.timedelta | None, tuple[Any, Any]] = {}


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
    atexit.unregister(let_threads_finish)
    atexit.register(let_threads_finish)
    return dist.group.WORLD if "gloo" in dist.get_backend() else _gloo(None)


def _gloo(timeout: datetime.timedelta | None) -> Any:
    world = dist.group.WORLD
    if timeout not in _beside or _beside[timeout][0]() is not world:
        _beside[timeout] = (
            weakref.ref(world),
            spare(dist.new_group(backend="gloo", timeout=timeout)),
        )
    return _beside[timeout][1]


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


@contextlib.contextmanager
def patiently(action: str) -> Iterator[None]:
    """As `together`, for work on some ranks that may outlast the default group's timeout."""
    group = _gloo(_PATIENCE)
    with together(action):
        try:
            yield
        finally:
            dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
