"""A GPU for machines without one: a `Backend` that runs the CPU twins, on streams that can be late.

Its memory is host memory, so its tensors are CPU tensors. A late stream runs nothing until someone
waits for it, which is the worst that a real one may do. Freed memory is zeroed in the order of the
stream that allocated it, as an allocator would reuse it. So a missing wait, or a buffer that is
dropped too soon, gives wrong rows here every time.

Everything that it makes belongs to its context, under the rules of simulated_driver.py. As with a
real `Backend`, a method enters that context by itself, and a native call enters its `Queue`'s.
"""

import collections
import contextlib
import ctypes
import math
import threading
import weakref
from types import SimpleNamespace

import torch

from featstore.kernels import backend
from featstore.kernels.backend import Backend, Queue
from featstore.kernels.gather import GatherCall
from featstore.kernels.steps import StepCall
from featstore.memory import pins, queued
from featstore.runtime import devices, driver, gpu_memory, placement
from tests.simulated_driver import SimulatedDriver

_QUARANTINED = 32  # freed blocks that stay mapped, for late work to meet
_running = threading.RLock()


class Stream:
    def __init__(self, late, handle):
        self.late, self.handle = late, handle
        self.work = collections.deque()

    def submit(self, action):
        self.work.append(action)
        if not self.late:
            self.synchronize()

    def synchronize(self, until=None):
        with _running:
            while self.work and not (until and until.passed):
                self.work.popleft()()


class Event:
    def __init__(self, stream):
        self.stream, self.passed = stream, False
        stream.submit(lambda: setattr(self, "passed", True))

    def query(self):
        return self.passed

    def synchronize(self):
        self.stream.synchronize(until=self)


class SimulatedGpu(Backend):
    """Its default stream is prompt. Every new stream is late, unless `late` is cleared first."""

    is_gpu = True

    def __init__(self, index, driver, total=2 << 30):
        super().__init__(torch.device("cuda", index))
        self.total, self.late, self._driver = total, True, driver
        self.calls = collections.Counter()  # of native functions
        self.empty, self.stream_handle = self._empty, lambda: self.current_stream().handle
        self._default, self._thread = Stream(False, driver.new_handle(index)), threading.local()
        self._streams = {self._default.handle: self._default}
        self._allocations, self._pinned = {}, {}  # sizes by address
        self._modules, self._kernels = {}, {}
        self._freed = collections.deque(maxlen=_QUARANTINED)

    @property
    def used(self):
        return sum(self._allocations.copy().values())

    @property
    def context(self):
        return self._driver.context(self.device.index)

    def as_current(self):
        return self._driver.pushed(self.context)

    def make_current(self):
        self._driver.make_current(self.device.index)

    def has_address(self, address):
        return any(0 <= address - at < nbytes for at, nbytes in self._allocations.copy().items())

    def has_pinned(self, address):
        return any(0 <= address - at < nbytes for at, nbytes in self._pinned.copy().items())

    def _empty(self, shape, dtype):
        self._driver.primary(self.device.index)
        shape = (shape,) if isinstance(shape, int) else shape
        nbytes = math.prod(shape) * dtype.itemsize
        if self.used + nbytes > self.total:
            raise RuntimeError("the simulated GPU is out of memory")
        if not nbytes:
            return torch.empty(shape, dtype=dtype)
        block = torch.empty(nbytes + 256, dtype=torch.uint8)
        address = block.data_ptr() + -block.data_ptr() % 256
        ctypes.memset(address, 0xA5, min(nbytes, 1 << 20))
        owner = (ctypes.c_char * nbytes).from_address(address)
        self._allocations[address] = nbytes
        weakref.finalize(owner, self._free, self.current_stream(), block, address).atexit = False
        storage = torch.frombuffer(owner, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape)

    def _free(self, stream, block, address):
        nbytes = self._allocations.pop(address)

        def reuse():
            ctypes.memset(address, 0, nbytes)
            self._freed.append(block)

        stream.work.append(reuse)

    def pinned(self, count, dtype):
        tensor = torch.empty(count, dtype=dtype)
        self._pinned[tensor.data_ptr()] = tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._pinned.pop, tensor.data_ptr(), None)
        return tensor

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._allocations

    def upload(self, tensor, non_blocking=False):
        if self.holds(tensor):
            return tensor
        copy = self.empty(tuple(tensor.shape), dtype=tensor.dtype)
        if tensor.untyped_storage().data_ptr() not in self._pinned:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        target, nbytes = copy.data_ptr(), copy.nbytes
        self.current_stream().submit(lambda: ctypes.memmove(target, tensor.data_ptr(), nbytes))
        if not non_blocking:
            self.current_stream().synchronize()
        return copy

    def download(self, tensor):
        if not self.holds(tensor):
            return tensor
        self.current_stream().synchronize()
        return tensor.clone()

    def current_stream(self):
        return getattr(self._thread, "stream", self._default)

    def on_default_stream(self):
        return self.current_stream() is self._default

    def new_stream(self):
        with self.as_current():
            stream = Stream(self.late, self._driver.new_handle(self.device.index))
        self._streams[stream.handle] = stream
        return stream

    @contextlib.contextmanager
    def use(self, stream):
        with self.as_current():
            self._driver.check_handle(stream.handle)
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def record(self, stream):
        with self.as_current():  # in which the event is made
            self._driver.check_handle(stream.handle)
        return Event(stream)

    def wait_for(self, event):
        self.current_stream().submit(event.synchronize)

    def synchronize(self):
        for stream in list(self._streams.values()):
            stream.synchronize()

    def module(self, source):
        if source not in self._modules:
            self._modules[source] = self._driver.load(self.device.index, source.encode())
        return self._modules[source]

    def kernel(self, source, name, macros=()):
        if (source, name) not in self._kernels:
            module = self.module(source)
            self._kernels[source, name] = self._driver.function(self.device.index, module, name)
        return self._kernels[source, name]

    def _stream_for(self, function, queue, arguments):
        """Check a call's arguments as the driver and the GPU would. No pointer is followed."""
        self.calls[function] += 1
        with self._driver.pushed(queue.context):
            for handle in filter(None, (queue.stream, queue.module)):
                self._driver.check_handle(handle)
            for argument in arguments if len(self._driver.gpus) > 1 else ():
                for word in _words(argument):
                    self._driver.check_word(word)
            if function == "fs_run_gather":
                call = GatherCall.from_buffer_copy(arguments[0])
                if not (call.window.rows or call.cache.rows):  # which may hold every row
                    self._driver.check_reachable(call.table)
            if function == "fs_step":
                self._driver.check_reachable(StepCall.from_buffer_copy(arguments[0]).args.weights)
        return self._streams[queue.stream]

    def call(self, function, queue, *arguments):
        self._stream_for(function, queue, arguments).synchronize()
        return 1 if function == "fs_create_ring" else _on_cpu(function, arguments)

    def launch(self, function, queue, *arguments):
        self._stream_for(function, queue, arguments).submit(lambda: _on_cpu(function, arguments))
        return 0


