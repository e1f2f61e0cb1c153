"""`Graph`: who points at whom, held once in shared host memory."""

from collections.abc import Mapping
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from featstore.graph import checks, csc, schemas, types
from featstore.graph.csc import Csc
from featstore.graph.types import EdgeType, NodeType
from featstore.kernels import topology
from featstore.runtime import placement
from featstore.tensor.table import Allocate, Table


class Graph:
    """A directed graph, plain or typed, stored by destination. It cannot be changed.

    Make one with `from_edge_index` or `from_csc`. Through multiprocessing it goes as a handle;
    `pickle` and `copy.deepcopy` take its values.

    Example:
        >>> graph = Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]), undirected=True)
        >>> graph.num_nodes, graph.num_edges, graph.in_degrees().tolist()
        (3, 4, [1, 1, 2])
    """

    _nodes: dict[NodeType, int]
    _edges: dict[EdgeType, Csc]
    _forward: dict[EdgeType, EdgeType]  # for each type that `undirected` added, the one it mirrors
    _checked = True  # arrays from a file or a pickle are not, until they are first used

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a Graph with Graph.from_edge_index or Graph.from_csc")

    @classmethod
    def from_edge_index(
        cls, edge_index: Any, num_nodes: Any = None, undirected: bool = False
    ) -> "Graph":
        """Build a graph from a list of edges. An edge's id is its position in the list.

        Args:
            edge_index: Integers of shape ``(2, E)``, sources then destinations; or a dict of those
                by ``(source_type, relation, destination_type)``.
            num_nodes: The count, or a dict by node type. By default, one more than the highest id.
            undirected: Add each edge's reverse, self-loops aside, under the forward edge's id.
                Between two node types the reverses form ``(dst, "rev_" + relation, src)``.
        """
        return cls._build(edge_index, num_nodes, undirected, Table.allocate)

    @classmethod
    def _build(
        cls, edge_index: Any, num_nodes: Any, undirected: bool, allocate: Allocate
    ) -> "Graph":
        lists = {
            kind: checks.pairs(edges, f"edge_index{types.of(kind)}")
            for kind, edges in _by_edge_type(edge_index, "edge_index").items()
        }
        threads = placement.core_share()
        surveys = {kind: topology.survey(own[0], own[1], threads) for kind, own in lists.items()}
        seen: dict[NodeType, int] = {}
        for kind, found in surveys.items():
            for end, highest in zip(types.ends(kind), found[1:3], strict=True):
                seen[end] = max(seen.get(end, 0), highest + 1)
        nodes = seen | _given_counts(num_nodes, None in lists)
        forward: dict[EdgeType, EdgeType] = {}
        for kind, found in surveys.items():
            ends = types.ends(kind)
            if found.lowest < 0 or any(found[1 + side] >= nodes[ends[side]] for side in (0, 1)):
                for noun, ids, end in zip(
                    ("source", "destination"), lists[kind], ends, strict=True
                ):
                    checks.in_range(ids, nodes[end], noun, end, types.of(kind))
            if undirected and kind is not None and ends[0] != ends[1]:
                if (added := types.reverse(kind)) in lists:
                    raise ValueError(f"undirected=True would add {added!r}, which is given too")
                forward[added] = kind
        built = {}
        for kind in [*lists, *forward]:
            source, target = types.ends(kind)
            edges = lists[forward[kind]][::-1] if kind in forward else lists[kind]
            both_ways = undirected and source == target
            mirrored = edges.shape[1] - surveys[kind].loops if both_ways else None
            built[kind] = csc.from_edges(
                edges, (nodes[source], nodes[target]), kind, mirrored, allocate
            )
        return cls._of(nodes, built, forward)

    @classmethod
    def from_csc(cls, indptr: Any, indices: Any, num_nodes: Any = None) -> "Graph":
        """Copy a graph that is already sorted by destination. An edge's id is its place in it.

        Args:
            indptr: Offsets, so that ``indices[indptr[v]:indptr[v + 1]]`` are the sources of node
                v's incoming edges; or a dict of those by edge type.
            indices: The sources, likewise.
            num_nodes: A dict of counts, for node types that are no edge type's destination. By
                default, one more than the highest id.
        """
        offsets, sources = (
            {
                kind: checks.integers(values, f"{name}{types.of(kind)}")
                for kind, values in _by_edge_type(given, name).items()
            }
            for name, given in (("indptr", indptr), ("indices", indices))
        )
        if offsets.keys() != sources.keys():
            raise ValueError(f"indptr has the types {list(offsets)}, and indices {list(sources)}")
        fixed = _given_counts(num_nodes, None in offsets)
        seen: dict[NodeType, int] = {}
        surveys = {}
        for kind, values in offsets.items():
            csc.check_offsets(values, sources[kind], kind)
            source, target = types.ends(kind)
            if fixed.setdefault(target, len(values) - 1) != len(values) - 1:
                raise ValueError(
                    f"indptr{types.of(kind)} has {len(values):,} offsets, and the "
                    f"{fixed[target]:,} nodes{types.of(target)} need one more than their number"
                )
            surveys[kind] = topology.survey(sources[kind], sources[kind], placement.core_share())
            seen[source] = max(seen.get(source, 0), surveys[kind].highest_source + 1)
        nodes, built = seen | fixed, {}
        for kind, found in surveys.items():
            source = types.ends(kind)[0]
            if found.lowest < 0 or found.highest_source >= nodes[source]:
                checks.in_range(sources[kind], nodes[source], "source", source, types.of(kind))
            built[kind] = csc.from_arrays(offsets[kind], sources[kind], nodes[source], kind)
        return cls._of(nodes, built, {})

    @classmethod
    def _of(
        cls,
        nodes: dict[NodeType, int],
        edges: dict[EdgeType, Csc],
        forward: dict[EdgeType, EdgeType],
    ) -> "Graph":
        # Sorted, so that batches do not depend on the order of the user's dicts.
        graph = cls.__new__(cls)
        graph._nodes = {kind: nodes[kind] for kind in sorted(nodes, key=lambda kind: kind or "")}
        graph._edges = {kind: edges[kind] for kind in sorted(edges, key=lambda kind: kind or ())}
        graph._forward = forward
        return graph

    def _check(self) -> None:
        if not self._checked:
            for kind, own in self._edges.items():
                if table := csc.find_damage(own, self._nodes[types.ends(kind)[0]]):
                    raise csc.damaged(table)
            self._checked = True

    @property
    def num_nodes(self) -> Any:
        """The count, or a dict of them by node type."""
        return types.outward(self._nodes)

    @property
    def num_edges(self) -> Any:
        """The count of directed edges, added reverses included, or a dict of them by edge type."""
        return types.outward({kind: own.indices.shape[0] for kind, own in self._edges.items()})

    def in_degrees(self) -> Any:
        """Each node's count of incoming edges, or a dict of those tensors by edge type."""
        degrees = {}
        for kind, own in self._edges.items():
            offsets = csc.array(own.indptr)
            if not (self._checked or csc.are_offsets(offsets, own.indices.shape[0])):
                raise csc.damaged(own.indptr)
            degrees[kind] = torch.from_numpy(np.diff(offsets))
        return types.outward(degrees)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def __reduce__(self) -> tuple[Any, ...]:
        edges = {kind: own._asdict() for kind, own in self._edges.items()}
        return _load, ({"nodes": self._nodes, "edges": edges, "forward": self._forward},)


