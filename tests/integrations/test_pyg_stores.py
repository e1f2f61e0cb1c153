"""The stores and the sampler that PyG's own loaders take."""

import pickle

import numpy as np
import pytest
import torch

import featstore as fs
from tests.graphs import ABOUT, CITES, COUNTS, WRITES, plain_store, typed_edges
from tests.integrations.conftest import NODES
from tests.integrations.test_pyg import store_of
from tests.support import ROOT, assert_same

geometric = pytest.importorskip("torch_geometric")
pyg = pytest.importorskip("featstore.integrations.pyg")


def test_version_1_pickles_open():
    *pair, sampler = pickle.loads((ROOT / "tests/data/version1-pyg.pickle").read_bytes())
    (batch,) = geometric.loader.NodeLoader(tuple(pair), sampler, torch.tensor([0]))
    assert batch.x.tolist() == [5, 6, 7]


@pytest.mark.parametrize("typed", [False, True])
def test_pygs_loader_with_workers(data, hetero, typed):
    whole = hetero if typed else data
    store = store_of(whole)
    tables = pyg.FeatureStore(store, edge_features="weight")
    pair, seeds = (tables, pyg.GraphStore(store)), "paper" if typed else torch.arange(NODES)
    options = {"num_workers": 2, "batch_size": 100, "transform": tables.add_edge_features}
    loader = geometric.loader.NodeLoader(pair, pyg.NeighborSampler(pair, [2]), seeds, **options)
    epochs = [[batch[WRITES] if typed else batch for batch in loader] for _ in range(2)]
    for own in epochs[0]:
        assert_same(own.weight, (whole[WRITES] if typed else whole).edge_attr[own.e_id])
    assert len(epochs[0]) == 3 and epochs[0][0].e_id.tolist() != epochs[1][0].e_id.tolist()


def test_the_feature_store_interface(data):
    tables = pyg.FeatureStore(store := store_of(data))
    assert [attr.attr_name for attr in tables.get_all_tensor_attrs()] == ["feat", "label"]
    assert_same(tables[None, "weight", torch.tensor([1400])], data.edge_attr[1400:1401])
    assert tables.update_tensor(torch.zeros(2, 8), None, "feat", torch.tensor([1, 3]))
    assert_same(store["feat"][:4], data.x[:4] * torch.tensor([[1], [0], [1], [0]]) + 0)
    assert tables.put_tensor(np.ones((NODES, 2)), None, "new", None)
    assert (
        tables.get_tensor_size(None, "new") == (NODES, 2)
        and len(tables.get_all_tensor_attrs()) == 3
    )
    assert tables.remove_tensor(None, "new", None) and not tables.remove_tensor(None, "new", None)
    assert tables.get_tensor_size(None, "new") is None
    with pytest.raises(KeyError, match="no table 'new'"):
        tables.get_tensor(None, "new", None)
    with pytest.raises(ValueError, match="as many edges as nodes"):
        pyg.FeatureStore(plain_store(50, 50)[0])


def test_the_graph_store_interface():
    edges, graph = typed_edges(), pyg.GraphStore(fs.FeatureStore())
    for kind, own in edges.items():
        graph.put_edge_index(tuple(own), kind, "coo", size=(COUNTS[kind[0]], COUNTS[kind[2]]))
    assert graph.store.graph.num_nodes == COUNTS
    for kind, own in edges.items():
        assert_same(torch.stack(graph.get_edge_index(kind, "coo")), own)
    rows, offsets, order = (own[WRITES] for own in graph.csc())
    assert_same(offsets.diff(), graph.store.graph.in_degrees()[WRITES])
    assert_same(rows, edges[WRITES][0, order])
    with pytest.raises(ValueError, match="size has 9 nodes of 'paper', not 300"):
        graph.put_edge_index(edges[CITES], CITES, "coo", size=(9, 9))
    with pytest.raises(NotImplementedError, match="'csr' is not supported"):
        graph.put_edge_index(edges[CITES], CITES, "csr")
    assert graph.remove_edge_index(ABOUT, "coo") and not graph.remove_edge_index(ABOUT, "coo")
    assert len(graph.get_all_edge_attrs()) == 3
