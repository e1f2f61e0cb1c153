"""The seam at the device: the memory, streams and native calls of the CPU or of one GPU.

Caches, windows and loaders reach a device only through its `Backend`. So the same code runs on a
GPU, on the CPU, and on the simulated GPU of tests/simulated_gpu.py.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from featstore.kernels import cuda
from featstore.kernels.native import library
from featstore.kernels.structs import Handle, Struct
from featstore.runtime import devices, gpu_memory
from featstore.runtime.driver import get_driver


class Queue(Struct):
    """Where a native call does its work: on a GPU's stream, or without a context on CPU threads."""

    header = "driver.h"
    context: Handle
    module: Handle  # passes.cu, if the call runs passes
    stream: Handle
    threads: int


class Event(Protocol):
    """A point in a stream's work."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Stream(Protocol):
    """An ordered queue of work on a device."""

    def synchronize(self) -> None: ...


class _Finished:
    """The CPU's stream and event. Its work is done when the call returns."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


_FINISHED = _Finished()


class Backend:
    """The CPU, and the interface that a GPU's backend overrides.

    Attributes:
        device: The device, as users name it.
        is_gpu: Whether work is queued on streams, and host memory must be pinned for it.
        empty: Allocates as `torch.empty` does, for the current stream.
        stream_handle: Gives the driver's handle of the current stream.
    """

    is_gpu = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # These two run for every batch, so they are not Python functions.
        self.empty: Callable[..., torch.Tensor] = functools.partial(torch.empty, device=device)
        self.stream_handle: Callable[[], Handle] = int

    @functools.cached_property
    def context(self) -> Handle:
        return 0

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the device can read and write in place."""
        return torch.empty(count, dtype=dtype, device=devices.CPU)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def upload(self, tensor: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        """The tensor on this device. It is copied only if it lies elsewhere."""
        return tensor.to(self.device, non_blocking=non_blocking)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on the host, as the current stream's work leaves it."""
        return tensor.cpu()

    def largest_block(self, limit: int) -> int:
        """To within a half, the most bytes up to `limit` that can be allocated now."""
        while limit:
            try:
                return self.empty(limit, dtype=torch.uint8).nbytes
            except (RuntimeError, MemoryError) as error:
                if not gpu_memory.is_exhaustion(error):
                    raise
            limit //= 2
        return 0

    def release_idle_memory(self) -> None:
        """Give back to the driver what the allocator holds and no tensor uses."""

    def make_current(self) -> None:
        """Make this the calling thread's device."""

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        """As `make_current`, for a block."""
        return contextlib.nullcontext()

    def current_stream(self) -> Stream:
        return _FINISHED

    def on_default_stream(self) -> bool:
        return not self.stream_handle()

    def new_stream(self) -> Stream:
        """A stream whose work goes before that of the model's streams."""
        return _FINISHED

    def use(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        """Make a stream the current one, for a block."""
        return contextlib.nullcontext()

    def record(self, stream: Stream) -> Event:
        """An event after the stream's work so far. Waiting for it takes no core."""
        return _FINISHED

    def wait_for(self, event: Event) -> None:
        """Hold the current stream's later work back until the event. The host goes on."""

    def synchronize(self) -> None:
        """Wait for the work of all streams."""

    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded as a CUDA graph."""
        return False

    def module(self, source: str) -> Handle:
        """A file of csrc/, compiled and loaded. It raises `CudaError` if that fails."""
        return 0

    def kernel(self, source: str, name: str, macros: cuda.Macros = ()) -> Handle:
        """One kernel of such a file."""
        return 0

    def queue(self, threads: int, module: Handle = 0) -> Queue:
        """The current stream, or on the CPU so many threads."""
        stream = self.stream_handle()
        return Queue(context=self.context, module=module, stream=stream, threads=threads or 1)

    def call(self, function: str, queue: Queue, *arguments: bytes | int) -> int:
        """Call the native library with `queue` as the first argument. The call may wait."""
        result: int = getattr(library(), function)(bytes(queue), *arguments)
        if result < 0:
            get_driver().checked(function, result)
        return result

    # For a function that only queues work and has no result, which a simulated GPU may run late.
    launch = call


class CudaBackend(Backend):
    """One GPU, through torch's allocator and streams. Making it does not start CUDA."""

    is_gpu = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._index = device.index
        # `torch.cuda.current_stream` builds an object, which takes longer than a launch.
        self.stream_handle = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)

    @functools.cached_property
    def context(self) -> Handle:
        return get_driver().context(self.device.index)

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=devices.CPU, pin_memory=True)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.get_device() == self._index

    def release_idle_memory(self) -> None:
        with self.as_current():
            torch.cuda.empty_cache()

    def make_current(self) -> None:
        torch.cuda.set_device(self.device)

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.device)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.device, priority=-1)

    @contextlib.contextmanager
    def use(self, stream: Stream) -> Iterator[None]:
        assert isinstance(stream, torch.cuda.Stream)
        # By itself, leaving a stream makes a context on the GPU that the thread was on before.
        with self.as_current(), torch.cuda.stream(stream):
            yield

    def record(self, stream: Stream) -> Event:
        assert isinstance(stream, torch.cuda.Stream)
        event = torch.cuda.Event(blocking=True)
        event.record(stream)
        return event

    def wait_for(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        torch.cuda.current_stream(self.device).wait_event(event)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def module(self, source: str) -> Handle:
        return int(cuda.module(self.device.index, source, ()))

    def kernel(self, source: str, name: str, macros: cuda.Macros = ()) -> Handle:
        return int(cuda.function(self.device.index, source, name, macros))


CPU = Backend(devices.CPU)

# By device. A test puts a simulated GPU here.
backends: dict[torch.device, Backend] = {devices.CPU: CPU}


def backend_of(device: torch.device) -> Backend:
    """The backend of the CPU, or of a GPU with an index."""
    return backends.get(device) or backends.setdefault(device, CudaBackend(device))
