"""`UnifiedTensor`, the one table type."""

import copy
import dataclasses
from multiprocessing import reduction
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import torch

from featstore.kernels import cpu
from featstore.kernels.dtypes import check_cast
from featstore.kernels.rows import BadId
from featstore.runtime import devices, forks, placement
from featstore.tensor import binding, gather, inputs, keys, scatter
from featstore.tensor.binding import Binding
from featstore.tensor.faults import FaultSlot
from featstore.tensor.route import PIN_REMEDY
from featstore.tensor.stats import Stats
from featstore.tensor.table import Table

_NOT_A_TENSOR = (
    "a UnifiedTensor is not a tensor: use u[:] for a copy of its rows, or u.host for a CPU tensor "
    "over the same bytes"
)


def check_threads(threads: object) -> int | None:
    if threads is not None and (isinstance(threads, bool) or not isinstance(threads, int)):
        raise TypeError(f"cpu_threads must be an int or None, not {threads!r}")
    if threads is not None and threads < 0:
        raise ValueError(f"cpu_threads must be 0 or more, not {threads}")
    return threads


class UnifiedTensor:
    """A table in host memory, whose rows a GPU reads in place.

    Args:
        input: A CPU tensor or NumPy array of rank 1 or more. Contiguous input is pinned where it
            lies, at the first GPU read; other input is copied, with a warning. Given a
            `UnifiedTensor`, this is another view of its bytes.
        device: Where `gather` puts rows. None means the current GPU at first use, or the CPU where
            there is none.
        cpu_threads: The most threads that a call may use. None means this worker's share of the
            cores. With 0, GPU reads use the kernel alone, and CPU reads the calling thread.

    Example:
        >>> u = UnifiedTensor(torch.arange(6).view(3, 2))
        >>> u[[2, 0]].tolist()
        [[4, 5], [0, 1]]
    """

    def __init__(
        self,
        input: "inputs.Data | UnifiedTensor",
        device: devices.DeviceLike | None = None,
        *,
        cpu_threads: int | None = None,
    ) -> None:
        bound, threads = Binding.to(device), check_threads(cpu_threads)
        table = input._open() if isinstance(input, UnifiedTensor) else inputs.wrap(input)
        self._start(table, bound, threads)

    def _start(self, table: Table, bound: Binding, threads: int | None) -> None:
        self._table = table
        self._binding = bound
        self._cpu_threads = threads
        self._later: FaultSlot | None = None
        self._paths: dict[str, int] = {}
        self._stats = Stats(paths=self._paths)

    @classmethod
    def _of(cls, table: Table, bound: Binding, threads: int | None) -> "UnifiedTensor":
        view = cls.__new__(cls)
        view._start(table, bound, threads)
        return view

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._table.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._table.dtype

    @property
    def ndim(self) -> int:
        return len(self._table.shape)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    @property
    def device(self) -> torch.device:
        """Where `gather` puts rows. Asking does not start CUDA."""
        return self._binding.device or devices.current()

    @property
    def cpu_threads(self) -> int | None:
        """The most threads that a call may use; None for this worker's share. It can be set."""
        return self._cpu_threads

    @cpu_threads.setter
    def cpu_threads(self, threads: int | None) -> None:
        self._cpu_threads = check_threads(threads)

    def __len__(self) -> int:
        return self._table.shape[0]

    def __repr__(self) -> str:
        shape = self._table.shape
        return f"UnifiedTensor(shape={shape}, dtype={self.dtype}, device='{self.device}')"

    def __getitem__(self, key: Any) -> torch.Tensor:
        """A copy of ``input[key]``, on the key's device."""
        table = self._open()
        if keys.is_plain(key):
            return self._gather(key, key.device, table.dtype, None, False)
        rows, rest, device = keys.select(table, key)
        if rows is None:
            return self._index_host(rest).to(device)
        if isinstance(rows, range) and rows.step == 1:
            return self._copy_range(rows)
        ids = keys.expand(rows)
        found = self._gather(ids, device, table.dtype, None, False)
        if not rest:
            return found
        with forks.torch_ops():
            return found[(slice(None),) * ids.ndim + rest].contiguous()

    def gather(
        self,
        ids: Any,
        *,
        out: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> torch.Tensor:
        """The rows ``input[ids]``, on `device`, wherever the ids are.

        Args:
            ids: Integers of any shape, or a mask over the rows.
            out: A contiguous tensor on `device` to fill and return.
            dtype: The type to cast to as the rows are read. It defaults to that of `out`, and then
                to the table's.
            non_blocking: Queue the kernel on the current stream and return. A bad id on the GPU
                then gives a zero row, and the view's first call after the kernel has run raises.

        Example:
            >>> u = UnifiedTensor(torch.ones(100, 8))
            >>> u.gather([3, -1], dtype=torch.float16).shape
            torch.Size([2, 8])
        """
        table = self._open()
        ids = keys.as_ids(table, ids)
        if out is not None and not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a torch tensor, not {type(out).__name__}")
        if dtype is None:
            dtype = table.dtype if out is None else out.dtype
        if dtype is not table.dtype:
            check_cast(table.dtype, dtype)
        device = self._bind()
        if out is not None:
            _check_out(table, ids, out, dtype, device)
        return self._gather(ids, device, dtype, out, non_blocking)

    def __setitem__(self, key: Any, rows: Any) -> None:
        """Write rows from the CPU or a GPU. Of repeated ids, the last wins."""
        table = self._open()
        values = rows[:] if isinstance(rows, UnifiedTensor) else rows
        scatter.write(table, keys.select(table, key), values, self._threads())

    def to(self, device: devices.DeviceLike | None) -> "UnifiedTensor":
        """Another view of the same bytes, which gathers to `device`."""
        return UnifiedTensor(self, device, cpu_threads=self._cpu_threads)

    def stats(self) -> Stats:
        """What this view has read so far. Replays of a CUDA graph are not counted."""
        self._raise_reported()
        return dataclasses.replace(self._stats, paths=dict(self._paths))

    @property
    def host(self) -> torch.Tensor:
        """A CPU tensor over the stored bytes. It keeps them alive."""
        table = self._open()
        region = table.require_writable("a write through .host would crash the process")
        with region.guard:
            region.refresh()
            region.settle(to_write=True)
            return table.tensor(region)

    def as_cuda(self) -> torch.Tensor:
        """A CUDA tensor over the stored bytes, which stay in host memory. It keeps them alive."""
        table, device = self._open(), self._bind()
        region = table.require_writable("a write through .as_cuda() would crash the process")
        if device.type != "cuda":
            raise RuntimeError("as_cuda() needs a view on a GPU, and this one is on the CPU")
        devices.require_cuda()
        if not table.nbytes:
            return torch.empty(table.shape, dtype=table.dtype, device=device)
        with region.guard:
            region.refresh()
            if cause := region.pin(device.index):
                raise RuntimeError(f"{table.label} cannot be pinned: {cause}. {PIN_REMEDY}")
            raw = region.cuda_tensor(device.index, table.offset, table.nbytes)
        return raw.view(table.dtype).view(table.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        table = self._open()
        name = str(table.dtype).removeprefix("torch.")
        if not hasattr(np, name):  # bfloat16 and its kin, which float32 holds exactly
            if copy is False:
                raise ValueError(f"NumPy has no {name}, so this table cannot be shown in place")
            with forks.torch_ops():
                return np.asarray(self[:].float().numpy(), dtype)
        region = table.open()
        with region.guard:
            array = table.raw(region).view(name).reshape(table.shape)
            region.settle(to_write=True)
            if copy is False and dtype is not None and np.dtype(dtype) != array.dtype:
                raise ValueError(f"a {name} table cannot be shown as {dtype} without a copy")
            return array.astype(dtype or name, copy=bool(copy))

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def __iter__(self) -> NoReturn:
        # torch would otherwise read a short view in ``y[u]`` as a tuple of indices.
        raise TypeError(_NOT_A_TENSOR)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._open(), self._binding.for_pickle(), self._cpu_threads)

    def __copy__(self) -> "UnifiedTensor":
        return self._of(self._open(), self._binding, self._cpu_threads)

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnifiedTensor":
        return self._of(copy.deepcopy(self._open(), memo), self._binding, self._cpu_threads)

    def _open(self) -> Table:
        self._raise_reported()
        self._table.open()
        return self._table

    def _raise_reported(self) -> None:
        if self._later is not None:
            try:
                self._later.check()
            except BadId as bad:
                error = self._table.out_of_range(bad.value, bad.position)
                raise IndexError(f"{error}; an earlier non-blocking gather gave zeros") from None

    def _bind(self) -> torch.device:
        device = self._binding.device
        if device is None:
            device = devices.current()
            self._binding = Binding(device)
        return device

    def _threads(self) -> int:
        share = placement.core_share()
        return share if self._cpu_threads is None else min(share, self._cpu_threads)

    def _count(self, path: str, rows: int, nbytes: int) -> None:
        self._stats.rows += rows
        self._stats.host_bytes += nbytes
        self._stats.path = path
        self._paths[path] = self._paths.get(path, 0) + rows

    def _gather(
        self,
        ids: torch.Tensor,
        device: torch.device,
        dtype: torch.dtype,
        out: torch.Tensor | None,
        non_blocking: bool,
    ) -> torch.Tensor:
        table, fresh, on_cpu = self._table, out is None, device == devices.CPU
        if not on_cpu:
            devices.require_cuda()
            if self._binding.device is None and device == devices.current():
                self._bind()
        if out is None:
            out = torch.empty((*ids.shape, *table.shape[1:]), dtype=dtype, device=device)
        if on_cpu:
            path = gather.to_cpu(table, ids.cpu(), out, self._threads(), fresh)
        else:
            if non_blocking and self._later is None:
                self._later = FaultSlot()
            later = self._later if non_blocking else None
            path = gather.to_gpu(table, ids, out, self._threads(), later)
        count = ids.numel()
        self._count(path, count, count * table.row_bytes)
        return out

    def _copy_range(self, rows: range) -> torch.Tensor:
        table, region = self._table, self._table.open()
        out = torch.empty((len(rows), *table.shape[1:]), dtype=table.dtype, device=devices.CPU)
        with region.guard:
            start = table.rows(region).address + rows.start * table.row_bytes
            region.settle()
            cpu.copy(out.data_ptr(), start, out.nbytes, self._threads(), fresh=True)
        self._count(gather.CPU, len(rows), out.nbytes)
        return out

    def _index_host(self, key: tuple[Any, ...]) -> torch.Tensor:
        table, region = self._table, self._table.open()
        with region.guard, forks.torch_ops():
            region.refresh()
            region.settle()
            found = table.tensor(region)[key].clone(memory_format=torch.contiguous_format)
        self._count(gather.CPU, 0, found.nbytes)
        return found


def _check_out(
    table: Table, ids: torch.Tensor, out: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> None:
    for name, actual, needed in (
        ("shape", tuple(out.shape), (*ids.shape, *table.shape[1:])),
        ("dtype", out.dtype, dtype),
        ("device", out.device, device),
    ):
        if actual != needed:
            raise ValueError(f"out has {name} {actual}, and the result has {name} {needed}")
    if out.requires_grad or not out.is_contiguous() or out.is_conj() or out.is_neg():
        raise ValueError("out must be a plain contiguous tensor that does not require grad")
    region = table.open()
    with region.guard:
        address = table.rows(region).address
    start, end = out.data_ptr(), out.data_ptr() + out.nbytes
    for name, other, size in (
        (table.label, address, table.nbytes),
        ("ids", ids.data_ptr(), ids.nbytes),
    ):
        if max(start, other) < min(end, other + size):
            raise ValueError(f"out shares memory with {name}")


def _load(table: Table, device: tuple[str | None, bool], threads: int | None) -> UnifiedTensor:
    """Stored pickles name this function: keep its place and its arguments."""
    return UnifiedTensor._of(table, binding.restore([device])[0], threads)


def _by_handle(view: UnifiedTensor) -> tuple[Any, ...]:
    return _load, (view._open(), view._binding.for_handle(), view._cpu_threads)


reduction.register(UnifiedTensor, _by_handle)
