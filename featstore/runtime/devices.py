"""Which GPUs there are, answered without starting CUDA."""

import torch

from featstore.runtime import forks

DeviceLike = torch.device | str | int

CPU = torch.device("cpu")


def gpu_count() -> int:
    # Unlike `is_available`, this asks NVML, and so leaves the process able to fork.
    return torch.cuda.device_count()


def parse(device: DeviceLike) -> torch.device:
    """The CPU or an existing GPU. ``"cuda"`` keeps its open index."""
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
    return torch.device("cuda", 0) if gpu_count() else CPU


def require_cuda() -> None:
    """Start CUDA in torch, or say why this process cannot."""
    if torch.cuda.is_initialized():
        return
    if forks.cuda_is_lost():
        raise RuntimeError(
            "this process was forked after CUDA had started, so it cannot use the GPU. Start it "
            "with the 'spawn' method, as featstore.launch does, or read on the CPU: u[cpu_ids]."
        )
    torch.cuda.init()
