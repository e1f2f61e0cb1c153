"""Captured steps on a loader's padded batches."""

import pytest
import torch
from torch.nn import functional

import featstore as fs
from tests.capturing.training import adam, compare, usual_step

NODES, HUB = 6000, 5
OPTIONS = {"features": ["feat"], "shuffle": True, "pad": True}


@pytest.fixture(scope="module")
def store():
    """Node HUB has thousands of neighbours, and is no neighbour itself."""
    generator, store = torch.Generator().manual_seed(0), fs.FeatureStore()
    edges = torch.randint(HUB + 1, NODES, (2, 3 * NODES), generator=generator)
    into_hub = torch.stack([torch.arange(1000, 4000), torch.full((3000,), HUB)])
    store.graph = fs.Graph.from_edge_index(torch.cat([edges, into_hub], 1), NODES)
    store["feat"] = torch.randn(NODES, 8, generator=generator)
    store["label"] = torch.randint(4, (NODES,), generator=generator)
    return store


def test_200_steps_with_a_scheduler_and_a_hub_among_them(gpu, store):
    def train(model, wrap):
        seeds = torch.arange(HUB, HUB + 200 * 16)
        loader = fs.NeighborLoader(store, seeds, [-1, 2], 16, labels="label", device=gpu, **OPTIONS)
        step = wrap(usual_step(model, optimiser := adam(model.parameters())))
        scheduler, sizes = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 200), []
        for batch in loader:
            sizes.append(len(batch.node_ids))
            step(batch)
            scheduler.step()
        assert len(sizes) == 200 and max(sizes) > 3000 > 4 * min(sizes)

    assert compare(train, gpu, 1e-3).replays >= 197


def test_a_pyg_script(gpu, store):
    pyg = pytest.importorskip("torch_geometric")
    from featstore.integrations.pyg import NeighborLoader

    edges = torch.randint(NODES, (2, 3 * NODES), generator=torch.Generator().manual_seed(0))
    data = pyg.data.Data(x=store["feat"].host, y=store["label"].host, edge_index=edges)

    def train(model, wrap):
        model.layers = pyg.nn.GraphSAGE(8, 16, 2, 4).to(gpu)
        optimiser = adam(model.parameters())

        @wrap
        def step(batch):
            batch = batch.to(gpu)
            scores = model.layers(batch.x, batch.edge_index)[: batch.batch_size]
            optimiser.zero_grad()
            functional.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
            optimiser.step()

        options = {"batch_size": 32, "input_nodes": torch.arange(320), "device": gpu, "pad": True}
        for batch in NeighborLoader(data, [3, 3], **options):
            step(batch)

    assert compare(train, gpu, 1e-3).replays == 9


def test_links(gpu, store):
    def train(model, wrap):
        optimiser, edges = adam(model.parameters()), torch.arange(640).view(2, -1) + 10

        @wrap
        def step(batch):
            sources, targets = model(batch)[batch.pairs]
            optimiser.zero_grad()
            scores = (sources * targets).sum(1)
            functional.binary_cross_entropy_with_logits(scores, batch.labels).backward()
            optimiser.step()

        for batch in fs.LinkLoader(store, edges, [3, 3], 32, negatives=1, device=gpu, **OPTIONS):
            step(batch)

    assert compare(train, gpu, 1e-3).replays == 9


@pytest.mark.gpu
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.usefixtures("can_record")
def test_batches_are_copied_only_if_they_are_kept(store, keeps):
    def train(model, wrap):
        seeds, kept = torch.arange(100, 745), []
        loader = fs.NeighborLoader(
            store, seeds, [3, 3], 32, labels="label", device="cuda", **OPTIONS
        )
        step = wrap(usual_step(model, adam(model.parameters())))
        for _ in range(3):
            for batch in loader:
                step(batch)
                kept += [batch] * keeps
        return [(batch["feat"], batch.edge_index, batch.labels) for batch in kept]

    stats = compare(train, "cuda", 1e-3)
    assert stats.uncaptured == 2, stats  # the first whole batch, and the first short one
    assert stats.copies > 50 if keeps else stats.copies == 0 and stats.recordings <= 6, stats


def test_batch_norm_on_a_padded_batch_is_warned_of(gpu, store):
    norm = torch.nn.BatchNorm1d(8).to(gpu)
    step = fs.capture(torch.no_grad()(lambda batch: norm(batch["feat"])))
    with pytest.warns(fs.FeatstoreWarning, match="BatchNorm1d .* spare nodes") as caught:
        for batch in fs.NeighborLoader(store, range(10, 74), [3], 16, device=gpu, **OPTIONS):
            step(batch)
    assert sum(warning.category is fs.FeatstoreWarning for warning in caught) == 1
