"""DGL's own layers and loader, on our batches and tables. It runs under DGL 1.1 and 2."""

import doctest
import gc
import importlib.util
import sys
import weakref

import pytest
import torch
from torch.nn import functional

import featstore as fs
from tests.support import assert_same

dgl = pytest.importorskip("dgl")
dglnn = pytest.importorskip("dgl.nn")
adapters = importlib.import_module("featstore.integrations.dgl")

pytestmark = pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")
WRITTEN, UNUSED = ("paper", "written_by", "author"), ("venue", "cites", "paper")
COUNTS = {"paper": 120, "author": 60, "venue": 3, "alone": 2}
HAS_GRAPHBOLT = importlib.util.find_spec("dgl.graphbolt") is not None


def make_graph(typed, idtype=torch.int64):
    """Edges join nodes of one class, and a node's own features say little about it."""
    torch.manual_seed(0)

    def edges(source, target, count):
        targets = torch.randint(COUNTS[target] - 3, (count,))  # the last nodes have no edges
        return torch.randint(COUNTS[source] // 3 - 1, (count,)) * 3 + targets % 3, targets

    lists = {kind: edges(kind[0], kind[2], 900) for kind in (CITES, WRITES, WRITTEN)}
    if typed:
        graph = dgl.heterograph(lists | {UNUSED: ([], [])}, COUNTS, idtype=idtype)
    else:
        graph = dgl.graph(lists[CITES], num_nodes=COUNTS["paper"], idtype=idtype)
    for kind in graph.ntypes:
        label = torch.arange(graph.num_nodes(kind)) % 3
        feat = torch.randn(len(label), 6) + functional.one_hot(label, 6)
        graph.nodes[kind].data.update({"feat": feat, "label": label})
    for kind in graph.canonical_etypes:
        graph.edges[kind].data["feat"] = torch.rand(graph.num_edges(kind), 1)
    return graph


def load(graph, seeds, fanouts, batch_size=16, device="cpu"):
    plain = graph.is_homogeneous
    return fs.NeighborLoader(
        adapters.from_graph(graph),
        seeds if plain else {"paper": seeds},
        fanouts,
        batch_size,
        features=["feat"],
        edge_features=["edge_feat" if plain else "feat"],
        labels="label",
        device=device,
    )


def papers(by_type):
    return by_type["paper"] if isinstance(by_type, dict) else by_type


class Model(torch.nn.Module):
    def __init__(self, graph, make_layer):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            make_layer(*widths)
            if graph.is_homogeneous
            else dglnn.HeteroGraphConv({k: make_layer(*widths) for k in graph.canonical_etypes})
            for widths in ((6, 8), (8, 3))
        )

    def forward(self, blocks, rows):
        rows = dgl.apply_each(self.layers[0](blocks[0], rows), torch.tanh)
        return papers(self.layers[1](blocks[1], rows))


def sage(a, b):
    return dglnn.SAGEConv(a, b, "mean")


class Gat(dglnn.GATConv):
    def __init__(self, a, b):
        super().__init__(a, b, num_heads=2, allow_zero_in_degree=True)

    def forward(self, graph, rows):
        return super().forward(graph, rows).mean(1)


class Weighted(dglnn.SAGEConv):
    def __init__(self, a, b):
        super().__init__(a, b, "mean")

    def forward(self, graph, rows):
        return super().forward(graph, rows, edge_weight=graph.edata["feat"])


