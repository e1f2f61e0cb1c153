"""Backs the manual's table of the PyG layers that can be captured."""

import pytest
import torch

import featstore as fs
from tests.capturing.training import batches, compare

pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("can_record")]
TO = ("node", "to", "node")


def plain(layer, data):
    return layer(data.x, data.edge_index)


def with_types(layer, data):
    return layer(data.x, data.edge_index, data.edge_index[0] % 2)


def with_edge_rows(layer, data):
    return layer(data.x, data.edge_index, data.x[data.edge_index[0]])


def typed(layer, data):
    return layer({"node": data.x}, {TO: data.edge_index})["node"]


def trimmed(layer, data):
    counts = {
        "num_sampled_nodes_per_hop": data.num_sampled_nodes,
        "num_sampled_edges_per_hop": data.num_sampled_edges,
    }
    return layer(data.x, data.edge_index, **counts)


CAPTURED = {
    "SAGEConv": (lambda: pyg.SAGEConv(8, 4), plain),
    "SAGEConv max": (lambda: pyg.SAGEConv(8, 4, aggr="max"), plain),
    "GraphConv": (lambda: pyg.GraphConv(8, 4), plain),
    "GINConv": (lambda: pyg.GINConv(torch.nn.Linear(8, 4)), plain),
    "GINEConv": (lambda: pyg.GINEConv(torch.nn.Linear(8, 4)), with_edge_rows),
    "TransformerConv": (lambda: pyg.TransformerConv(8, 2, heads=2, bias=False), plain),
    "GCNConv": (lambda: pyg.GCNConv(8, 4, add_self_loops=False), plain),
    "GATConv": (lambda: pyg.GATConv(8, 2, heads=2, add_self_loops=False), plain),
    "GATv2Conv": (lambda: pyg.GATv2Conv(8, 2, heads=2, add_self_loops=False), plain),
    "HeteroConv": (lambda: pyg.HeteroConv({TO: pyg.SAGEConv((-1, -1), 4)}), typed),
    "to_hetero": (lambda: pyg.to_hetero(pyg.GraphSAGE(8, 8, 2, 4), (["node"], [TO])), typed),
    "trim_to_layer": (lambda: pyg.GraphSAGE(8, 8, 2, 4), trimmed),
    "FastRGCNConv": (lambda: pyg.FastRGCNConv(8, 4, 2, aggr="add"), with_types),
}
UNCAPTURED = {
    "GCNConv": (lambda: pyg.GCNConv(8, 4), plain, "add_self_loops=False"),
    "GATConv": (lambda: pyg.GATConv(8, 4), plain, "add_self_loops=False"),
    "GATv2Conv": (lambda: pyg.GATv2Conv(8, 4), plain, "add_self_loops=False"),
    "RGCNConv": (lambda: pyg.RGCNConv(8, 4, 2), with_types, "HeteroConv"),
}


def train_with(make, call):
    def train(model, wrap):
        model.layers = layer = make().cuda()
        optimiser = torch.optim.SGD(layer.parameters(), lr=0.05)

        @wrap
        def step(data):
            loss = torch.nn.functional.cross_entropy(call(layer, data)[: data.batch_size], data.y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return loss

        return [step(batch.to_pyg()) for batch in batches(6, "cuda")]

    return compare(train, "cuda")


@pytest.mark.parametrize("name", CAPTURED)
def test_a_layer_is_captured(name):
    assert train_with(*CAPTURED[name]).replays >= 4


@pytest.mark.parametrize("name", UNCAPTURED)
def test_a_layer_that_waits_names_the_remedy(name):
    make, call, remedy = UNCAPTURED[name]
    with pytest.warns(fs.FeatstoreWarning, match=f"test_pyg_layers.py, line .*{remedy}"):
        assert train_with(make, call).replays == 0
