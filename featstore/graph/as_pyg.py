"""A batch as PyG's `Data` or `HeteroData`."""

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from featstore.graph import types

if TYPE_CHECKING:
    from featstore.graph.batch import Batch


def data(batch: "Batch") -> Any:
    try:
        module = importlib.import_module("torch_geometric.data")
    except ImportError as error:
        raise ImportError(f"to_pyg() needs PyG: pip install torch-geometric ({error})") from error
    out = module.HeteroData() if isinstance(batch.node_ids, dict) else module.Data()
    for kind, ids in types.inward(batch.node_ids).items():
        part(out, kind)["num_nodes"] = len(ids)
    for kind, name, value in (*structure(batch), *_rows(batch), *_targets(batch)):
        part(out, kind)[name] = value
    return out


def part(data: Any, kind: types.NodeType | types.EdgeType) -> Any:
    """The storage of a type's attributes."""
    return data._store if kind is None else data[kind]


def by_hop(totals: list[Any], kind: Any) -> list[int]:
    """What each hop has added."""
    own = totals if kind is None else [total[kind] for total in totals]
    return [after - before for before, after in zip([0, *own], own, strict=False)]


def structure(batch: "Batch") -> Iterator[tuple[Any, str, Any]]:
    """The type, name and value of each attribute that tells what was sampled."""
    for kind, ids in types.inward(batch.node_ids).items():
        yield kind, "n_id", ids
        if batch._nodes_by_hop:
            yield kind, "num_sampled_nodes", by_hop(batch._nodes_by_hop, kind)
    for kind, edges in _each(batch.edge_index):
        yield kind, "edge_index", edges
        if batch._nodes_by_hop:
            yield kind, "num_sampled_edges", by_hop(batch._edges_by_hop, kind)
    for name, field in (("e_id", batch.edge_ids), ("input_id", batch.input_ids)):
        for kind, ids in _each(field):
            yield kind, name, ids
    if batch.pairs is None:
        given = dict(_each(batch.input_ids))
        for kind, count in _each(batch.num_seeds):
            if count or kind is None or kind in given:
                yield kind, "batch_size", count


def _each(field: Any) -> Any:
    return () if field is None else types.inward(field).items()


def _rows(batch: "Batch") -> Iterator[tuple[Any, str, Any]]:
    named = set()
    for key, rows in batch._rows.items():
        kind, name = (None, key) if isinstance(key, str) else key
        usual = "edge_attr" if isinstance(kind, tuple) or key in batch._edge_keys else "x"
        if (kind, usual) not in named and (usual if kind is None else (kind, usual)) not in batch:
            name = usual
        named.add((kind, usual))
        yield kind, name, rows


def _targets(batch: "Batch") -> Iterator[tuple[Any, str, Any]]:
    for kind, pairs in _each(batch.pairs):
        yield kind, "edge_label_index", pairs
    for kind, labels in _each(batch.labels):
        yield kind, "y" if batch.pairs is None else "edge_label", labels
