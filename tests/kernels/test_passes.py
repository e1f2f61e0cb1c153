import numpy as np
import pytest
import torch

from featstore.kernels.passes import Runner, ids_of
from featstore.tensor import hotness
from featstore.tensor.window import Arena, RowSet


@pytest.mark.parametrize("length", [0, 1, 7, 2047, 2048, 2049, 4096, 1_000_003])
def test_scan_at_the_edges_of_tiles(device, length):
    values = torch.randint(100, (length + 1,), dtype=torch.int32)
    scanned, runner = values.to(device, copy=True), Runner(device, 3)
    assert runner.scan(scanned) == values[:-1].sum()
    assert (scanned.cpu() == values.cumsum(0) - values).all()
    assert runner.scan(scanned.fill_(2**31 - 1)) == length * (2**31 - 1)


@pytest.mark.parametrize("room", [0, 1, 1000, None])
@pytest.mark.parametrize("cached", [False, True])
def test_a_row_set_lists_each_miss_once(device, room, cached):
    rows, random = 100_003, np.random.default_rng(0)
    lists = [random.integers(rows, size=size) for size in (30_000, 0, 5)] + [np.r_[0, rows - 1]]
    hot = random.random(rows) < 0.3 * cached
    cache = torch.from_numpy(hotness.index_of(hot).view(np.int32)).to(device)
    arena = Arena(1 << 20, device)
    arena._memory.fill_(1)
    tensors = [torch.from_numpy(ids).to(device) for ids in lists]
    tensors[2] = tensors[2].int()
    found = RowSet(Runner(device, 3), tensors, rows, cache.data_ptr() * cached, arena)
    missed = np.setdiff1d(np.concatenate(lists), np.flatnonzero(hot))
    assert found.count == len(missed)
    kept = missed[:room]
    assert found.keep(len(kept), arena).tolist() == kept.tolist()
    words, expected = found.index.cpu().numpy().view(np.uint32).reshape(-1, 2), np.zeros(rows, bool)
    expected[kept] = True
    used = words[:, 0] != 0
    assert (words[:, 0] == hotness.index_of(expected)[:, 0]).all()
    assert (words[used] == hotness.index_of(expected)[used]).all()


@pytest.mark.parametrize("row_bytes", [3, 20, 48])
def test_a_row_set_takes_rows_from_an_earlier_one(device, row_bytes):
    table = torch.randint(1, 256, (5000, row_bytes), dtype=torch.uint8)
    held, wanted = torch.rand(5000) < 0.3, torch.arange(0, 5000, 3)
    index = torch.from_numpy(hotness.index_of(held.numpy()).view(np.int32)).to(device)
    earlier, rows = table[held].to(device), wanted.to(device, torch.int32)
    out, carried = earlier.new_zeros(len(rows), row_bytes), torch.tensor(0, device=device)
    Runner(device, 3).run(
        "Carry",
        len(rows),
        rows=ids_of(rows),
        struck=5000,
        row_bytes=row_bytes,
        earlier=(earlier.data_ptr(), index.data_ptr()),
        to=out.data_ptr(),
        carried=carried.data_ptr(),
    )
    assert torch.equal(out.cpu(), table[wanted] * held[wanted, None])
    assert rows.tolist() == wanted.masked_fill(held[wanted], 5000).tolist()
    assert carried == held[wanted].sum()


def test_a_wrong_number_of_fields_is_refused():
    with pytest.raises(TypeError, match="no pass Fill with 2 fields"):
        Runner(torch.device("cpu"), 1).run("Fill", 1, to=0)
