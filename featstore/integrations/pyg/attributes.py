"""Cuts the attributes of a PyG data object down to a batch's nodes and edges."""

import copy
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.loader.utils import index_select

from featstore.graph import as_pyg
from featstore.graph.batch import Batch
from featstore.integrations.pyg.source import Column, Source
from featstore.loading.reads import EDGES, NODES, Read
from featstore.runtime.messages import warn
from featstore.tensor import wrapper_tensors


class _Attribute(NamedTuple):
    name: str
    read: Read
    column: Column | None  # None: it is indexed where it lies
    value: Any
    dim: int


def _by_row(data: Any) -> Iterator[tuple[str, Any, str]]:
    """The role, storage and name of each attribute that has a row for each node or edge."""
    for storage in data.node_stores:
        yield from ((NODES, storage, name) for name in storage if storage.is_node_attr(name))
    for storage in data.edge_stores:
        names = [name for name in storage if name != "edge_index"] * ("edge_index" in storage)
        yield from ((EDGES, storage, name) for name in names if storage.is_edge_attr(name))


def _is_table(value: Any, dim: int) -> bool:
    if isinstance(value, np.ndarray):
        return dim % value.ndim == 0 and value.dtype.kind in "biufc"
    plain = wrapper_tensors.has_address(value)
    return plain and value.is_cpu and not value.requires_grad and dim % value.ndim == 0


class Attributes:
    """Those that the data has now."""

    def __init__(self, data: Any, source: Source, edge_ids: bool, replaced: Container[Any]) -> None:
        """`replaced` has the type and name of those that the loader sets by itself."""
        self._data, self._attributes = copy.copy(data), []
        for index, (role, storage, name) in enumerate(_by_row(data)):
            kind, value = storage._key, storage[name]
            if (role == EDGES and not edge_ids) or (kind, name) in replaced:
                del as_pyg.part(self._data, kind)[name]
                continue
            dim, column = data.__cat_dim__(name, value, storage), None
            if _is_table(value, dim):
                owner = () if kind is None else [kind] if isinstance(kind, str) else kind
                column = source.column(".".join([*owner, name]), value)
            read = Read(role, kind, column.key if column else name, str(index))
            self._attributes.append(_Attribute(name, read, column, value, dim))
        self.reads = [own.read for own in self._attributes if own.column]

    def tell_of_slow_ones(self, told: set[str]) -> None:
        for name, _, column, value, _ in self._attributes:
            if not column and not getattr(value, "is_cuda", False) and name not in told:
                told.add(name)
                warn(
                    f"{name!r} is indexed on the CPU for each batch, which is slower. Only dense "
                    "tensors and arrays that have a row for each id and need no gradient are "
                    "fetched ahead."
                )

    def select(self, batch: Batch) -> Any:
        as_pyg.describe(batch, own := as_pyg.Fields(out := copy.copy(self._data)))
        for fields in own.values():
            if "n_id" in fields and ("num_nodes" in fields or "x" not in fields):
                fields["num_nodes"] = fields["n_id"].shape[0]
        for name, read, column, value, dim in self._attributes:
            rows = batch[read.name] if column else _index(value, read.ids(batch), dim)
            own[read.kind][name] = rows.to(column.wide) if column and column.wide else rows
        return out


def _index(value: Any, ids: Any, dim: int) -> Any:
    if isinstance(value, list | tuple):
        return [value[row] for row in ids.tolist()]
    if isinstance(value, np.ndarray):
        rows = value.take(ids.cpu().numpy(), dim)
        return torch.from_numpy(rows).to(ids.device) if rows.dtype.kind in "biufc" else rows
    if not isinstance(value, torch.Tensor):
        return index_select(value, ids.to(value.device), dim).to(ids.device)
    sparse = value.layout not in (torch.strided, torch.sparse_coo)
    rows = (value.to_sparse_coo() if sparse else value).index_select(dim, ids.to(value.device))
    return (rows.to_sparse(layout=value.layout) if sparse else rows).to(ids.device)
