"""Shared segments, pins and GPU budgets. It knows nothing of rows. Only `use_rmm` is public."""

from featstore.memory.rmm_pool import use_rmm

__all__ = ["use_rmm"]
