"""A batch as DGL's blocks."""

from typing import TYPE_CHECKING, Any

import torch

from featstore.graph import types

if TYPE_CHECKING:
    from featstore.graph.batch import Batch, Block

PLAIN = ("_N", "_E", "_N")  # DGL's names for the only types of a plain graph
EDGE_PREFIX = "edge_"  # keeps a plain graph's edge tables apart from its node tables

_Fields = dict[Any, dict[str, torch.Tensor]]  # by type, then by name


def library() -> Any:
    try:
        import dgl
    except Exception as error:  # one that was built for another torch raises all sorts
        raise ImportError(
            f"this needs DGL, which cannot be imported: {type(error).__name__}: {error}. "
            "dgl==1.1.3 works beside a current torch; later ones need the torch of their build."
        ) from error
    return dgl


def blocks(batch: "Batch") -> list[Any]:
    dgl, layers = library(), batch.blocks
    if not layers:
        raise ValueError(
            "to_dgl() needs a batch with blocks, from a sampler or loader with one or more "
            "fanouts; a batch that is built by hand has none"
        )
    node_ids = types.inward(batch.node_ids)
    device = next(iter(node_ids.values())).device
    if device.type != "cpu" and not dgl.ndarray.gpu(device.index).exist:
        raise RuntimeError(
            f"the batch is on {device}, and this DGL {dgl.__version__} was built without CUDA. "
            'Use batch.to("cpu").to_dgl(), or give the loader device="cpu".'
        )
    ids = {kind: {dgl.NID: own} for kind, own in node_ids.items()}
    node_rows, edge_rows = _rows(batch)
    if batch.edge_ids is not None:
        for kind, own in types.inward(batch.edge_ids).items():
            edge_rows[kind][dgl.EID] = own
    labels: _Fields = {}
    if batch.labels is not None and batch.pairs is None:  # those of pairs belong to no node
        labels = {kind: {"label": own} for kind, own in types.inward(batch.labels).items()}
    made: list[Any] = []
    for layer in layers:
        sources, targets = (
            {kind: extra.get(kind, {}) | ids[kind] for kind in ids}
            for extra in (node_rows if not made else {}, labels if layer is layers[-1] else {})
        )
        made.append(_block(dgl, layer, sources, targets, edge_rows))
    return made


def _rows(batch: "Batch") -> tuple[_Fields, _Fields]:
    """The fetched rows of nodes, and of edges."""
    nodes = {kind: len(own) for kind, own in types.inward(batch.node_ids).items()}
    edges = {kind: own.shape[1] for kind, own in types.inward(batch.edge_index).items()}
    node_rows: _Fields = {kind: {} for kind in nodes}
    edge_rows: _Fields = {kind: {} for kind in edges}
    for key, rows in batch._rows.items():
        kind, name = key if isinstance(key, tuple) else (None, key)
        of_edges = key in batch._edge_keys or isinstance(kind, tuple)
        counts, fields = (edges, edge_rows) if of_edges else (nodes, node_rows)
        if kind not in counts or rows.shape[:1] != (counts[kind],):
            raise ValueError(
                f"batch[{key!r}] has the shape {tuple(rows.shape)}, and to_dgl() needs a row for "
                f"each of the batch's {'edges' if of_edges else 'nodes'}: {types.outward(counts)}"
            )
        fields[kind][name] = rows
        if of_edges and kind is None:
            fields[kind].setdefault(name.removeprefix(EDGE_PREFIX), rows)
    return node_rows, edge_rows


def _block(dgl: Any, layer: "Block", sources: _Fields, targets: _Fields, edges: _Fields) -> Any:
    """`dgl.create_block` would scan the ids for their highest, and so wait for the GPU."""
    num_src, num_dst = types.inward(layer.num_src), types.inward(layer.num_dst)
    edge_index, indptr = types.inward(layer.edge_index), types.inward(layer.indptr)
    node_types, edge_types = sorted(num_src), sorted(edge_index)  # DGL's order
    index, starts, ends, relations = dgl.heterograph_index, [], [], []
    for kind in edge_types:
        source, target = types.ends(kind)
        starts.append(node_types.index(source))
        ends.append(node_types.index(target) + len(node_types))
        indices = edge_index[kind][0]
        # DGL accepts an empty list of places, but then fails in the backward pass of attention.
        csc = indptr[kind], indices, torch.arange(len(indices), device=indices.device)
        sizes, formats = (num_src[source], num_dst[target]), ["coo", "csr", "csc"]
        relations.append(index.create_unitgraph_from_csr(2, *sizes, *csc, formats, True))
    counts = [side[kind] for side in (num_src, num_dst) for kind in node_types]
    structure = index.create_heterograph_from_relations(
        dgl.graph_index.from_coo(len(counts), starts, ends, True),
        relations,
        dgl.utils.toindex(counts, "int64"),
    )

    def frame(fields: dict[str, torch.Tensor], count: int) -> Any:
        return dgl.frame.Frame({name: own[:count] for name, own in fields.items()}, num_rows=count)

    names = [kind or PLAIN[0] for kind in node_types]
    node_fields = [side[kind] for side in (sources, targets) for kind in node_types]
    return dgl.convert.DGLBlock(
        structure,
        (names, list(names)),
        [(kind or PLAIN)[1] for kind in edge_types],
        list(map(frame, node_fields, counts)),
        [frame(edges[kind], edge_index[kind].shape[1]) for kind in edge_types],
    )
