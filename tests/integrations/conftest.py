import pytest
import torch

from tests.graphs import COUNTS, WRITES, random_edges, typed_edges

NODES = 300


@pytest.fixture
def geometric():
    return pytest.importorskip("torch_geometric")


@pytest.fixture
def data(geometric):
    torch.manual_seed(0)
    edges, y = random_edges(NODES, NODES, 1500), torch.arange(NODES) % 3
    edges[0] += y[edges[1]] - y[edges[0]]  # edges join nodes of one class
    x = torch.randn(NODES, 8) + 2 * torch.eye(8)[y]
    return geometric.data.Data(x, edges, torch.randn(1500, 2), y, mask=y > 0, name="plain")


@pytest.fixture
def hetero(geometric):
    torch.manual_seed(0)
    made = geometric.data.HeteroData()
    for kind, count in COUNTS.items():
        made[kind].x = torch.randn(count, 8)
    made["paper"].y = made["paper"].x[:, :3].argmax(1)
    for kind, edges in typed_edges().items():
        made[kind].edge_index = edges
    made[WRITES].edge_attr = torch.randn(900, 2)
    return made
