"""A Lightning run sees the same batches, however it is stopped, resumed or reloaded."""

import pytest
import torch

import featstore as fs

lightning = pytest.importorskip("lightning")
Data = pytest.importorskip("torch_geometric.data").Data
pyg = pytest.importorskip("featstore.integrations.pyg")
runs = pytest.importorskip("tests.integrations.lightning_runs")

NAMES = ["NeighborLoader", "LinkLoader", "pyg.NeighborLoader", "pyg.LinkNeighborLoader"]


@pytest.mark.parametrize("name", NAMES)
def test_one_rank(name, tmp_path, device):
    assert runs.differences(name, tmp_path, device=device.type) == []


def test_two_ranks(tmp_path):
    assert fs.launch(runs.on_rank, NAMES, tmp_path, workers=2) == [[], []]


def test_a_trainer_validates_on_every_kind_of_loader():
    """Before it validates, Lightning looks at a loader's samplers to see whether it shuffles."""
    edges, store, seen = torch.tensor([[1, 2, 3], [0, 0, 1]]), fs.FeatureStore(), []
    store.graph = fs.Graph.from_edge_index(edges)
    data = Data(edge_index=edges, num_nodes=4)
    loaders = [
        fs.NeighborLoader(store, range(4), [2], 4, device="cpu"),
        fs.LinkLoader(store, edges, [2], 4, device="cpu"),
        pyg.NeighborLoader(data, [2], batch_size=4, device="cpu"),
        pyg.LinkNeighborLoader(data, [2], batch_size=4, device="cpu"),
    ]

    class Model(lightning.LightningModule):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            seen.append(dataloader_idx)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(accelerator="cpu", **quiet).validate(Model(), loaders, verbose=False)
    assert seen == [0, 1, 2, 3]
