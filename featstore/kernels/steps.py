"""Calls an optimiser's step of csrc/steps.h, on either processor."""

import struct
from typing import NamedTuple

import torch

from featstore.kernels import cuda
from featstore.kernels.native import library
from featstore.runtime.driver import get_driver

_BLOCKS, _THREADS = 3, 1024  # as for a gather, more would scatter the addresses in flight
_pack = struct.Struct("6q5f4x").pack


class Numbers(NamedTuple):
    """`StepArgs` in csrc/steps.h."""

    rate: float
    epsilon: float = 0
    first_share: float = 0
    second_share: float = 0
    scale: float = 1


class Target(NamedTuple):
    """Addresses, and the rule: the number of moments in a row of the state."""

    weights: int
    state: int
    rule: int


def run(
    target: Target,
    rows: torch.Tensor,
    gradients: torch.Tensor,
    numbers: Numbers,
    threads: int,
) -> None:
    """Step distinct int64 rows by their float32 gradients. On a GPU this only queues the kernel."""
    rule, (count, width) = target.rule, gradients.shape
    where = target.weights, target.state, rows.data_ptr(), gradients.data_ptr()
    packed = _pack(*where, count, width, *numbers)
    if gradients.is_cpu:
        library().fs_step(packed, rule, max(1, threads))
        return
    device = gradients.device.index
    lanes = 1 if width % 4 or any(address % 16 for address in (*where[:2], where[3])) else 4
    kernel = cuda.function(device, "steps.cu", "step", (("FS_RULE", rule), ("FS_LANES", lanes)))
    blocks = min(_BLOCKS * 4 // lanes, -(-count * width // lanes // _THREADS))
    get_driver().launch(device, kernel, blocks, _THREADS, cuda.current_stream(device), packed)