def _words(argument):
    if not isinstance(argument, bytes):
        return {argument}
    return set(memoryview(argument[: len(argument) // 8 * 8]).cast("q"))


def _on_cpu(function, arguments):
    return backend.CPU.call(function, Queue(context=0, module=0, stream=0, threads=1), *arguments)


def _choice_of_gpu(simulated):
    """The little of torch that `placement` asks. A thread without a context counts as on GPU 0."""
    cuda = SimpleNamespace(
        is_initialized=lambda: bool(simulated.in_use),
        current_device=lambda: simulated.current_device() or 0,
        set_device=simulated.make_current,
    )
    contexts = SimpleNamespace(_cuda_hasPrimaryContext=simulated.in_use.__contains__)
    return SimpleNamespace(cuda=cuda, _C=contexts)


def install(monkeypatch, count=1):
    """Make this process see so many simulated GPUs, until the patches are undone."""
    simulated = SimulatedDriver()
    gpus = simulated.gpus = [SimulatedGpu(index, simulated) for index in range(count)]
    for gpu in gpus:
        monkeypatch.setitem(backend.backends, gpu.device, gpu)
    monkeypatch.setattr(driver, "_driver", simulated)
    monkeypatch.setattr(queued, "noted", {})
    monkeypatch.setattr(pins, "registry", pins.Registry(lambda: simulated))
    monkeypatch.setattr(placement, "torch", _choice_of_gpu(simulated))
    monkeypatch.setattr(placement, "_decided", placement._Decisions())
    monkeypatch.setattr(devices, "gpu_count", lambda: count)
    monkeypatch.setattr(devices, "require_cuda", lambda: None)
    monkeypatch.setattr(gpu_memory, "pool", lambda at: gpu_memory.Pool(*[gpus[at].used] * 2))
    monkeypatch.setattr(gpu_memory, "driver_memory", simulated.memory)
    return simulated
