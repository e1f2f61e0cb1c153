"""What a forked child may do: it inherits neither CUDA nor torch's OpenMP threads."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


def cuda_is_lost() -> bool:
    """Whether this process was forked from one that had started CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def abandon(inherited: object) -> None:
    """Keep an object alive for good, so that no finaliser of its makes a CUDA call in a child."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


@contextlib.contextmanager
def torch_ops() -> Iterator[None]:
    """Guard torch's CPU operations, which hang in a child forked after threaded use."""
    threads = torch.get_num_threads()
    if not _forked or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