def _load(state: dict[str, Any]) -> Graph:
    """Stored pickles name this function: keep its place, and every field that it reads."""
    schemas.check(state, {"nodes": {}, "edges": {}, "forward": {}}, "graph")
    nodes, given, forward = state["nodes"], state["edges"], state["forward"]
    schemas.check([*nodes], [schemas.NODE_TYPE], "graph.nodes")
    schemas.check([*nodes.values()], [int], "graph.nodes")
    schemas.check([*given, *forward.values()], [schemas.EDGE_TYPE], "graph.edges")
    schemas.check([*given.values()], [csc.schema(Table)], "graph.edges")
    edges = {kind: Csc(*(own[name] for name in Csc._fields)) for kind, own in given.items()}
    ends = {end for kind in edges for end in types.ends(kind)}
    mixed = None in nodes and (len(nodes) > 1 or len(edges) > 1)
    strays = any(kind not in list(edges) for pair in forward.items() for kind in pair)
    if not edges or mixed or strays or ends - nodes.keys():
        raise ValueError("the graph's node types and edge types do not match")
    for kind, own in edges.items():
        csc.check_shapes(own, nodes[types.ends(kind)[1]])
    graph = Graph._of(nodes, edges, forward)
    graph._checked = False
    return graph


def _by_handle(graph: Graph) -> tuple[Any, ...]:
    """The receiver reads the same memory, so it need not check it again."""
    return *graph.__reduce__(), {"_checked": graph._checked}


reduction.register(Graph, _by_handle)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name)


def _by_edge_type(given: Any, what: str) -> dict[EdgeType, Any]:
    if isinstance(given, Mapping):
        if not given:
            raise ValueError(f"{what} has no edge types")
        for kind in given:
            if not (isinstance(kind, tuple) and schemas.is_triple(kind)):
                raise TypeError(
                    f"{kind!r} in {what} is not an edge type. Use (source_type, relation, "
                    "destination_type), all non-empty strings."
                )
    return types.inward(given)


def _given_counts(num_nodes: Any, plain: bool) -> dict[NodeType, int]:
    if num_nodes is None:
        return {}
    if not plain and not (isinstance(num_nodes, Mapping) and all(map(_is_name, num_nodes))):
        raise TypeError(f"num_nodes of a typed graph is a dict by node type, not {num_nodes!r}")
    given = {None: num_nodes} if plain else num_nodes
    return {kind: checks.whole_number(n, f"num_nodes{types.of(kind)}") for kind, n in given.items()}
