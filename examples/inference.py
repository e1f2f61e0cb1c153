"""Trains on samples, then predicts from all neighbours: python examples/inference.py"""

import torch
from common import CLASSES, WIDTH, Sage, build_store
from torch.nn.functional import cross_entropy

import featstore as fs


def train(worker: fs.Worker, store: fs.FeatureStore) -> float:
    options = {"features": ["feat"], "labels": "label", "shuffle": True, "shard": "equal"}
    model = Sage(WIDTH, 64, CLASSES).to(worker.device)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in fs.NeighborLoader(store, store["train_ids"], [5, 5], 256, **options):
        optimiser.zero_grad()
        cross_entropy(parallel(batch["feat"], batch.blocks), batch.labels).backward()
        optimiser.step()

    # The workers divide the nodes, and all get the same table of results.
    scores = fs.nn.infer_layerwise(model.layers, store, "feat", activation=torch.relu)
    test_ids = store["test_ids"][:]
    return (scores[test_ids].argmax(1) == store["label"][test_ids]).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy {fs.launch(train, build_store())[0]:.3f}")
