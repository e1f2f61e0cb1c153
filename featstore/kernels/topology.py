"""The graph builders of csrc/topology.cpp. Ids are int32 or int64 arrays, with any stride."""

import struct
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from featstore.kernels.native import library

Array = npt.NDArray[Any]


class Survey(NamedTuple):
    lowest: int  # or 0, if that is lower
    highest_source: int  # -1 without edges
    highest_target: int
    loops: int


def _pack(*fields: int) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)


def _ids(array: Array | None) -> tuple[int, int]:
    return (0, 0) if array is None else (array.ctypes.data, array.itemsize)


def _edges(sources: Array, targets: Array, threads: int) -> tuple[int, ...]:
    ends = (*_ids(sources), sources.strides[0], *_ids(targets), targets.strides[0])
    return *ends, len(sources), max(1, threads)


def survey(sources: Array, targets: Array, threads: int) -> Survey:
    found = np.empty(4, np.int64)
    library().fs_survey_edges(_pack(*_edges(sources, targets, threads)), found.ctypes.data)
    return Survey(*found.tolist())


def build(
    sources: Array, targets: Array, both_ways: bool, out: tuple[Array, ...], threads: int
) -> None:
    """Fill a zeroed indptr, the indices and the edge ids from valid endpoints.

    The last of `out` is scratch: 16 bits for each of the indices.
    """
    indptr, indices, edge_ids, low = out
    arrays = indptr.ctypes.data, *_ids(indices), *_ids(edge_ids), low.ctypes.data
    packed = _pack(*_edges(sources, targets, threads), both_ways, len(indptr) - 1, *arrays)
    if not library().fs_build_csc(packed):
        raise MemoryError(f"there is too little memory to sort {len(indices):,} edges")


def weigh(
    indptr: Array, edge_ids: Array | None, weights: Array, out: tuple[Array, Array], threads: int
) -> None:
    """Fill the running sums, and the zeroed counts of edges above zero, from contiguous floats."""
    graph = len(indptr) - 1, indptr.ctypes.data, *_ids(edge_ids)
    targets = (array.ctypes.data for array in out)
    library().fs_weigh_edges(_pack(*graph, *_ids(weights), max(1, threads), *targets))
