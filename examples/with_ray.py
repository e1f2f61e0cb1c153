"""Node classification from Ray Datasets, under Ray Train: python examples/with_ray.py"""

import tempfile

import numpy as np
import pyarrow as pa
import ray
import ray.train.torch
import torch
import torch.distributed as dist
from common import CLASSES, NODES, WIDTH, Sage, clustered_edges, noisy_features
from torch.nn.functional import cross_entropy

import featstore as fs
from featstore.integrations.ray import NeighborLoader, from_dataset, shared_store

TRAINING = NODES * 4 // 5  # the other nodes are for testing


def build_store(nodes: ray.data.Dataset) -> fs.FeatureStore:
    store = from_dataset(nodes, ["feat", "label"], id_column="id")
    torch.manual_seed(0)
    edges = clustered_edges(NODES, NODES, 5 * NODES)
    store.graph = fs.Graph.from_edge_index(edges, NODES, undirected=True)
    return store


def train(config: dict) -> float:
    store = shared_store(lambda: build_store(config["nodes"]))  # one copy for each node
    options = {"fanouts": [10, 10], "batch_size": 256, "features": ["feat"], "labels": "label"}
    training = NeighborLoader(store, ray.train.get_dataset_shard("train"), shuffle=True, **options)
    testing = NeighborLoader(store, torch.arange(TRAINING, NODES), shard="exact", **options)
    model = Sage(WIDTH, 64, CLASSES)
    parallel = ray.train.torch.prepare_model(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(2):
        for batch in training:
            optimiser.zero_grad()
            cross_entropy(parallel(batch["feat"], batch.blocks), batch.labels).backward()
            optimiser.step()

    # Workers may have different numbers of test batches, so this uses the model without DDP.
    right = torch.zeros((), device=ray.train.torch.get_device())
    with torch.no_grad():
        for batch in testing:
            right += (model(batch["feat"], batch.blocks).argmax(1) == batch.labels).sum()
    dist.all_reduce(right)
    return right.item() / (NODES - TRAINING)


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    workers = gpus or 2
    ray.init(num_cpus=workers + 2, include_dashboard=False)  # Ray Data needs CPUs of its own
    ids = np.arange(NODES)
    feat = pa.FixedShapeTensorArray.from_numpy_ndarray(noisy_features(NODES).numpy())
    nodes = ray.data.from_arrow(pa.table({"id": ids, "feat": feat, "label": ids % CLASSES}))
    with tempfile.TemporaryDirectory() as results:
        trainer = ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"nodes": nodes},
            datasets={"train": ray.data.range(TRAINING)},
            scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=bool(gpus)),
            run_config=ray.train.RunConfig(storage_path=results),
        )
        print(f"accuracy {trainer.fit().return_value:.3f}")
