import copy
import io
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import featstore as fs
from featstore.tensor import table
from tests.stores import PEOPLE, full_store
from tests.support import ROOT, assert_same, random_bits, run_script

GPUS = torch.cuda.device_count()


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), through_torch]
)
def test_pickle_and_deepcopy_take_the_values(duplicate, monkeypatch):
    monkeypatch.setattr(table, "_PICKLE_CHUNK", 100)
    x = random_bits((50, 3), torch.bfloat16)
    store = fs.FeatureStore(cpu_threads=1)
    store["paper", "x"], store["none"] = x, torch.zeros(0, 8)
    private = fs.UnifiedTensor(x.clone()[5:], "cpu")
    twin, view, alias, loose = duplicate([store, store["paper", "x"], private.to(None), private])
    store["paper", "x"][:] = private[:] = 0
    store.close()
    assert_same(twin["paper", "x"][:], x)
    assert_same(loose[:], x[5:])
    assert twin["none"].shape == (0, 8) and view.cpu_threads == 1 and loose.device.type == "cpu"
    view[0], alias[0] = 1, 2
    assert (twin["paper", "x"][0] == 1).all() and (loose[0] == 2).all()


def test_a_shallow_copy_shares_bytes_and_closes_alone():
    store = fs.FeatureStore()
    u = store.empty("x", 2)
    with copy.copy(store) as twin:
        twin["x"][0] = 1
        twin.empty("y", 2)
    copy.copy(u)[1] = 2
    assert list(store) == ["x"] and u[:].tolist() == [1, 2]


def answer(inbox, outbox):
    store, view = inbox.get(timeout=100)
    store["x"][0], view[1] = 1, 2
    store["local"] = torch.ones(1)
    outbox.put(list(store))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_handles_through_a_queue(method):
    context = multiprocessing.get_context(method)
    inbox, outbox = context.Queue(), context.Queue()
    store, shared = fs.FeatureStore(), torch.zeros(4).share_memory_()
    store.empty("x", 2)
    process = context.Process(target=answer, args=(inbox, outbox), daemon=True)
    process.start()
    inbox.put((store, fs.UnifiedTensor(shared[2:])))
    assert outbox.get(timeout=100) == ["x", "local"]
    process.join()
    assert list(store) == ["x"] and store["x"][0] == 1 and shared[3] == 2


def test_a_segment_received_twice_is_mapped_once():
    store = fs.FeatureStore()
    u = store.empty("x", 2)
    with pickle.loads(ForkingPickler.dumps(store)) as received:
        assert received["x"].host.data_ptr() == u.host.data_ptr()
    assert u[0] == 0


def test_a_private_view_has_no_handle():
    with pytest.raises(ValueError, match=r"private memory.*store\[key\] = x"):
        ForkingPickler.dumps(fs.UnifiedTensor(torch.ones(3)))


def send_and_leave(link):
    store = fs.FeatureStore()
    store.empty("x", 2)
    link.send(store)


def test_a_handle_whose_sender_has_gone():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=send_and_leave, args=(theirs,))
    process.start()
    process.join()
    with pytest.raises(RuntimeError, match="while its sender lives"):
        ours.recv()


