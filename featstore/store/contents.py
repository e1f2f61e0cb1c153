"""Between a store's parts and a manifest that has tables where its arrays stand."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from featstore.columns import transforms
from featstore.columns.transforms import Transforms
from featstore.graph import id_map, types
from featstore.graph.csc import Csc
from featstore.graph.graph import Graph
from featstore.graph.raw_ids import STRING
from featstore.store.manifest import Manifest, key_of, type_of
from featstore.tensor.table import Table

_IDS = (torch.int32, torch.int64)


class Extras(NamedTuple):
    """What a store has beside its tables."""

    graph: Graph | None = None
    ids: Any = None
    transforms: Transforms | None = None
    class_names: Any = None
    recipe: dict[str, Any] | None = None  # the options of its import, for `like`


def parts_of(key: Any) -> tuple[Any, str]:
    """The type and the name in a table's key."""
    return (None, key) if isinstance(key, str) else key


def describe(tables: Mapping[Any, Table], extras: Extras) -> Manifest:
    graph = extras.graph
    return {
        "tables": [
            {"type": kind, "name": name, "array": table}
            for (kind, name), table in zip(map(parts_of, tables), tables.values(), strict=True)
        ],
        "graph": graph
        and {
            "nodes": [{"type": kind, "count": count} for kind, count in graph._nodes.items()],
            "edges": [
                {"type": kind, "reverse_of": graph._forward.get(kind), **own._asdict()}
                for kind, own in graph._edges.items()
            ],
        },
        "ids": [{"type": kind, **own._state()} for kind, own in _by_type(extras.ids).items()],
        "class_names": [
            {"type": kind, "names": list(own)} for kind, own in _by_type(extras.class_names).items()
        ],
        "transforms": extras.transforms and extras.transforms._state(),
        "import": extras.recipe,
    }


def _by_type(value: Any) -> dict[Any, Any]:
    return {} if value is None else types.inward(value)


def build(manifest: Manifest) -> tuple[dict[Any, Table], Extras]:
    """Raise `ValueError` for parts that do not fit together."""
    tables = {key_of(entry): entry["array"] for entry in manifest["tables"]}
    if len(tables) != len(manifest["tables"]):
        raise ValueError("it has a table twice")
    fitted = manifest["transforms"]
    for entry in [*manifest["ids"], *(own["ids"] for own in (fitted["groups"] if fitted else ()))]:
        _check_id_map(entry)
    ids = {e["type"]: id_map._load(e["kind"], e["values"], e["offsets"]) for e in manifest["ids"]}
    names = {entry["type"]: entry["names"] for entry in manifest["class_names"]}
    return tables, Extras(
        manifest["graph"] and _graph(manifest["graph"]),
        types.outward(ids) if ids else None,
        fitted and transforms._load(fitted),
        types.outward(names) if names else None,
        manifest["import"],
    )


def _require(table: Table, dtypes: tuple[torch.dtype, ...], length: int | None = None) -> None:
    if table.dtype not in dtypes or len(table.shape) != 1 or length not in (None, table.shape[0]):
        raise ValueError(f"{table.label} cannot be {table.dtype} of shape {table.shape}")


def _check_id_map(entry: dict[str, Any]) -> None:
    strings, offsets = entry["kind"] == STRING, entry["offsets"]
    _require(entry["values"], (torch.uint8 if strings else torch.int64,))
    if strings != (offsets is not None):
        raise ValueError("an id map has offsets if it has strings, and only then")
    if strings:
        _require(offsets, (torch.int64,), max(1, offsets.shape[0]))


def _graph(entry: dict[str, Any]) -> Graph:
    nodes = {own["type"]: own["count"] for own in entry["nodes"]}
    edges = {type_of(own): Csc(*(own[name] for name in Csc._fields)) for own in entry["edges"]}
    forward = {type_of(e): type_of(e, "reverse_of") for e in entry["edges"] if e["reverse_of"]}
    ends = {end for kind in edges for end in types.ends(kind)}
    mixed = None in nodes and (len(nodes) > 1 or len(edges) > 1)
    if not edges or mixed or ends - nodes.keys() or set(forward.values()) - edges.keys():
        raise ValueError("the graph's node types and edge types do not match")
    for kind, own in edges.items():
        _require(own.indptr, (torch.int64,), nodes[types.ends(kind)[1]] + 1)
        _require(own.indices, _IDS)
        if own.edge_ids is not None:
            _require(own.edge_ids, _IDS, own.indices.shape[0])
        elif own.id_count != own.indices.shape[0]:
            raise ValueError(f"{own.indices.label} do not have id_count elements")
    graph = Graph._of(nodes, edges, forward)
    graph._checked = False
    return graph
