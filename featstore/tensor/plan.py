"""Chooses how a GPU gather runs."""

from typing import NamedTuple

from featstore.kernels.rows import Rows


class Plan(NamedTuple):
    blocks: int
    buckets: int = 0  # 0: take the ids as they come
    threads: int = 0


def choose(rows: Rows, length: int, threads: int) -> Plan:
    if length < 20000 or rows.length * rows.row_bytes < 1 << 30:
        return Plan(16)
    return Plan(16, 1 << 15, threads)
