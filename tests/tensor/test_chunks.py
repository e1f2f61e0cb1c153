import pytest
import torch

import featstore as fs
from tests.support import assert_same


@pytest.mark.parametrize("budget", ["100KB", 0.01, "auto"])
def test_pieces_cover_the_table_or_the_ids_in_order(device, budget):
    x, ids = torch.randn(3000, 50), torch.randint(-3000, 3000, (7001,))
    u = fs.UnifiedTensor(x, device)
    pieces = list(u.iter_chunks(budget=budget))
    assert_same(torch.cat(pieces), x)
    assert pieces[0].device == device
    assert (35_000 < pieces[0].nbytes <= 50_000) if budget == "100KB" else len(pieces) == 1
    for key in (ids, ids.to(device), x[:, 0] > 0):
        pieces = u.iter_chunks(key, budget=budget, dtype=torch.float16)
        assert_same(torch.cat(list(pieces)), x[key.cpu()].half())


def test_mistakes_are_raised_before_the_first_piece():
    u = fs.UnifiedTensor(torch.ones(10, 100), "cpu")
    assert list(u.iter_chunks([])) == []
    with pytest.raises(IndexError, match="id 10 at position 5000"):
        u.iter_chunks([0] * 5000 + [10], budget="10KB")
    with pytest.raises(ValueError, match="500 B is too small.*400 B"):
        u.iter_chunks(budget=500)
    with pytest.raises(ValueError, match="one-dimensional"):
        u.iter_chunks([[0]])


@pytest.mark.gpu
def test_a_loop_stays_within_its_budget():
    u, budget = fs.FeatureStore().empty("x", (1 << 21, 64)), 64 << 20
    with fs.trace("before") as before:
        u.gather([0])
    previous = None
    for piece in u.iter_chunks(budget=budget):
        with fs.trace("both") as both:
            pass
        assert both.gpu_bytes - before.gpu_bytes <= budget
        previous = piece
    assert previous is not None