def check_blocks(blocks, graph):
    """Each block's ids name the graph's own edges, and its rows are the graph's."""
    for block in blocks:
        assert block.is_block and block.canonical_etypes == graph.canonical_etypes
        for kind in graph.canonical_etypes:
            data, (sources, targets) = block.edges[kind].data, block.edges(etype=kind)
            ends = [end[data[dgl.EID]].long() for end in graph.edges(etype=kind)]
            assert_same(block.srcnodes[kind[0]].data[dgl.NID][sources], ends[0])
            assert_same(block.dstnodes[kind[2]].data[dgl.NID][targets], ends[1])
            assert_same(data["feat"], graph.edges[kind].data["feat"][data[dgl.EID]])
    for kind in graph.ntypes:
        for side, name in (blocks[0].srcnodes, "feat"), (blocks[-1].dstnodes, "label"):
            data = side[kind].data
            assert_same(data[name], graph.nodes[kind].data[name][data[dgl.NID]])


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("layer", [sage, Gat, Weighted])
def test_all_neighbours_give_the_full_graphs_outputs_and_gradients(typed, layer):
    graph = make_graph(typed)
    model, seeds = Model(graph, layer), torch.tensor([5, 119, 40, 7])
    expected = model([graph, graph], graph.ndata["feat"])[seeds]
    (batch,) = load(graph, seeds, [-1, -1])
    blocks = batch.to_dgl()
    found = model(blocks, blocks[0].srcdata["feat"])
    torch.testing.assert_close(found, expected)
    weights = list(model.parameters())
    ours, theirs = (
        torch.autograd.grad(out.square().sum(), weights, materialize_grads=True)
        for out in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("typed", [False, True])
def test_sage_trains(typed):
    graph = make_graph(typed)
    model, loader = Model(graph, sage), load(graph, range(80), [5, 5], 40)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for blocks in (batch.to_dgl() for _ in range(8) for batch in loader):
        scores = model(blocks, blocks[0].srcdata["feat"])
        optimiser.zero_grad()
        functional.cross_entropy(scores, papers(blocks[-1].dstdata["label"])).backward()
        optimiser.step()
    right = model([graph, graph], graph.ndata["feat"]).argmax(1) == papers(graph.ndata["label"])
    assert right[80:117].float().mean() > 0.9


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    ("seeds", "fanouts"), [([3, 9, 3, 50], [3, 2, 2]), ([119], [2, 2]), ([4], [1]), ([4], [0, 2])]
)
def test_blocks_carry_what_dgls_do(device, typed, seeds, fanouts):
    graph = make_graph(typed, torch.int32)
    (batch,) = load(graph, seeds, fanouts, device=device)
    blocks = batch.to("cpu").to_dgl()
    assert len(blocks) == len(fanouts)
    assert papers(blocks[-1].dstdata[dgl.NID]).tolist() == seeds
    assert [papers(b.num_src) for b in batch.blocks] == [
        len(papers(b.srcdata[dgl.NID])) for b in blocks
    ]
    check_blocks(blocks, graph)


def test_blocks_share_the_batchs_memory():
    (batch,) = load(make_graph(False), [1, 2], [3, 3])
    block = batch.to_dgl()[0]
    indptr, indices, _ = block.adj_tensors("csc")
    for theirs, ours in (
        (indptr, batch.blocks[0].indptr),
        (indices, batch.edge_index),
        (block.srcdata["feat"], batch["feat"]),
        (block.edata["edge_feat"], batch["edge_feat"]),
    ):
        assert theirs.data_ptr() == ours.data_ptr()


def test_a_link_batch_keeps_its_labels_and_leaves_out_its_targets():
    graph = make_graph(False)
    pairs = torch.stack(graph.edges())[:, :5]
    store = adapters.from_graph(graph)
    (batch,) = fs.LinkLoader(store, pairs, [-1], 5, exclude_pairs=True, device="cpu")
    (block,) = batch.to_dgl()
    assert list(block.dstdata) == [dgl.NID] and not block.edata
    assert_same(torch.stack(block.edges()), batch.edge_index)
    assert not block.has_edges_between(*batch.pairs[:, :5]).any()


def test_batches_that_give_no_blocks(monkeypatch):
    with pytest.raises(ValueError, match="built by hand has none"):
        fs.Batch([1, 2], edge_index=[[0], [1]]).to_dgl()
    (batch,) = load(make_graph(False), [1], [3])
    batch["extra"] = torch.ones(1000)
    with pytest.raises(ValueError, match=r"batch\['extra'\] has the shape \(1000,\)"):
        batch.to_dgl()
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ImportError, match="needs DGL, which cannot be imported"):
        batch.to_dgl()


@pytest.mark.gpu
def test_a_gpu_batch_needs_a_dgl_with_cuda():
    graph = make_graph(False)
    (batch,) = load(graph, [1, 2], [3, 3], device="cuda")
    if dgl.ndarray.gpu(0).exist:
        check_blocks([block.to("cpu") for block in batch.to_dgl()], graph)
    else:
        with pytest.raises(RuntimeError, match=r'without CUDA.*batch.to\("cpu"\).*device="cpu"'):
            batch.to_dgl()


