"""GraphBolt's own loader on our store, and its own reader as an oracle for our importer."""

import importlib
import pickle

import numpy as np
import pytest
import torch
import yaml

import featstore as fs
from featstore.tensor.table import Table
from tests.support import ROOT, assert_same

dgl = pytest.importorskip("dgl")
gb = pytest.importorskip("dgl.graphbolt")
adapters = importlib.import_module("featstore.integrations.dgl")

CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")
COUNTS = {"paper": 40, "author": 9}


def make_graph(typed):
    torch.manual_seed(0)
    edges = {
        kind: (torch.randint(COUNTS[kind[0]], (200,)), torch.randint(40, (200,)))
        for kind in (CITES, WRITES)
    }
    graph = dgl.heterograph(edges, COUNTS) if typed else dgl.graph(edges[CITES], num_nodes=40)
    for kind in graph.ntypes:
        graph.nodes[kind].data["feat"] = torch.randn(graph.num_nodes(kind), 5)
    for kind in graph.canonical_etypes:
        graph.edges[kind].data["feat"] = torch.randn(200, 2)
    return graph


@pytest.mark.parametrize(("typed", "workers"), [(False, 0), (True, 0), (False, 2), (True, 1)])
def test_its_loader_reads_our_store(monkeypatch, typed, workers):
    monkeypatch.setattr(Table, "__reduce__", lambda _: pytest.fail("a table was copied"))
    graph = make_graph(typed)
    store = adapters.from_graph(graph)
    items, nodes, edges = gb.ItemSet(torch.arange(40), names="seeds"), ["feat"], ["feat"]
    if typed:
        items, nodes = gb.HeteroItemSet({"paper": items}), dict.fromkeys(COUNTS, nodes)
        edges = dict.fromkeys(map(":".join, (CITES, WRITES)), edges)
    topology = gb.from_dglgraph(graph, is_homogeneous=not typed, include_original_edge_id=True)
    pipe = gb.ItemSampler(items, batch_size=16).sample_neighbor(topology, [3, 3])
    pipe = pipe.fetch_feature(adapters.FeatureStore(store), nodes, edges).copy_to("cpu")
    seeds = []
    for batch in gb.DataLoader(pipe, num_workers=workers, persistent_workers=False):
        seeds += (batch.seeds["paper"] if typed else batch.seeds).tolist()
        for kind in graph.ntypes:
            ids = batch.node_ids()[kind] if typed else batch.node_ids()
            rows = batch.node_features[(kind, "feat") if typed else "feat"]
            assert_same(rows, graph.nodes[kind].data["feat"][ids])
        for layer, found in enumerate(batch.edge_features):
            for kind in graph.canonical_etypes:
                ids = batch.edge_ids(layer)[":".join(kind)] if typed else batch.edge_ids(layer)
                rows = found[(":".join(kind), "feat") if typed else "feat"]
                assert_same(rows, graph.edges[kind].data["feat"][ids])
    assert sorted(seeds) == list(range(40))
    assert store[(WRITES, "feat") if typed else "edge_feat"].stats().rows > 100


def test_a_feature_does_as_graphbolts_own(device):
    table, ids = torch.randn(10, 2, 3), torch.tensor([7, 0, 4], dtype=torch.int32)
    ours, theirs = (
        make(table.clone(), {"a": 1}) for make in (adapters.Feature, gb.TorchBasedFeature)
    )
    assert isinstance(ours, gb.Feature)
    assert (ours.size(), ours.metadata(), ours.count()) == (theirs.size(), theirs.metadata(), 10)
    ours.update(table[:3].to(device), ids.to(device))
    theirs.update(table[:3], ids)
    assert_same(ours.read(), theirs.read())
    stages = list(ours.read_async(ids.to(device)))
    assert len(stages) == ours.read_async_num_stages(device)
    for rows in ours.read(ids.to(device)), stages[-1].wait():
        assert rows.device == device
        assert_same(rows, theirs.read(ids))
    ours.update(-table)
    assert_same(ours.read(), -table)
    with pytest.raises(ValueError, match=r"shape \(1, 2, 3\), and the rows \(3, 2, 3\)"):
        ours.update(table[:1], ids)
    with pytest.raises(IndexError, match="id 10 at position 0"):
        ours.read(torch.tensor([10], device=device))


