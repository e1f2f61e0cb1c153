"""GPU memory that the workers of a host lend each other, by CUDA's virtual memory calls.

A share travels as a descriptor, and the driver counts its users. So it outlives an owner that is
killed, and no kernel can read it after it is freed.
"""

import contextlib
import os
import weakref
from collections.abc import Sequence
from typing import Any

from featstore.memory.descriptor import Descriptor
from featstore.runtime.driver import CudaError, bindings, get_driver


def _properties(device: int) -> Any:
    cuda = bindings("driver")
    wanted = cuda.CUmemAllocationProp()
    wanted.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.requestedHandleTypes = _as_descriptor()
    wanted.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    wanted.location.id = device
    return wanted


def _as_descriptor() -> Any:
    return bindings("driver").CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def granule(device: int) -> int:
    """What the size of a share must be a multiple of."""
    least = bindings("driver").CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    asked = "cuMemGetAllocationGranularity"
    return int(get_driver().call_on(device, asked, _properties(device), least))


def create(device: int, nbytes: int) -> Descriptor:
    driver = get_driver()
    handle = driver.call_on(device, "cuMemCreate", nbytes, _properties(device), 0)
    try:
        fd = int(
            driver.call_on(device, "cuMemExportToShareableHandle", handle, _as_descriptor(), 0)
        )
    finally:
        driver.call_on(device, "cuMemRelease", handle)
    return Descriptor(fd)


class Joined:
    """Shares side by side at `address`, for one GPU. Keep this until its kernels have run."""

    def __init__(self, device: int, shares: Sequence[tuple[Descriptor, int]]) -> None:
        """Each share comes with its size. Raise `CudaError` if the GPU cannot reach one."""
        driver, cuda = get_driver(), bindings("driver")
        total = sum(nbytes for _, nbytes in shares)
        self.address = start = int(driver.call_on(device, "cuMemAddressReserve", total, 0, 0, 0))
        undo = [("cuMemAddressFree", start, total)]
        weakref.finalize(self, _undo, os.getpid(), device, undo).atexit = False
        access = cuda.CUmemAccessDesc()
        access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = device
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for share, nbytes in shares:
            asked = "cuMemImportFromShareableHandle"
            handle = driver.call_on(device, asked, share.fd, _as_descriptor())
            try:
                driver.call_on(device, "cuMemMap", start, nbytes, 0, handle, 0)
            finally:
                driver.call_on(device, "cuMemRelease", handle)
            undo.append(("cuMemUnmap", start, nbytes))
            driver.call_on(device, "cuMemSetAccess", start, nbytes, [access], 1)
            start += nbytes


def _undo(pid: int, device: int, calls: list[tuple[str, int, int]]) -> None:
    for call in reversed(calls) if pid == os.getpid() else ():
        with contextlib.suppress(CudaError):  # in a context that is already dead
            get_driver().call_on(device, *call)
