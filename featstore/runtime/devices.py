"""Which GPUs there are, answered without starting CUDA."""

import torch

from featstore.runtime import forks
from featstore.runtime.driver import get_driver

DeviceLike = torch.device | str | int

CPU = torch.device("cpu")

_chosen: int | None = None


def gpu_count() -> int:
    # Unlike `is_available`, this asks NVML, and so leaves the process able to fork.
    return torch.cuda.device_count()


def parse(device: DeviceLike) -> torch.device:
    """The CPU or an existing GPU. ``"cuda"`` keeps its open index."""
    if not isinstance(device, torch.device | str | int):
        hint = "; to cast rows, use u.gather(ids, dtype=...)" * isinstance(device, torch.dtype)
        raise TypeError(f"a device is a torch.device, a name or an index, not {device!r}{hint}")
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type == "cpu":
        return CPU
    if parsed.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA GPU, not '{parsed}'")
    count = gpu_count()
    if (parsed.index or 0) >= count:
        raise ValueError(
            f"device '{parsed}' is not there: this process sees {count} GPU{'s' * (count != 1)}. "
            "Pass device=None to use what there is, or run `featstore doctor`."
        )
    return parsed


def current() -> torch.device:
    """The current GPU, or the CPU where there is none."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", _chosen or 0) if gpu_count() else CPU


def chosen() -> int | None:
    """The GPU that `launch` gave this worker."""
    return _chosen


def choose(index: int, start_torch: bool) -> None:
    global _chosen
    _chosen = index
    if start_torch:
        torch.cuda.set_device(index)
    else:
        get_driver().make_current(index)


def require_cuda() -> None:
    """Start CUDA in torch, or say why this process cannot."""
    if not torch.cuda.is_initialized():
        refuse_bad_fork()
        torch.cuda.init()


def refuse_bad_fork() -> None:
    if forks.cuda_is_lost():
        raise RuntimeError(
            "this process was forked after CUDA had started, so it cannot use the GPU. Start it "
            "with the 'spawn' method, as featstore.launch does, or read on the CPU: u[cpu_ids]."
        )