def pickled_on(index, make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: index + 1)
        return pickle.dumps(make(f"cuda:{index}"))


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (1, "cuda:0"), (2, "cuda:1")])
def test_a_missing_gpu_is_replaced_and_remembered(monkeypatch, gpus, expected):
    x = torch.randn(5, 2)
    data = pickled_on(3, lambda device: fs.UnifiedTensor(x, device), monkeypatch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.warns(fs.FeatstoreWarning, match=f"cuda:3 .using {expected}") as caught:
        u = pickle.loads(data)
    assert len(caught) == 1 and str(u.device) == expected
    assert_same(u[:], x)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert str(pickle.loads(pickle.dumps(u)).device) == "cuda:3"


@pytest.mark.gpu
def test_a_view_for_the_next_gpu_gathers_on_this_host(monkeypatch):
    x = torch.randn(5, 2)
    data = pickled_on(GPUS, lambda device: fs.UnifiedTensor(x, device), monkeypatch)
    with pytest.warns(fs.FeatstoreWarning):
        rows = pickle.loads(data).gather([4, 0])
    assert rows.device == torch.device("cuda", 0)
    assert_same(rows, x[[4, 0]])


@pytest.mark.gpu
def test_a_gpu_pickle_loads_without_a_gpu_after_its_maker_exits(tmp_path):
    maker = """
        store, x = fs.FeatureStore(), torch.randn(1000, 33)
        views = [store.add("a", x), store.add("b", x), fs.UnifiedTensor(x, "cuda")]
        rows = [u.gather(torch.arange(1000)).cpu() for u in views]
        open("store", "wb").write(pickle.dumps(store))
        open("view", "wb").write(pickle.dumps((views[2], rows[2])))
    """
    loader = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fs.FeatstoreWarning)
            store, (u, rows) = (pickle.load(open(name, "rb")) for name in ("store", "view"))
        assert [w.category for w in caught].count(fs.FeatstoreWarning) == 2
        for view in (u, *store.values()):
            assert torch.equal(view.gather(torch.arange(1000)), rows)
    """
    run_script(tmp_path, maker, cwd=tmp_path)
    run_script(tmp_path, loader, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})


def test_version_1_pickle_opens():
    """Never regenerate this file: it stands for what users have stored."""
    store, view = pickle.loads((ROOT / "tests/data/version1.pickle").read_bytes())
    assert_same(store["feat"][:], torch.arange(12.0).view(4, 3))
    assert_same(store["paper", "label"][:], torch.tensor([1, -1]))
    assert_same(store[("a", "r", "b"), "w"][:], torch.tensor([0.5], dtype=torch.bfloat16))
    assert store["small"].storage == "int8" and store["small"][:].tolist() == [[0, 5], [255, 5]]
    assert view.device.type == "cpu" and view.cpu_threads == 0 and view[:].tolist() == [True, False]


def test_version_1_pickle_of_a_graph_opens():
    """Never regenerate this file either."""
    store, plain = pickle.loads((ROOT / "tests/data/version1-graph.pickle").read_bytes())
    assert plain.in_degrees().tolist() == [2, 0] and store.graph.num_nodes == {"a": 2, "b": 4}
    (batch,) = fs.NeighborLoader(store, {"a": [1]}, [-1], 1, edge_features="w")
    assert batch.node_ids["b"].tolist() == [3, 0]
    assert batch[("b", "rev_r", "a"), "w"].tolist() == [10, 30]


def test_version_1_pickles_of_a_training_run_open():
    """Nor this one."""
    kept = pickle.loads((ROOT / "tests/data/version1-training.pickle").read_bytes())
    batch, block, sampler = kept["batch"].to("cpu"), kept["block"], kept["sampler"]
    assert batch.node_ids.tolist() == [0, 1, 2, 3] and batch.labels.tolist() == [0]
    assert batch["feat"].tolist() == [0, 1, 2, 3] and batch.edge_ids.tolist() == [0, 1, 2]
    for own in (block, batch.blocks[1]):
        assert (own.edge_index.tolist(), own.indptr.tolist()) == ([[1, 2], [0, 0]], [0, 2])
    assert sampler.sample([0], 3).edge_ids.tolist() == [1, 1]  # edge 0 has no weight
    assert kept["stats"].rows == 4 and kept["worker"].rank == 1 and kept["memory"].total == 2

    loader = fs.NeighborLoader(kept["store"], range(4), [1], 1, shuffle=True, seed=5)
    loader.load_state_dict(kept["loader"])
    assert [own.node_ids.tolist() for own in loader] == kept["batches to come"] != []

    embedding = kept["model"][0].cpu()
    assert_same(embedding.weight, kept["weights"]["0.weight"])
    optimiser = fs.optim.Adam([embedding])
    optimiser.load_state_dict(kept["optimiser"])
    embedding(torch.tensor([1])).sum().backward()
    optimiser.step()
    assert embedding.weight.view(-1).tolist() == pytest.approx([0, -1], abs=1e-5)


def test_version_1_pickle_of_ids_and_transforms_opens():
    """Nor this one, whose tables have checksums."""
    ids, transforms = pickle.loads((ROOT / "tests/data/version1-ids.pickle").read_bytes())
    assert ids["paper"].encode([0, 2**64 - 1]).tolist() == [2, 0]
    assert ids["author"].decode([1, 0]).tolist() == ["", "Zoë"]
    made = transforms.apply(PEOPLE)
    assert made["categories"].tolist() == [[0], [1], [1], [0]]
    assert made["feat"][0].tolist() == pytest.approx([-1.6703, -1.3416, -0.7683], abs=1e-4)


def test_version_1_pickle_of_a_mapped_table_opens():
    """It holds an absolute path, so these arguments stand for it. Never change them."""
    checksum = "2cb355d0982ca0b71bfa22d3aa51cc4c"
    path = ROOT / f"tests/data/version1.fs/featstore-data/plain-{checksum}.npy"
    made = table._load(1, (4, 3), "float32", "'plain'", None, (str(path), checksum, 4096))
    assert made.raw(made.open()).view("float32").tolist() == list(range(12))


def test_a_deep_copy_frees_ids_and_transforms_from_their_folder(tmp_path):
    full_store().save(tmp_path / "store.fs")
    opened = fs.open(tmp_path / "store.fs")
    stored = pickle.dumps(copy.deepcopy((opened.ids, opened.transforms, opened.graph)))
    assert str(tmp_path).encode() in pickle.dumps(opened.ids)
    assert str(tmp_path).encode() not in stored and len(pickle.loads(stored)[0]["paper"]) == 3


def test_newer_or_damaged_pickles_are_refused():
    with pytest.raises(ValueError, match="version 99.*upgrade"):
        table._load(99, "anything")
    with pytest.raises(ValueError, match="damaged"):
        table._load(1, (4,), "float32", "'x'", None, [bytes(15)])


class Titled(fs.FeatureStore):
    title = ""


def test_a_subclass_travels_by_handle_with_what_it_adds():
    store = Titled()
    store.title = "papers"
    store.empty("x", 1)
    received = pickle.loads(ForkingPickler.dumps(store))
    received["x"][0] = 3
    assert (type(received), received.title, store["x"][0]) == (Titled, "papers", 3)