def test_from_graph_keeps_counts_names_and_edge_ids():
    store = adapters.from_graph(graph := make_graph(True))
    assert store.graph.num_nodes == COUNTS and store.graph.num_edges[UNUSED] == 0
    assert len(store) == 2 * len(COUNTS) + len(graph.etypes)
    plain = make_graph(False)
    for own in plain, plain.formats("csc"), plain.formats("csr"):
        assert list(adapters.from_graph(own)) == ["feat", "label", "edge_feat"]
        check_blocks(next(iter(load(own, [1, 2], [4]))).to_dgl(), plain)
    named = adapters.from_graph(graph.edge_type_subgraph([CITES]))
    assert named.graph.num_edges == {CITES: 900} and (CITES, "feat") in named


def test_from_graph_refuses():
    graph = make_graph(False)
    with pytest.raises(TypeError, match="must be a DGLGraph, not list"):
        adapters.from_graph([graph])
    with pytest.raises(TypeError, match="not a block"):
        adapters.from_graph(dgl.to_block(graph))
    graph.ndata["edge_feat"] = graph.ndata["feat"]
    with pytest.raises(ValueError, match=r"ndata\['edge_feat'\] and edata\['feat'\]"):
        adapters.from_graph(graph)


def dgl_loader(graph, nodes=("feat",), workers=0):
    names = {"node_feats": list(nodes), "labels": ["label"], "edge_feats": ["feat"]}
    seeds = torch.arange(40)
    if not graph.is_homogeneous:
        kinds = graph.ntypes, graph.ntypes, graph.canonical_etypes
        names = {k: dict.fromkeys(own, v) for (k, v), own in zip(names.items(), kinds, strict=True)}
        seeds = {"paper": seeds}
    sampler = dgl.dataloading.NeighborSampler(
        [3, 3], **{f"prefetch_{k}": v for k, v in names.items()}
    )
    return dgl.dataloading.DataLoader(graph, seeds, sampler, batch_size=16, num_workers=workers)


@pytest.mark.parametrize(("typed", "workers"), [(False, 0), (True, 0), (False, 1)])
def test_dgls_loader_reads_an_attached_store(typed, workers):
    graph, bare = make_graph(typed), make_graph(typed)
    store = adapters.from_graph(graph)
    for key in [key for key in store if "label" in key]:
        del store[key]  # so they come from the graph
    del bare.ndata["feat"], bare.edata["feat"]
    rows = 0
    for inputs, _, blocks in dgl_loader(adapters.attach(bare, store), workers=workers):
        check_blocks(blocks, graph)
        rows += len(papers(inputs))
    assert store[("paper", "feat") if typed else "feat"].stats().rows == rows > 40


def test_attach_refuses():
    store = adapters.from_graph(graph := make_graph(False))
    attached = adapters.attach(graph, store)
    with pytest.raises(KeyError, match="no node data 'x', and the store no table 'x'"):
        list(dgl_loader(attached, ["x"]))
    with pytest.raises(ValueError, match="'feat' has 120 rows, for 119 nodes"):
        list(dgl_loader(dgl.remove_nodes(attached, torch.tensor([0]))))
    with pytest.raises(ValueError, match="edges were removed after attach"):
        list(dgl_loader(dgl.add_edges(dgl.remove_edges(attached, torch.tensor([0])), [1], [2])))
    with pytest.raises(TypeError, match="featstore.FeatureStore, not dict"):
        adapters.attach(graph, {})


def test_dgls_loader_reads_a_storage_for_a_custom_sampler():
    class Sampler(dgl.dataloading.Sampler):
        def sample(self, graph, ids):
            return ids, dgl.LazyFeature("rows", ids)

    table = torch.randn(120, 4)
    loader = dgl.dataloading.DataLoader(make_graph(False), [7, 3, 9], Sampler(), batch_size=3)
    loader.attach_data("rows", adapters.FeatureStorage(table))
    ((_, rows),) = loader
    assert_same(rows, table[[7, 3, 9]])


def test_a_storage_fetches_between_any_devices(device):
    table, ids = torch.randn(50, 4), torch.tensor([7, 3, 7], dtype=torch.int32)
    storage = adapters.FeatureStorage(fs.UnifiedTensor(table).cached("1MiB"))
    for origin, target in ("cpu", device), (device, device), (device, "cpu"), ("cpu", device.type):
        rows = storage.fetch(ids.to(origin), target, pin_memory=True)
        assert rows.device.type == torch.device(target).type
        assert_same(rows, table[ids])
    with pytest.raises(IndexError, match="id 50 at position 0"):
        storage.fetch(torch.tensor([50]), device)


