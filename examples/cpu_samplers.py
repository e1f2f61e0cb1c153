"""CPU processes sample, and two trainers fetch the rows: python examples/cpu_samplers.py"""

import torch
from common import CLASSES, WIDTH, Sage, build_store
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import featstore as fs


class Samples(Dataset):
    """One trainer's batches. The sampler goes to the DataLoader's workers as a handle."""

    def __init__(self, store: fs.FeatureStore, worker: fs.Worker) -> None:
        self.sampler = fs.NeighborSampler(store.graph, [10, 10])
        self.worker = worker
        self.seeds = store["train_ids"][worker.rank :: worker.world_size].split(200)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> fs.Batch:
        step = index * self.worker.world_size + self.worker.rank
        return self.sampler.sample(self.seeds[index], step)


def train(worker: fs.Worker, store: fs.FeatureStore) -> float:
    model = torch.nn.parallel.DistributedDataParallel(Sage(WIDTH, 64, CLASSES).to(worker.device))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    samples = DataLoader(Samples(store, worker), batch_size=None, num_workers=2)
    for batch in fs.fetch(store, samples, features=["feat"], labels="label"):
        optimiser.zero_grad()
        scores = model(batch["feat"], batch.blocks)
        cross_entropy(scores, batch.labels).backward()
        optimiser.step()
    return (scores.argmax(1) == batch.labels).float().mean().item()  # on a batch it had not seen


if __name__ == "__main__":
    print(f"accuracy {min(fs.launch(train, build_store(), workers=2)):.3f}")
