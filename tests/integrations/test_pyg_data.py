"""What the stand-ins take as data: views, no edges, a pair of stores, and frames."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch

import featstore as fs
from tests.graphs import ABOUT, CITES, COUNTS, WRITES
from tests.integrations.conftest import NODES
from tests.integrations.test_pyg import check_batch, store_of
from tests.support import assert_same

geometric = pytest.importorskip("torch_geometric")
pyg = pytest.importorskip("featstore.integrations.pyg")
Data, HeteroData = geometric.data.Data, geometric.data.HeteroData


def with_views(data):
    store, out = fs.FeatureStore(), copy.copy(data)
    for number, storage in enumerate(out.stores):
        for name, value in list(storage.items()):
            if torch.is_tensor(value):
                storage[name] = store.add(f"{number}{name}", value)
    return out


def assert_same_data(found, expected):
    for one, other in zip(found, expected, strict=True):
        for storage, wanted in zip(one.stores, other.stores, strict=True):
            assert set(storage.keys()) == set(wanted.keys())
            for name, value in wanted.items():
                if torch.is_tensor(value):
                    assert_same(storage[name], value)
                else:
                    assert storage[name] == value


@pytest.mark.parametrize("typed", [False, True])
def test_views_are_cut_down_as_tensors_are(data, hetero, device, typed):
    whole, edges = (hetero, hetero[CITES]) if typed else (data, data)
    edges.edge_weight, edges.pair_index = torch.rand(1500), edges.edge_index * 2
    options = {"batch_size": 100, "seed": 1, "weight_attr": "edge_weight", "device": device}
    whole.name, quiet = "whole", torch.enable_grad
    for make, inputs in [(pyg.NeighborLoader, "paper"), (pyg.LinkNeighborLoader, ABOUT)]:
        loaders = [
            make(given, [3, 2], inputs if typed else None, **options)
            for given in (with_views(whole), whole)
        ]
        with pytest.warns(match="pair_index") if device.type == "cuda" else quiet():
            assert_same_data(*loaders)
        assert len(loaders[0].stats()) == len(loaders[1].stats()) >= 5


def test_views_among_tensors_reach_no_batch_whole(data, device):
    mixed, store = copy.copy(data), fs.FeatureStore()
    mixed.y, mixed.edge_attr = store.add("label", data.y), store.add("weight", data.edge_attr)
    for make in (pyg.NeighborLoader, pyg.LinkNeighborLoader):
        batch = next(iter(make(mixed, [2], batch_size=9, device=device)))
        assert_same(batch.y[:], data.y[batch.n_id.cpu()])
        assert_same(batch.edge_attr[:], data.edge_attr[batch.e_id.cpu()])


def test_views_as_inputs_and_writes_to_views(data, device):
    viewed = with_views(data)
    ids = fs.UnifiedTensor(torch.arange(200) + 7)
    loader = pyg.NeighborLoader(viewed, [2], viewed.mask, input_id=ids, batch_size=9, device=device)
    batches = iter(loader)
    assert next(batches).input_id.tolist() == list(range(7, 16))
    viewed.x[:] = 5.0
    assert next(batches).x.unique().tolist() == [5]


def test_the_loaders_own_attributes_replace_those_of_the_data():
    """As in PyG. The data may be a batch of another loader, or a split with its own pairs."""
    edges, each = torch.tensor([[1, 2, 0, 0], [0, 0, 1, 2]]), torch.tensor([7, 8, 9])
    data = Data(torch.rand(3, 2), edges, input_id=each, batch_size=each)
    data.num_sampled_nodes, data.num_sampled_edges = [1, 1, 1], [1, 1, 1, 1]
    (batch,) = pyg.NeighborLoader(data, [-1], [0], device="cpu")
    assert (batch.input_id.tolist(), batch.batch_size) == ([0], 1)
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([1, 2], [2])
    for count in (2, 4):
        data.edge_label_time = torch.arange(count)
        (batch,) = pyg.LinkNeighborLoader(data, [-1], edges[:, :1], device="cpu")
        assert "edge_label_time" not in batch and batch.input_id.tolist() == [0]


@pytest.mark.parametrize("name", ["y", "edge_attr", "view"])
def test_a_table_that_fits_neither_nodes_nor_edges(data, name):
    rows = torch.arange(NODES + 1)
    data[name] = fs.UnifiedTensor(rows) if name == "view" else rows
    with pytest.warns(fs.FeatstoreWarning, match=f"'{name}' has 301 rows, and not one for each"):
        pyg.NeighborLoader(data, [2])
    del data[name]
    data.y, data.class_weights = torch.ones(1, 5), torch.ones(3)  # of the whole graph
    assert pyg.NeighborLoader(data, [2])([0]).y.shape == (1, 5)


def test_cora_with_views_learns_as_with_tensors(dataset, tmp_path, device):
    store = fs.import_data(dataset("cora.npz"), out=tmp_path / "cora", quiet=True)
    edges = torch.stack(pyg.GraphStore(store)[None, "coo"])
    order = torch.randperm(2708, generator=torch.Generator().manual_seed(0))

    def accuracy(x, y):
        torch.manual_seed(0)
        data = Data(x=x, y=y, edge_index=edges)
        model = geometric.nn.GraphSAGE(1433, 16, 2, 7).to(device)
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        loader = pyg.NeighborLoader(
            data, [5, 5], order[:2000], batch_size=250, shuffle=True, device=device
        )
        for batch in (batch for _ in range(2) for batch in loader):
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size]).backward()
            optimiser.step()
        every = pyg.NeighborLoader(data, [-1], batch_size=1000, device=device)
        guesses = model.eval().inference(every, device).argmax(1)
        return float((guesses == store["label"][:])[order[2000:]].float().mean()), loader

    with_tensors, _ = accuracy(store["feat"][:], store["label"][:])
    found, loader = accuracy(store["feat"], store["label"])
    assert found == pytest.approx(with_tensors, abs=0.01) and found > 0.8
    for name, key in zip(loader.stats(), ("feat", "label"), strict=True):
        assert np.shares_memory(np.asarray(loader._source.store[name]), np.asarray(store[key]))
        assert loader.stats()[name].rows > 4000


def test_data_without_edges(device):
    pairs, x = torch.randint(30, (2, 40)), torch.rand(30, 2)
    options = {"batch_size": 10, "device": device}
    for fanouts in ([], [3]):
        batch = next(iter(pyg.NeighborLoader(Data(x), fanouts, **options)))
        assert batch.edge_index is None
        assert_same(batch.x, x[:10])
        batch = next(iter(pyg.LinkNeighborLoader(Data(x), fanouts, pairs, **options)))
        assert_same(batch.x[batch.edge_label_index], x[pairs[:, :10]])
        typed = HeteroData(paper={"x": x})
        batch = next(iter(pyg.NeighborLoader(typed, fanouts, "paper", **options)))
        assert batch.edge_types == [] and batch["paper"].n_id.tolist() == list(range(10))
        inputs = ("paper", "paper"), pairs
        batch = next(iter(pyg.LinkNeighborLoader(typed, fanouts, inputs, **options)))
        assert_same(batch["paper"].x[batch["paper", "paper"].edge_label_index], x[pairs[:, :10]])
    with pytest.raises(ValueError, match="the data has no edges to take as the pairs"):
        pyg.LinkNeighborLoader(Data(x), [])


def test_huge_counts_are_refused_before_they_take_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(IndexError, match="seed 300 at position 300"):
            pyg.NeighborLoader(data, [2], range(10**7))
        with pytest.raises(ValueError, match="100,000,000 negatives"):
            pyg.LinkNeighborLoader(data, [2], neg_sampling=("triplet", 10**8))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("typed", [False, True])
def test_our_pair_of_stores_is_read_in_place(data, hetero, device, typed):
    whole = hetero if typed else data
    store = store_of(whole)
    tables = pyg.FeatureStore(
        store, {"x": "feat", "y": "label"}, edge_features={"edge_attr": "weight"}
    )
    pair, options = (tables, pyg.GraphStore(store)), {"batch_size": 200, "device": device}
    nodes = pyg.NeighborLoader(pair, [3, 2], "paper" if typed else None, **options)
    links = pyg.LinkNeighborLoader(pair, [3], ("paper", "topic") if typed else None, **options)
    assert nodes._source is links._source and nodes._source.graph is store.graph
    for batch in (*nodes, *links):
        check_batch(batch, whole)
    assert len(nodes.stats()) == (5 if typed else 3)


@pytest.mark.filterwarnings("ignore:.* is indexed on the CPU")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("typed", [False, True])
def test_another_librarys_pair_of_stores(data, hetero, device, typed, layout):
    testing, whole = pytest.importorskip("torch_geometric.testing"), hetero if typed else data
    tables, edges = testing.MyFeatureStore(), testing.MyGraphStore()
    for storage in whole.edge_stores:
        size = [COUNTS[storage._key[end]] for end in (0, 2)] if typed else [NODES, NODES]
        side = int(layout == "csc")
        storage.edge_index = storage.edge_index[:, storage.edge_index[side].argsort()]
        ends = list(storage.edge_index)
        if layout != "coo":
            ends[side] = torch.searchsorted(ends[side].contiguous(), torch.arange(size[side] + 1))
        edges.put_edge_index(tuple(ends), storage._key, layout, size=tuple(size))
    for storage in whole.stores:
        for name in {"x", "y", "edge_attr"} & set(storage.keys()):
            tables.put_tensor(storage[name], storage._key, name, None)
    options = {"batch_size": 20, "device": device}
    nodes = pyg.NeighborLoader((tables, edges), [2, 2], "paper" if typed else None, **options)
    links = pyg.LinkNeighborLoader((tables, edges), [2], WRITES if typed else None, **options)
    assert len(nodes) == 15 and len(links) == (45 if typed else 75)
    for loader in (nodes, links):
        check_batch(next(iter(loader)), whole)


@pytest.mark.filterwarnings("ignore:'tf' is indexed on the CPU")
def test_frames_are_cut_down_and_their_dense_blocks_fetched_ahead(hetero, device):
    frames = pytest.importorskip("torch_frame")
    stype, blocks = frames.stype, frames.data
    lists = [[torch.arange(row % 4)] for row in range(300)]
    features = {
        stype.numerical: torch.rand(300, 2),
        stype.timestamp: torch.randint(9, (300, 1, 7)),
        stype.embedding: blocks.MultiEmbeddingTensor.from_tensor_list([torch.rand(300, 5)]),
        stype.multicategorical: blocks.MultiNestedTensor.from_tensor_mat(lists),
        stype.text_tokenized: {"input_ids": blocks.MultiNestedTensor.from_tensor_mat(lists)},
    }
    names = {key: [key.value] for key in features} | {stype.numerical: ["a", "b"]}
    hetero["paper"].tf = frames.TensorFrame(features, names, y=torch.rand(300))
    hetero["topic"].tf = frames.TensorFrame({}, {}, num_rows=7)
    for storage in hetero.node_stores[::2]:
        del storage.x
    loader = pyg.NeighborLoader(hetero, [2, 2], ("topic", [1, 3]), batch_size=2, device=device)
    (batch,) = loader
    assert batch["paper"].tf.device == device and len(batch["topic"].tf) == 2
    assert batch["paper"].tf.cpu() == hetero["paper"].tf[batch["paper"].n_id.cpu()]
    fetched = {key.removeprefix("paper.tf.") for key in loader.stats() if ".tf." in key}
    assert fetched == {"numerical", "timestamp", "embedding", "y"}
    tables = HeteroData(paper={"tf": hetero["paper"].tf})  # which is a feature store too
    for edge_type, edges in hetero.edge_index_dict.items():
        hetero.put_edge_index(edges, edge_type, "coo")
    batch = pyg.NeighborLoader((tables, hetero), [2], "paper", device=device)([4, 2])
    assert batch["paper"].tf.cpu() == hetero["paper"].tf[batch["paper"].n_id.cpu()]
