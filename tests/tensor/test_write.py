import numpy as np
import pytest
import torch

import featstore as fs
from tests.support import assert_same

KEYS = [
    *(3, -1, slice(2, 7), slice(None), slice(1, 9, 3), slice(5, 5), [1, -2], [], np.array([4, 0])),
    *(torch.arange(10) % 3 == 0, torch.tensor([[1, 2], [3, 4]]), (2, 1), ([1, 2], slice(1, 3))),
    *((slice(None), 0), ([0, 1], [1, 2]), ...),
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_keys_write_as_on_a_tensor(device, key):
    x = torch.zeros(10, 4)
    u, expected = fs.UnifiedTensor(x, device), x.clone()
    shape = x[key].shape
    for values in (torch.randn(shape), torch.randn(shape[-1:]), torch.tensor(2.0)):
        expected[key] = values
        u[key] = values.to(device)
        assert_same(x, expected)


def test_values_of_other_kinds():
    x = torch.zeros(6, 2)
    u = fs.UnifiedTensor(x)
    u[[0]] = 1
    u[1] = [2, 3]
    u[[2]] = np.array([[4.0, 5.0]])[:, ::-1]
    u[[3]] = torch.ones(1, 2, requires_grad=True) * 6
    u[4:] = fs.UnifiedTensor(torch.full((2, 2), 7))
    assert x.tolist() == [[1, 1], [2, 3], [5, 4], [6, 6], [7, 7], [7, 7]]


def test_last_of_repeated_ids_wins_whole(device):
    x = torch.zeros(50, 300)
    ids = torch.randint(-50, 50, (20000,))
    values = torch.arange(20000.0)[:, None].expand(-1, 300).contiguous()
    fs.UnifiedTensor(x, device)[ids.to(device)] = values.to(device)
    last = {row % 50: position for position, row in enumerate(ids.tolist())}
    assert_same(x, values[[last[row] for row in range(50)]])


def test_values_may_overlap_the_table():
    x = torch.arange(100000).view(-1, 2)
    u, before = fs.UnifiedTensor(x), x.clone()
    u[torch.arange(1, len(x))] = x[:-1]
    assert_same(x[1:], before[:-1])
    u[:-1] = x[1:]
    assert_same(x[:-1], before[:-1])


def test_a_failed_write_changes_nothing(device):
    x = torch.zeros(10, 4, dtype=torch.int32)
    u = fs.UnifiedTensor(x, device)
    ones = torch.ones(3, 4, dtype=torch.int32, device=device)
    good, bad = (torch.tensor(ids, device=device) for ids in ([0, 1, 2], [0, 1, 10]))
    for key, values, error, message in [
        (bad, ones, IndexError, "id 10 at position 2"),
        ((bad, 0), 1, IndexError, "id 10 at position 2"),
        ((good, bad), 1, IndexError, "10"),
        (good, ones[:2], ValueError, r"shape \(2, 4\) to rows of shape \(3, 4\)"),
        (good, ones * 1.5, TypeError, "would lose values"),
        (good.float(), ones, TypeError, "integers"),
    ]:
        with pytest.raises(error, match=message):
            u[key] = values
        assert not x.any()


def test_read_only_table(device, tmp_path):
    x = np.random.rand(500, 9)
    np.save(tmp_path / "x.npy", x)
    u = fs.UnifiedTensor(np.load(tmp_path / "x.npy", mmap_mode="r"), device)
    assert np.array_equal(u[[4, 2]], x[[4, 2]])
    assert np.array_equal(u[:, 1], x[:, 1])
    assert not np.asarray(u).flags.writeable
    for action in (lambda: u.__setitem__(0, 1), lambda: u.host, u.as_cuda):
        with pytest.raises(ValueError, match="read-only"):
            action()


def test_ids_may_lie_in_the_table():
    order = torch.randperm(1000)
    u = fs.UnifiedTensor(order.clone())
    u[u] = torch.arange(1000)
    assert_same(u[:], order.argsort())
