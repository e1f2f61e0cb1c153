import copy
import pickle

import pytest
import torch

import featstore as fs
from tests.graphs import plain_store
from tests.support import assert_same


@pytest.fixture
def embedding(device):
    return fs.nn.Embedding(fs.FeatureStore().add("emb", torch.randn(50, 2, 3)).to(device))


def test_rows_are_fresh_and_only_training_keeps_gradients(embedding, device):
    cached = fs.nn.Embedding(embedding.table.cached("1MiB"))
    ids, optimiser = torch.tensor([[3, -1], [3, 0]]), fs.optim.SGD([embedding], lr=1)
    before, view = embedding.weight.clone(), embedding.table.cached("1MiB")
    assert_same(view.gather(ids), before[ids])
    rows = embedding(ids)
    ids.zero_()
    assert rows.device == device and rows.shape == (2, 2, 2, 3)
    rows.mul_(2).sum().backward()
    optimiser.step()
    before[[0, 3, 49]] -= torch.tensor([2.0, 4, 2]).view(3, 1, 1)
    with torch.no_grad():
        assert_same(found := cached(range(50)), before)
    assert not found.requires_grad and cached.table.stats().cached_rows == 0
    assert_same(view.gather(range(50)), before)
    assert not embedding.requires_grad_(False)(ids).requires_grad
    with pytest.raises(IndexError, match="id 50 at position 1 is out of range for 'emb'"):
        cached([0, 50])


def test_a_gradient_is_safe_from_a_parameter_that_shares_it(embedding, device):
    other, before = (
        torch.zeros(1, 2, 3, device=device, requires_grad=True),
        embedding.weight.clone(),
    )
    optimiser = fs.optim.SGD([embedding], lr=1)
    ((other + embedding([7])) * 3).sum().backward()
    other.grad.zero_()
    optimiser.step()
    assert_same(embedding.weight[7], before[7] - 3)


def test_state_dict_has_the_table_itself(embedding):
    model = torch.nn.ModuleDict({"emb": embedding, "out": torch.nn.Linear(3, 1)})
    state, address = model.state_dict(), embedding.weight.data_ptr()
    assert state["emb.weight"].data_ptr() == address and len(list(model.parameters())) == 2
    model.load_state_dict(state)
    model.load_state_dict(state | {"emb.weight": torch.ones(50, 2, 3)})
    assert embedding.weight.data_ptr() == address and embedding([4]).eq(1).all()
    for wrong, message in [
        (state | {"emb.weight": torch.zeros(2, 3)}, "size mismatch for emb.weight"),
        (state | {"emb.bias": torch.zeros(1)}, "Unexpected.*emb.bias"),
        ({key: own for key, own in state.items() if "out" in key}, "Missing.*emb.weight"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(wrong)
    assert embedding.weight.eq(1).all()


def test_a_subclass_keeps_parameters_and_hooks_of_its_own(embedding):
    class Projected(fs.nn.Embedding):
        def __init__(self, table):
            super().__init__(table)
            self.gain, self.out = torch.nn.Parameter(torch.ones(1)), torch.nn.Linear(3, 1)

    module = Projected(embedding.table).double().requires_grad_(False)
    assert {(own.dtype, own.requires_grad) for own in module.parameters()} == {
        (torch.double, False)
    }
    state = module.state_dict()
    assert list(state) == ["weight", "gain", "out.weight", "out.bias"]
    module._register_load_state_dict_pre_hook(lambda own, *_: own.update(gain=own.pop("old")))
    module.load_state_dict(state | {"old": torch.zeros(1)})
    assert module.gain.item() == 0


def test_moves_and_copies(embedding, device):
    assert embedding.cpu()([1]).is_cpu
    rows = embedding.to(device).half()([1])
    assert rows.device == device
    assert_same(rows, embedding.weight[1:2].half())
    for other in (copy.deepcopy(embedding), pickle.loads(pickle.dumps(embedding))):
        optimiser = fs.optim.SGD([other], lr=1)
        other([1]).sum().backward()
        optimiser.step()
        assert_same(other.weight[1], embedding.weight[1] - 1)


def test_one_without_an_optimiser_says_so_once(embedding):
    with pytest.warns(fs.FeatstoreWarning, match="has no optimiser") as told:
        for _ in range(4):
            embedding([1]).sum().backward()
    assert len(told) == len(embedding._gradients) == 1


def test_tables_that_cannot_learn(tmp_path):
    store = fs.FeatureStore()
    store.update(plain=torch.rand(4, 4), double=torch.rand(4, 4).double())
    store.add("small", torch.rand(4, 4), "float16")
    store.save(tmp_path / "store")
    with pytest.raises(ValueError, match="'small' is stored as float16, in which small steps"):
        fs.nn.Embedding(store["small"])
    with pytest.raises(TypeError, match="needs a float32 table, and 'double' is torch.float64"):
        fs.nn.Embedding(store["double"])
    with pytest.raises(ValueError, match="read-only, so it cannot be trained.*writable=True"):
        fs.nn.Embedding(fs.open(tmp_path / "store")["plain"])


def test_loaders_refuse_a_table_that_learns():
    store = plain_store()[0]
    earlier = fs.NeighborLoader(store, [0], [1], 1, features="feat")
    embedding = fs.nn.Embedding(store["feat"].host[5:])
    for action in (
        lambda: list(earlier),
        lambda: fs.NeighborLoader(copy.copy(store), [0], [1], 1, features="feat"),
        lambda: fs.fetch(store, [], labels="feat"),
    ):
        with pytest.raises(ValueError, match="'feat' is trained by an Embedding"):
            action()
    embedding.requires_grad_(False)
    assert len(list(earlier)) == 1
