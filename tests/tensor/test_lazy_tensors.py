"""Tensors whose bytes are not their values: negated, conjugated, zero, sparse and nested."""

import pytest
import torch

import featstore as fs
from tests.support import assert_same

IDS, X = torch.tensor([5, 3, 9, 1]), torch.arange(40.0).view(10, 4)
EDGES = torch.stack([IDS, IDS.flip(0)])


def negated(values):
    """The same values, over bytes that have the other sign."""
    return torch._neg_view(-values)


def conjugated(values):
    return values.conj().resolve_conj().conj()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16])
def test_negated_ids(device, dtype):
    store, ids = fs.FeatureStore(), negated(IDS.to(device, dtype))
    u = store.add("x", X).to(device)
    (batch,) = fs.fetch(store, [fs.Batch(ids)], features="x", device=device)
    found = u[ids], u[ids, :], u.gather(ids), *u.iter_chunks(ids), fs.nn.Embedding(X)(ids)
    for rows in (*found, batch["x"]):
        assert_same(rows.detach(), X[IDS])
    u[ids] = 0
    assert_same(u[:], X.index_fill(0, IDS, 0))


def zeros(values):
    """What autograd gives for a gradient that is zero everywhere. Its address is null."""
    return torch._efficientzerotensor(values.shape, dtype=values.dtype, device=values.device)


def test_zero_tensors_as_ids_and_tables(device):
    store = fs.FeatureStore()
    u = store.add("x", X + 1).to(device)
    assert_same(u[zeros(IDS.to(device))], X[0 * IDS] + 1)
    assert_same(store.add("z", zeros(X.to(device)))[:], 0 * X)
    assert_same(store.add("h", zeros(X), storage="float16")[:], 0 * X)
    with pytest.warns(fs.FeatstoreWarning, match="is a lazy view"):
        assert_same(fs.UnifiedTensor(zeros(X))[:], 0 * X)


def test_negated_edges_seeds_and_scores():
    graph = fs.Graph.from_edge_index(negated(EDGES))
    batch = fs.NeighborSampler(graph, [-1]).sample(negated(IDS[:1]), 0)
    assert batch.node_ids.tolist() == [5, 1]
    u = fs.UnifiedTensor(X).cached("1MiB", negated(X[:, 0]))
    assert_same(u[IDS], X[IDS])


LAZY = [(negated, X), (conjugated, torch.complex(X, X)), (zeros, 0 * X)]


@pytest.mark.parametrize(("lazy", "values"), LAZY)
def test_lazy_values(device, tmp_path, lazy, values):
    u = fs.FeatureStore().empty("x", values.shape, values.dtype)
    for key in (slice(None), torch.arange(10, device=device)):
        u[:] = 1
        u[key] = lazy(values.to(device))
        assert_same(u[:], values)
    fs.import_data(tables={"feat": lazy(values)}, out=tmp_path / "a.fs")
    assert_same(fs.open(tmp_path / "a.fs")["feat"][:], values)
    with pytest.raises(ValueError, match="out must be a plain"):
        u.to(device).gather(range(10), out=lazy(values.to(device)))


@pytest.mark.parametrize(("lazy", "values"), LAZY)
def test_dgl_functions_refuse_lazy_tables(lazy, values):
    pytest.importorskip("dgl")
    from featstore.integrations.dgl import pinned

    with pytest.raises(ValueError, match="is a lazy view"):
        pinned.gather_pinned_tensor_rows(lazy(values), IDS)


@pytest.mark.parametrize("storage", ["float16", "int8"])
def test_negated_values_in_compact_storage(storage):
    store = fs.FeatureStore()
    assert_same(*(store.add(k, x, storage=storage)[:] for k, x in (("a", X), ("b", negated(X)))))


def test_an_embedding_loads_its_own_negation():
    embedding = fs.nn.Embedding(X + 1)
    embedding.load_state_dict({"weight": torch._neg_view(embedding.weight)})
    assert_same(embedding.weight, -(X + 1))


@pytest.mark.filterwarnings("ignore:.*is a lazy view", "ignore:.*indexed on the CPU")
def test_pyg_attributes_over_the_same_bytes_stay_apart():
    data = pytest.importorskip("torch_geometric.data").Data
    from featstore.integrations.pyg import NeighborLoader

    x = X + 1
    (batch,) = NeighborLoader(data(x=x, y=torch._neg_view(x), edge_index=EDGES), [1], IDS[:1])
    assert_same(batch.x, x[batch.n_id.cpu()])
    assert_same(batch.y, -batch.x)


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")
@pytest.mark.parametrize(
    "make",
    [
        IDS.to_sparse,
        (IDS > 3).to_sparse,
        EDGES.to_sparse_csr,
        lambda: torch.nested.nested_tensor([IDS]),
    ],
    ids=["coo", "mask", "csr", "nested"],
)
def test_other_layouts_are_refused(make):
    u, given = fs.UnifiedTensor(torch.arange(10), "cpu"), make()
    sampler = fs.NeighborSampler(fs.Graph.from_edge_index(EDGES), [1])
    for action in (
        *(u.__getitem__, u.gather, u.iter_chunks, fs.nn.Embedding(X)),
        lambda seeds: sampler.sample(seeds, 0),
        *(fs.Graph.from_edge_index, fs.IdMap.fit),
        lambda ids: u.__setitem__(ids, 0),
        lambda rows: u.__setitem__(IDS, rows),
    ):
        with pytest.raises(TypeError, match="must be dense"):
            action(given)
    assert_same(u[:], torch.arange(10))
    if given.layout == torch.sparse_csr:
        with pytest.raises(ValueError, match="out must be a plain"):
            u.gather(EDGES, out=given)
