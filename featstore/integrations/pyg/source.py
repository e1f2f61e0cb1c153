"""The store behind PyG data objects. Loaders over the same tensors share it, and so one budget."""

import itertools
import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from featstore.graph import checks, types
from featstore.graph.graph import Graph
from featstore.store.feature_store import FeatureStore
from featstore.tensor import inputs, wrapper_tensors

_CHUNK = 1 << 22
_NARROWED_FROM = 1 << 23  # rows


def _place(value: Any) -> tuple[Any, ...]:
    """Equal for tensors that read the same bytes alike."""
    if not wrapper_tensors.has_address(value):
        return (id(value),)
    signs = value.is_neg(), value.is_conj()
    return value.data_ptr(), value.device, value.shape, value.stride(), value.dtype, signs


def _version(value: Any) -> int | None:
    """It changes when torch writes to the value. None: there is no telling."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


def _edges_of(data: Any) -> dict[Any, Any]:
    return {own._key: own["edge_index"] for own in data.edge_stores if "edge_index" in own}


def _state(edges: Mapping[Any, Any]) -> frozenset[Any]:
    return frozenset((kind, _place(own), _version(own)) for kind, own in edges.items())


class Column:
    """A tensor as a table of the store, which it is for as long as this is kept."""

    def __init__(self, store: FeatureStore, name: str, value: inputs.Data) -> None:
        names = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        self.key = next(key for key in names if key not in store)
        self._value, self._seen = value, _version(value)
        table = inputs.wrap(stored := _narrowed(value))
        self.wide = None if stored is value else torch.int64  # what its rows are to be cast to
        self._copied = stored is not value or inputs.obstacle(value) is not None
        table.label = repr(self.key)
        self._view = store._put(self.key, table)
        weakref.finalize(self, store._open().pop, self.key, None).atexit = False

    def catch_up(self) -> bool:
        """Tell caches of writes. Return False if this is a copy, which may be out of date."""
        if (version := _version(self._value)) is None or version != self._seen:
            if self._copied:
                return False
            self._seen = version
            self._view.invalidate()
        return True


def _narrowed(value: inputs.Data) -> inputs.Data:
    """PyG reads a label for every node of a batch. Narrow ones fit on the GPU whole."""
    labels = value.dtype == torch.int64 and math.prod(value.shape[1:]) == 1
    if isinstance(value, torch.Tensor) and labels and len(value) >= _NARROWED_FROM:
        low, high = map(int, value.aminmax())
        for dtype in (torch.uint8, torch.int16):
            if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max:
                return value.to(dtype, memory_format=torch.contiguous_format)
    return value


class Source:
    def __init__(self, edges: Mapping[Any, Any], nodes: Mapping[Any, int]) -> None:
        self.store, self._edges = FeatureStore(), edges  # which keep their addresses taken
        self._state = _state(edges)
        self.graph = self.store.graph = _graph(edges, nodes)
        self._columns: weakref.WeakValueDictionary[Any, Column] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, data: Any) -> "Source":
        if not isinstance(data, Data | HeteroData):
            raise TypeError(
                f"data must be a Data or a HeteroData, not {type(data).__name__}. For a featstore "
                "store, use featstore.NeighborLoader and batch.to_pyg()."
            )
        edges = _edges_of(data)
        if not edges or any("adj_t" in own or "adj" in own for own in data.edge_stores):
            raise NotImplementedError("data must have its edges as `edge_index`, and no `adj_t`")
        nodes = {own._key: own.num_nodes for own in data.node_stores}
        if unknown := [kind for kind, count in nodes.items() if count is None]:
            raise ValueError(f"the number of nodes{types.of(unknown[0])} is unknown; set num_nodes")
        key = frozenset(nodes.items()), _state(edges)
        source = _sources[key] = _sources.get(key) or cls(edges, nodes)
        return source

    def check_edges(self, data: Any) -> None:
        """New edge attributes would go with the wrong edges. Moving the data changes nothing."""
        for kind, now in _edges_of(data).items():
            if not _state({kind: now}) <= self._state:
                before = self._edges.get(kind)
                intact = before is not None and _state({kind: before}) <= self._state
                if not (intact and np.array_equal(checks.on_host(now), checks.on_host(before))):
                    raise ValueError(f"edge_index{types.of(kind)} has changed; make a new loader")

    def column(self, name: str, value: inputs.Data) -> Column:
        column = self._columns.get(_place(value))
        if column is None or not column.catch_up():
            column = self._columns[_place(value)] = Column(self.store, name, value)
        return column


_sources: weakref.WeakValueDictionary[Any, Source] = weakref.WeakValueDictionary()


def _graph(edges: Mapping[Any, Any], nodes: Mapping[Any, int]) -> Graph:
    """Edges that are sorted by destination need no array of edge ids."""
    lists = {kind: checks.pairs(own, f"edge_index{types.of(kind)}") for kind, own in edges.items()}
    counts = {kind: nodes.get(types.ends(kind)[1], 0) for kind in lists}
    if not all(_ascends(own[1], counts[kind]) for kind, own in lists.items()):
        return Graph.from_edge_index(types.outward(lists), types.outward(nodes))
    offsets = {kind: _offsets(own[1], counts[kind]) for kind, own in lists.items()}
    sources = {kind: own[0] for kind, own in lists.items()}
    return Graph.from_csc(types.outward(offsets), types.outward(sources), types.outward(nodes))


def _ascends(ids: checks.Array, count: int) -> bool:
    parts = (ids[start : start + _CHUNK + 1] for start in range(0, len(ids), _CHUNK))
    inside = not len(ids) or 0 <= int(ids[0]) <= int(ids[-1]) < count <= np.iinfo(ids.dtype).max
    return inside and not any((part[1:] < part[:-1]).any() for part in parts)


def _offsets(ascending: checks.Array, count: int) -> checks.Array:
    return ascending.searchsorted(np.arange(count + 1, dtype=ascending.dtype))
