"""Calls an optimiser's step of csrc/steps.h, on either processor."""

from typing import NamedTuple

import torch

from featstore.kernels.backend import CPU, Backend
from featstore.kernels.structs import Address, Handle, Struct, zero

_THREADS = 1024  # in a block


class Numbers(NamedTuple):
    """The settings of one step. A share is 1 - beta, and `scale` is that of the gradients."""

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


class StepArgs(Struct):
    """What the kernel and its twin are given."""

    header = "steps.h"
    weights: Address
    state: Address
    rows: Address
    gradients: Address
    count: int
    width: int
    rate: float
    epsilon: float
    first_share: float
    second_share: float
    scale: float


class StepCall(Struct):
    """One step, and how it is launched on a GPU."""

    header = "steps.h"
    args: StepArgs
    rule: int
    kernel: Handle = zero()
    blocks: int = zero()
    block_threads: int = zero()


def run(
    target: Target,
    rows: torch.Tensor,
    gradients: torch.Tensor,
    numbers: Numbers,
    threads: int,
    backend: Backend = CPU,
    blocks: int = 1,
) -> None:
    """Step distinct int64 rows by their float32 gradients. On a GPU this only queues the kernel.

    Rows that cannot be read 16 bytes at a time take four times the `blocks`.
    """
    count, width = gradients.shape
    args = StepArgs(
        weights=target.weights,
        state=target.state,
        rows=rows.data_ptr(),
        gradients=gradients.data_ptr(),
        count=count,
        width=width,
        **numbers._asdict(),
    )
    call = StepCall(args=args, rule=target.rule)
    if backend.is_gpu:
        addresses = target.weights, target.state, gradients.data_ptr()
        lanes = 1 if width % 4 or any(address % 16 for address in addresses) else 4
        macros = ("FS_RULE", target.rule), ("FS_LANES", lanes)
        call.kernel, call.block_threads = backend.kernel("steps.cu", "step", macros), _THREADS
        call.blocks = min(blocks * 4 // lanes, -(-count * width // lanes // _THREADS))
    backend.launch("fs_step", backend.queue(threads), bytes(call))
