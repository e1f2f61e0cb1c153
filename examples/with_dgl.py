"""A DGL graph and a DGL model, with featstore's loader: python examples/with_dgl.py"""

import dgl
import torch
from common import CLASSES, NODES, WIDTH, clustered_edges, noisy_features
from dgl.nn import SAGEConv
from torch.nn.functional import cross_entropy

import featstore as fs
from featstore.integrations.dgl import from_graph


class Sage(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = SAGEConv(WIDTH, 64, "mean"), SAGEConv(64, CLASSES, "mean")

    def forward(self, blocks: list[dgl.DGLGraph], rows: torch.Tensor) -> torch.Tensor:
        return self.second(blocks[1], self.first(blocks[0], rows).relu())


def main() -> None:
    torch.manual_seed(0)
    graph = dgl.graph(tuple(clustered_edges(NODES, NODES, 10 * NODES)), num_nodes=NODES)
    graph.ndata["feat"], graph.ndata["label"] = noisy_features(NODES), torch.arange(NODES) % CLASSES
    train_ids, test_ids = torch.randperm(NODES)[:6000].split(5000)
    device = "cuda" if dgl.ndarray.gpu(0).exist else "cpu"  # DGL may be built without CUDA

    # These lines stand in for DGL's NeighborSampler and DataLoader.
    store = from_graph(graph)
    options = {"features": ["feat"], "labels": "label", "batch_size": 256, "device": device}
    training = fs.NeighborLoader(store, train_ids, [10, 10], shuffle=True, **options)
    testing = fs.NeighborLoader(store, test_ids, [10, 10], **options)

    model = Sage().to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in training:
        blocks = batch.to_dgl()
        scores = model(blocks, blocks[0].srcdata["feat"])
        optimiser.zero_grad()
        cross_entropy(scores, blocks[-1].dstdata["label"]).backward()
        optimiser.step()

    with torch.no_grad():
        right = [model(b.to_dgl(), b["feat"]).argmax(1) == b.labels for b in testing]
    print(f"accuracy {torch.cat(right).float().mean():.3f}")


if __name__ == "__main__":
    main()
