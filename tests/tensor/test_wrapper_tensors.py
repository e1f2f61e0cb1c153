"""PyG's `Index`, which a row of an `EdgeIndex` is too, has a null address."""

import pytest
import torch

import featstore as fs
from tests.support import assert_same

Index = pytest.importorskip("torch_geometric").Index
IDS = torch.tensor([5, 3, 9, 1])


def test_as_ids(device):
    store, x, ids = fs.FeatureStore(), torch.randn(10, 4), Index(IDS.to(device))
    u = store.add("x", x).to(device)
    (batch,) = fs.fetch(store, [fs.Batch(ids)], features="x", device=device)
    for rows in (u[ids], u.gather(ids), *u.iter_chunks(ids), batch["x"], fs.nn.Embedding(x)(ids)):
        assert_same(rows.detach(), x[IDS])
    u[ids] = 0
    assert_same(u[:], x.index_fill(0, IDS, 0))


def test_as_a_table_and_as_out():
    values, out = Index(IDS.clone()), Index(torch.zeros_like(IDS))
    assert_same(fs.FeatureStore().add("ids", values)[:], IDS)
    u = fs.UnifiedTensor(values, "cpu")
    u[0] = 7
    for found in (u.gather(range(4), out=out), out.as_tensor(), values.as_tensor()):
        assert found.tolist() == [7, 3, 9, 1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_other_wrappers_are_refused():
    masked = torch.masked.masked_tensor(IDS, IDS > 3)
    u, store = fs.UnifiedTensor(torch.ones(10)), fs.FeatureStore()
    for action in (fs.UnifiedTensor, u.gather, lambda given: store.add("x", given)):
        with pytest.raises(TypeError, match="a MaskedTensor has no memory of its own"):
            action(masked)
