"""One edge type's arrays in shared memory, and how they are made."""

from typing import Any, NamedTuple

import numpy as np
import torch

from featstore.graph import checks, types
from featstore.graph.checks import Array
from featstore.kernels import passes, topology
from featstore.runtime import devices, placement
from featstore.tensor.table import Allocate, Table

_CHUNK = 1 << 22
_IDS = (torch.int32, torch.int64)


class Csc(NamedTuple):
    """Node v's incoming edges have the places from ``indptr[v]`` up to ``indptr[v + 1]``."""

    indptr: Table
    indices: Table  # each place's source
    edge_ids: Table | None  # each place's position in the user's list; None: the place itself
    id_count: int  # the length of that list


class Weights(NamedTuple):
    """What csrc/draw.h needs to draw by weight."""

    sums: Table
    eligible: Table


def array(table: Table) -> Array:
    """A table of integers, in place."""
    return table.raw(table.open()).view(f"i{table.dtype.itemsize}")


def _allocate(
    length: int,
    dtype: torch.dtype,
    name: str,
    kind: types.EdgeType,
    allocate: Allocate = Table.allocate,
) -> Table:
    return allocate((length,), dtype, f"the graph's {name}{types.of(kind)}", None)


def are_offsets(offsets: Array, end: int) -> bool:
    """Whether they rise from 0 to `end`."""
    parts = (offsets[start : start + _CHUNK + 1] for start in range(0, len(offsets), _CHUNK))
    rising = not any((part[1:] < part[:-1]).any() for part in parts)
    return bool(rising and offsets[0] == 0 and offsets[-1] == end)


def schema(array: Any) -> dict[str, Any]:
    """Of a `Csc` as a dict, where an array has this one."""
    return {"indptr": array, "indices": array, "edge_ids": (None, array), "id_count": int}


def is_list(table: Table, dtypes: tuple[torch.dtype, ...], length: int | None) -> bool:
    """Whether it is a plain list of such a type, as `array` takes it to be."""
    fits = table.dtype in dtypes and table.storage is None and len(table.shape) == 1
    return fits and length in (None, table.shape[0])


def require(table: Table, dtypes: tuple[torch.dtype, ...], length: int | None = None) -> None:
    if not is_list(table, dtypes, length):
        raise ValueError(f"{table.label} cannot be {table.dtype} of shape {table.shape}")


def check_shapes(csc: Csc, target_nodes: int) -> None:
    require(csc.indptr, (torch.int64,), target_nodes + 1)
    require(csc.indices, _IDS)
    places = least = csc.indices.shape[0]
    if csc.edge_ids is not None:
        require(csc.edge_ids, _IDS, places)
        least = (places + 1) // 2  # an edge and its reverse share an id
    if not least <= csc.id_count <= places:
        raise ValueError(f"{csc.indices.label} are {places:,}, for {csc.id_count:,} edge ids")


def damaged(table: Table) -> ValueError:
    return ValueError(f"{table.label} are damaged; for a store, `featstore verify` tells more")


def find_damage(csc: Csc, source_nodes: int) -> Table | None:
    """An array that would lead a sampler out of bounds."""
    if not are_offsets(array(csc.indptr), csc.indices.shape[0]):
        return csc.indptr
    for table, limit in ((csc.indices, source_nodes), (csc.edge_ids, csc.id_count)):
        if table is not None:
            found = topology.survey(array(table), array(table), placement.core_share())
            if found.lowest < 0 or found.highest_source >= limit:
                return table
    return None


def from_edges(
    edges: Array,
    nodes: tuple[int, int],
    kind: types.EdgeType,
    mirrored: int | None,
    allocate: Allocate,
) -> Csc:
    """Sort valid edges by target. Unless `mirrored` is None, add the reverses of so many."""
    count = edges.shape[1]
    places = count + (mirrored or 0)
    indptr = _allocate(nodes[1] + 1, torch.int64, "offsets", kind, allocate)
    indices = _allocate(places, passes.id_type(nodes[0]), "sources", kind, allocate)
    edge_ids = _allocate(places, passes.id_type(count), "edge ids", kind, allocate)
    out = (
        array(indptr),
        array(indices),
        array(edge_ids),
        array(_allocate(places, torch.int16, "scratch", kind, allocate)),
    )
    topology.build(edges[0], edges[1], mirrored is not None, out, placement.core_share())
    return Csc(indptr, indices, edge_ids, count)


def check_offsets(indptr: Array, indices: Array, kind: types.EdgeType) -> None:
    name = f"indptr{types.of(kind)}"
    if indptr.ndim != 1 or indices.ndim != 1 or not len(indptr):
        raise ValueError(
            f"{name} and its indices must be one-dimensional, with at least one offset, and have "
            f"shapes {indptr.shape} and {indices.shape}"
        )
    if indptr[0] != 0 or indptr[-1] != len(indices):
        raise ValueError(
            f"{name} must run from 0 to the number of indices, {len(indices):,}, and runs from "
            f"{indptr[0]:,} to {indptr[-1]:,}"
        )
    if (falls := indptr[1:] < indptr[:-1]).any():
        at = int(falls.argmax()) + 1
        raise ValueError(f"{name} falls from {indptr[at - 1]} to {indptr[at]} at position {at}")


def from_arrays(indptr: Array, indices: Array, source_nodes: int, kind: types.EdgeType) -> Csc:
    """Copy valid arrays."""
    runner, tables = passes.Runner(devices.CPU, placement.core_share()), []
    for name, values, dtype in (
        ("offsets", indptr, torch.int64),
        ("sources", indices, passes.id_type(source_nodes)),
    ):
        tables.append(_allocate(len(values), dtype, name, kind))
        values = np.ascontiguousarray(values)
        source, to = ((each.ctypes.data, each.itemsize) for each in (values, array(tables[-1])))
        runner.run("Copy", len(values), source=source, to=to, add=0)
    return Csc(tables[0], tables[1], None, len(indices))


def weigh(csc: Csc, given: object, kind: types.EdgeType) -> Weights:
    """Prepare weights, which are given by edge id."""
    values, name = checks.on_host(given), f"weights{types.of(kind)}"
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, not {values.dtype}")
    if values.shape not in ((csc.id_count,), (csc.id_count, 1)):
        raise ValueError(
            f"{name} must have one number for each of the {csc.id_count:,} edges, and have shape "
            f"{values.shape}"
        )
    dtype = np.float64 if values.itemsize >= 8 else np.float32
    values = np.require(values.reshape(-1), dtype, ("C", "A"))
    if len(values) and not (values.min() >= 0 and np.isfinite(values.max())):
        at = int((~np.isfinite(values) | (values < 0)).argmax())
        raise ValueError(f"{name} must be finite and not negative, and edge {at} has {values[at]}")
    weights = Weights(
        _allocate(csc.indices.shape[0], torch.int64, "weights", kind),
        _allocate(csc.indptr.shape[0] - 1, torch.int64, "counts of weights", kind),
    )
    edge_ids = None if csc.edge_ids is None else array(csc.edge_ids)
    out = array(weights.sums), array(weights.eligible)
    topology.weigh(array(csc.indptr), edge_ids, values, out, placement.core_share())
    return weights