@pytest.mark.parametrize("pin_first", [False, True])
def test_pinned_rows_are_read_and_written_in_place(device, pin_first):
    tensor, ids = torch.randn(300, 5)[100:], torch.tensor([9, 0, 199], device=device)
    if pin_first:
        adapters.pin_memory_inplace(tensor=tensor)
        assert tensor.is_pinned() == bool(torch.cuda.device_count())
    rows = adapters.gather_pinned_tensor_rows(tensor=tensor, rows=ids)
    assert rows.device == device
    assert_same(rows, tensor[ids.cpu()])
    expected = tensor.index_put((ids.cpu(),), rows.cpu() + 1)
    adapters.scatter_pinned_tensor_rows(dest=tensor, rows=ids, source=rows + 1)
    assert_same(tensor, expected)
    tensor.share_memory_().mul_(2)  # moves its bytes
    assert_same(adapters.gather_pinned_tensor_rows(tensor, ids), 2 * expected[ids.cpu()])
    tensor.set_(other := torch.randn(200, 5))
    assert_same(adapters.gather_pinned_tensor_rows(tensor, ids), other[ids.cpu()])


def test_a_pin_is_shared_and_ends_on_request_or_with_its_tensor(device):
    tensor, ids = torch.randn(1000, 64), torch.tensor([3, 1], device=device)
    pin = adapters.pin_memory_inplace(tensor)
    for alias in tensor, tensor.data, tensor[:]:
        adapters.gather_pinned_tensor_rows(alias, ids)
    assert pin._view.stats().rows == 6
    pin.unpin_memory_()
    assert not tensor.is_pinned()
    assert_same(adapters.gather_pinned_tensor_rows(tensor, ids), tensor[[3, 1]])
    storage = weakref.ref(tensor.untyped_storage())
    del tensor, alias
    gc.collect()
    assert storage() is None


def test_the_pinned_helpers_refuse(device):
    tensor, ids = torch.zeros(4, 3), torch.tensor([1, 4], device=device)
    with pytest.raises(ValueError, match="dest must be dense and contiguous"):
        adapters.scatter_pinned_tensor_rows(tensor.t(), ids[:1], torch.ones(1, 4))
    with pytest.raises(ValueError, match="tensor must be on the CPU, not on meta"):
        adapters.pin_memory_inplace(tensor.to("meta"))
    with pytest.raises(TypeError, match="not UnifiedTensor; index it instead"):
        adapters.gather_pinned_tensor_rows(fs.UnifiedTensor(tensor), ids)
    with pytest.raises(IndexError, match="id 4 at position 1"):
        adapters.scatter_pinned_tensor_rows(tensor, ids, torch.ones(2, 3, device=device))
    assert not tensor.any()


def test_a_script_for_dgl_contrib_runs_with_its_import_changed(device):
    from featstore.integrations import dgl as contrib  # was: from dgl import contrib

    graph = make_graph(False)
    feat, label = graph.ndata.pop("feat"), graph.ndata.pop("label")
    feats = contrib.UnifiedTensor(feat, device=torch.device(device.type))
    labels = contrib.UnifiedTensor(input=label, device=device)
    assert feats.shape[1] == 6 and feats.device.type == device.type
    sampler = dgl.dataloading.NeighborSampler([3])
    inputs, seeds, _ = next(iter(dgl.dataloading.DataLoader(graph, [8, 2], sampler, batch_size=2)))
    for ids in inputs, inputs.to(device):
        assert feats[ids].device == ids.device
        assert_same(feats[ids], feat[inputs])
    assert labels[seeds.to(device)].tolist() == [2, 2]
    feats[seeds] = 0.0
    assert not feat[seeds].any()
    feat[seeds] = 1.0
    assert feats[seeds.to(device)].eq(1).all()


@pytest.mark.skipif(HAS_GRAPHBOLT, reason="this DGL has GraphBolt")
def test_graphbolts_classes_say_that_it_is_missing():
    for make, given in (
        (adapters.Feature, torch.ones(2)),
        (adapters.FeatureStore, fs.FeatureStore()),
    ):
        with pytest.raises(ImportError, match="needs GraphBolt, which DGL 1.* cannot import"):
            make(given)


def test_docstring_examples():
    names = {name: getattr(adapters, name) for name in adapters.__all__}
    for name in names.keys() - (set() if HAS_GRAPHBOLT else {"Feature", "FeatureStore"}):
        known = {"torch": torch, "fs": fs, "dgl": dgl, **names}
        tests = doctest.DocTestFinder().find(names[name], name, globs=known)
        assert any(test.examples for test in tests)
        assert not any(doctest.DocTestRunner().run(test).failed for test in tests)
