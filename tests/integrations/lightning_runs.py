"""Lightning runs that are stopped, resumed and reloaded, each against one that is not."""

import functools
import logging
import os
import warnings

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

import featstore as fs
from tests.graphs import random_edges

NODES, EPOCHS, STEPS = 60, 3, 3  # steps in an epoch
EDGES = random_edges(NODES, NODES, 400)


def makers(name, ranks, device):
    """A function that makes a new loader over the same data."""
    options = {"batch_size": 4, "shuffle": True, "device": device}
    count = 4 * STEPS * ranks
    if ranks > 1:
        options["shard"] = "equal"
    if name in ("NeighborLoader", "LinkLoader"):
        store = fs.FeatureStore()
        store.graph = fs.Graph.from_edge_index(EDGES, NODES)
        inputs = range(count) if name == "NeighborLoader" else EDGES[:, :count]
        return lambda: getattr(fs, name)(store, inputs, [2], **options)
    from torch_geometric.data import Data

    from featstore.integrations import pyg

    data = Data(edge_index=EDGES, num_nodes=NODES)
    if name == "pyg.NeighborLoader":
        return lambda: pyg.NeighborLoader(data, [2], torch.arange(count), **options)
    return lambda: pyg.LinkNeighborLoader(
        data, [2], EDGES[:, :count], neg_sampling="binary", **options
    )


class Recorder(lightning.LightningModule):
    """Notes each batch's nodes, and can save a checkpoint at every place where one may be."""

    def __init__(self, make, folder=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.make, self.folder, self.seen, self.saved = make, folder, [], {}

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return [torch.zeros(1)]

    def training_step(self, batch):
        self.seen.append((batch.node_ids if isinstance(batch, fs.Batch) else batch.n_id).tolist())
        noise = torch.rand(1).item()  # as dropout does, this moves torch's generator
        return (self.weight * noise).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def save(self, place):
        if self.folder is not None and not self.trainer.sanity_checking:
            path = f"{self.folder}/{place}-{len(self.seen)}.ckpt"
            self.trainer.save_checkpoint(path)
            self.saved[place, len(self.seen)] = path

    def on_train_batch_end(self, *_):
        self.save("batch")

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch")


def train(make, folder=None, *, ranks, device, resume=None, **options):
    torch.manual_seed(0)
    model = Recorder(make, folder)
    if "max_steps" not in options:
        options["max_epochs"] = EPOCHS
    if ranks > 1:
        options["strategy"] = DDPStrategy(cluster_environment=LightningEnvironment())
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator=device, devices=ranks, **quiet, **options)
    trainer.fit(model, ckpt_path=resume)
    return model


def differences(name, folder, ranks=1, device="cpu"):
    """The scenarios whose batches are not those of a plain loop."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    os.makedirs(folder := f"{folder}/{name}", exist_ok=True)
    make = makers(name, ranks, device)
    fit = functools.partial(train, ranks=ranks, device=device)
    torch.manual_seed(0)
    loader, plain = make(), Recorder(make)
    for _ in range(EPOCHS):
        for batch in loader:
            plain.training_step(batch)
    expected, wrong = plain.seen, []
    assert len({str(nodes) for nodes in expected}) == EPOCHS * STEPS

    def check(scenario, model, wanted):
        if model.seen != wanted:
            wrong.append((name, *scenario))

    places = [("batch", 4), ("batch", 6), ("validation", 3), ("epoch", 6)]
    for every in (0, 1):
        options = {"reload_dataloaders_every_n_epochs": every}
        check(("whole", every), whole := fit(make, folder, **options), expected)
        for place in places:
            resumed = fit(makers(name, ranks, device), resume=whole.saved[place], **options)
            check((*place, every), resumed, expected[place[1] :])
    for stop in (4, 6):  # Lightning counts the epoch in which max_steps stops it
        path = fit(make, folder, max_steps=stop).saved["epoch", stop]
        resumed = fit(make, resume=path, max_steps=EPOCHS * STEPS)
        check(("max_steps", stop), resumed, expected[stop:])
    limited = [nodes for step, nodes in enumerate(expected) if step % STEPS < 2]
    check(("limited",), whole := fit(make, folder, limit_train_batches=2), limited)
    for place in [("batch", 3), ("validation", 2), ("epoch", 4)]:
        resumed = fit(make, resume=whole.saved[place], limit_train_batches=2)
        check(("limited", *place), resumed, limited[place[1] :])
    return wrong


def on_rank(worker, names, folder):
    return [wrong for name in names for wrong in differences(name, folder, ranks=2)]
