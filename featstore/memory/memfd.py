"""Files that live in memory. This calls libc, as conda's Python lacks ``os.memfd_create``."""

import ctypes
import fcntl
import os

from featstore.memory.descriptor import Descriptor

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> Descriptor:
    """A new empty file that only this user can open."""
    file = Descriptor.open(_libc.memfd_create, name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if file.fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot create shared memory: {os.strerror(code)}; see `ulimit -n`")
    os.fchmod(file.fd, 0o600)
    return file


def fix_size(fd: int, nbytes: int) -> None:
    """Set the size for good, so that no process can cut the file short under another's mapping."""
    os.ftruncate(fd, nbytes)
    fcntl.fcntl(fd, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