def test_a_store_follows_ours_and_takes_other_features():
    store = adapters.from_graph(make_graph(True))
    features, key = adapters.FeatureStore(store), ("edge", ":".join(WRITES), "feat")
    assert isinstance(features, gb.FeatureStore) and len(features) == 4
    keys = features.keys()
    assert key in keys and all(own in features for own in keys)
    assert (features.size(*key), features.count(*key), features.metadata(*key)) == ((2,), 200, {})
    features.update(*key, torch.ones(1, 2), torch.tensor([5]))
    assert store[WRITES, "feat"][5].tolist() == [1, 1]
    store["paper", "year"] = torch.arange(40)
    assert features.read("node", "paper", "year", torch.tensor([3])).tolist() == [3]
    features[key] = gb.TorchBasedFeature(torch.zeros(200, 7))
    assert features.size(*key) == (7,) and store[WRITES, "feat"].shape == (200, 2)
    assert len(features) == 5


def test_a_store_refuses():
    store = fs.FeatureStore()
    store["feat"] = torch.ones(4, 2)
    features = adapters.FeatureStore(store)
    with pytest.raises(KeyError, match="would be the table 'edge_feat'; there are .*'node'"):
        features.read("edge", None, "feat")
    with pytest.raises(KeyError, match='a key is \\("node" or "edge"'):
        features["feat"]
    with pytest.raises(TypeError, match="Feature is needed, not a Tensor"):
        features["node", None, "x"] = torch.ones(4, 2)
    with pytest.raises(TypeError, match="featstore.FeatureStore, not dict"):
        adapters.FeatureStore({})


def test_an_import_agrees_with_graphbolts_own_reader(tmp_path):
    graph, root = make_graph(True), tmp_path / "dataset"
    root.mkdir()

    def saved(stem, values, **fields):
        np.save(root / f"{stem}.npy", values.numpy())
        return {"format": "numpy", "path": f"{stem}.npy", **fields}

    cites, writes = (torch.stack(graph.edges(etype=kind)) for kind in (CITES, WRITES))
    np.savetxt(root / "cites.csv", cites.T, "%d", ",")
    edges = [{"format": "csv", "path": "cites.csv", "type": ":".join(CITES)}]
    edges += [saved("writes", writes, type=":".join(WRITES))]
    tables = [("node", kind, rows) for kind, rows in graph.ndata["feat"].items()]
    tables += [("edge", ":".join(kind), rows) for kind, rows in graph.edata["feat"].items()]
    train = [saved("ids", torch.tensor([9, 2]), name="seeds")]
    train += [saved("labels", torch.tensor([1, 0]), name="labels")]
    metadata = {
        "dataset_name": "toy",
        "graph": {"nodes": [{"type": k, "num": n} for k, n in COUNTS.items()], "edges": edges},
        "feature_data": [
            saved(f"table{index}", rows, domain=domain, type=kind, name="feat")
            for index, (domain, kind, rows) in enumerate(tables)
        ],
        "tasks": [{"name": "classes", "train_set": [{"type": "paper", "data": train}]}],
    }
    (root / "metadata.yaml").write_text(yaml.dump(metadata))
    theirs = gb.OnDiskDataset(str(root), include_original_edge_id=True).load()
    store = fs.import_data(root, out=tmp_path / "out.fs", memory="32MiB")

    assert store.graph.num_nodes == theirs.graph.num_nodes
    everyone = {"paper": torch.arange(40)}
    batch = fs.NeighborSampler(store.graph, [-1], edge_ids=True).sample(everyone, step=0)
    seeds = {"paper": everyone["paper"].to(theirs.graph.indices.dtype)}
    sampled = theirs.graph.sample_neighbors(seeds, torch.tensor([-1]))
    for kind in CITES, WRITES:
        csc, ids = sampled.sampled_csc[":".join(kind)], sampled.original_edge_ids[":".join(kind)]
        expected = torch.stack([csc.indices, torch.repeat_interleave(csc.indptr.diff())]).long()
        sources, targets = batch.edge_index[kind]
        found = torch.stack([batch.node_ids[kind[0]][sources], batch.node_ids["paper"][targets]])
        assert found.shape == (2, 200)
        assert_same(found[:, batch.edge_ids[kind].argsort()], expected[:, ids.argsort()])
    ours, keys = adapters.FeatureStore(store), theirs.feature.keys()
    assert len(keys) == 4
    for key in keys:
        assert_same(ours.read(*key), theirs.feature.read(*key))
    ids, labels = theirs.tasks[0].train_set[:]["paper"]
    assert store["paper", "train_ids"][:].tolist() == ids.tolist()
    assert store["paper", "label"][ids].tolist() == labels.tolist()


def test_version_1_pickles_open():
    store, feature, storage = pickle.loads((ROOT / "tests/data/version1-dgl.pickle").read_bytes())
    ids = torch.tensor([2])
    for rows in (
        store.read("node", None, "feat", ids),
        feature.read(ids),
        storage.fetch(ids, "cpu"),
    ):
        assert rows.tolist() == [7]
