"""Proposes how a GPU gather could run, from the sizes and a short measurement of the table.

Scattered rows of a large table are limited by address translation, not by the link. Ordering the
ids lets neighbours share a translation, and repeats one read. CPU threads help where that still
leaves the link idle. Where plans are close, the host decides between them: see runtime/trials.py.
"""

import math
import time
from typing import NamedTuple

import numpy as np
import torch

from featstore.kernels.backend import Backend
from featstore.kernels.gather import ONE_PASS, GatherKernel, Plan
from featstore.kernels.rows import Rows

# More blocks scatter the addresses in flight, and slow other GPU work. But where translation keeps
# up, the whole GPU fills the link's last few percent.
_BLOCKS = 16
_SHARED_BLOCKS = 8, 32  # beside CPU threads
_LEAST_BUCKETS, _MOST_BUCKETS = 1 << 12, 1 << 18
_IDS_IN_BUCKET = 8
_MANY_REPEATS = 0.02  # of the ids
PLAIN = Plan(_BLOCKS)

_LINE = 128  # bytes in one request over the link
_TRANSLATED = 64 << 10  # bytes that one translation covers
_ORDERED_COST = 0.75  # of a translation in address order, relative to one at random
_ORDER_FROM = 200e-6  # seconds that ordering must save to repay its launches
_SHARE_FROM = 300e-6  # and from which waking threads does
_SHARE_RATIO = 1.15
_HOPELESS_RATIO = 2  # a plan that is expected to be so much slower than another is not tried
_SMALL_TABLE = 64 << 20
_SMALL_BATCH = 4096
_PROBE_LINES = 1 << 15


class Costs(NamedTuple):
    """Seconds for the kernel to read one 128-byte line of a table."""

    in_sequence: float
    at_random: float


def is_small(rows: Rows, length: int) -> bool:
    """Whether the plain kernel is the best choice on any machine."""
    return length < _SMALL_BATCH or rows.length * rows.row_bytes < _SMALL_TABLE


def assume(rows: Rows) -> Costs:
    """An H100's costs, for a call that may not wait for a measurement."""
    missed = max(0.0, 1 - (768 << 20) / (rows.length * rows.row_bytes))
    return Costs(2.5e-9, max(2.5e-9, 33e-9 * missed))


def measure(backend: Backend, rows: Rows) -> Costs:
    """Time the kernel on this very memory. It takes a few milliseconds."""
    start = -(-rows.address // _LINE) * _LINE
    count = (rows.address + rows.length * rows.row_bytes - start) // _LINE
    lines = Rows(start, count, _LINE, torch.int64)
    longest = 4 * _PROBE_LINES
    # Casting to bool keeps the output small.
    out = backend.empty(longest * _LINE // 8, dtype=torch.bool)
    kernel = GatherKernel(backend, lines, torch.bool, out.data_ptr())
    generator = np.random.default_rng(0)  # torch's own would disturb the user's random state

    def best_of_three(length: int, scattered: bool) -> float:
        seconds = []
        for _ in range(3):
            drawn = generator.integers(count, size=length) if scattered else np.arange(length)
            ids = backend.upload(torch.from_numpy(drawn))
            call = kernel.call(lines, ids, out.data_ptr())
            call.wait = True
            begun = time.perf_counter()
            kernel.run(call, PLAIN)
            seconds.append(time.perf_counter() - begun)
        return min(seconds)

    fixed = best_of_three(1, False)
    return Costs(
        max(1e-6, best_of_three(longest, False) - fixed) / longest,
        max(1e-6, best_of_three(_PROBE_LINES, True) - fixed) / _PROBE_LINES,
    )


def propose(
    costs: Costs, rows: Rows, length: int, threads: int, whole_gpu: bool
) -> tuple[Plan, ...]:
    """The plans that may be fastest. Those that take less of the GPU and the CPU come first."""
    # The link carries whole lines. Staged rows are packed, and so waste none.
    byte_seconds = costs.in_sequence / _LINE
    straddled = _LINE - math.gcd(rows.address, rows.row_bytes, _LINE)
    row_seconds = (rows.row_bytes + straddled) * byte_seconds
    repeats = length - _distinct(length, rows.length)
    lost_to_translation = length * (costs.at_random - costs.in_sequence)
    if lost_to_translation + repeats * row_seconds < _ORDER_FROM:
        return (PLAIN,)
    spans = _distinct(length, rows.length * rows.row_bytes / _TRANSLATED)
    translating, crossing = spans * costs.at_random * _ORDERED_COST, length * row_seconds
    buckets = _buckets(rows, length, repeats)
    ordered = [Plan(_BLOCKS, buckets)]
    if whole_gpu and translating < crossing * _SHARE_RATIO:
        ordered.append(Plan(ONE_PASS, buckets))
    if lost_to_translation < _ORDER_FROM:  # then order pays only if the ids do repeat
        return PLAIN, *ordered
    alone, packed = max(translating, crossing), length * rows.row_bytes * byte_seconds
    if not threads or alone <= max(packed * _SHARE_RATIO, packed + _SHARE_FROM):
        return tuple(ordered)
    shared = [Plan(blocks, buckets, threads) for blocks in _SHARED_BLOCKS]
    return tuple(shared if alone > packed * _HOPELESS_RATIO else ordered + shared)


def _distinct(draws: int, choices: float) -> float:
    """How many of the choices so many uniform draws are expected to meet."""
    return choices * -math.expm1(-draws / choices)


def _buckets(rows: Rows, length: int, repeats: float) -> int:
    """A power of two, so that batches of about one size share their plans."""
    wanted = length // _IDS_IN_BUCKET
    if repeats > length * _MANY_REPEATS:
        # A warp reads a repeated row once, and holds fewer rows the wider they are.
        wanted *= min(max(rows.row_bytes // _LINE, 1), 4)
    return min(max(1 << (wanted - 1).bit_length(), _LEAST_BUCKETS), _MOST_BUCKETS)


def widen(plans: tuple[Plan, ...], rows: Rows, dtype: torch.dtype) -> tuple[Plan, ...]:
    """Rows that grow fourfold as they are decoded need more blocks to keep pace with the link."""
    if dtype.itemsize < 4 * rows.dtype.itemsize:
        return plans
    return tuple(plan._replace(blocks=2 * plan.blocks) for plan in plans)
