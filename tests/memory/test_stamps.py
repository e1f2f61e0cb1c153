import numpy as np
import pytest
import torch

import featstore as fs
from featstore.memory import stamps


@pytest.mark.parametrize("shape", [(100_000, 3), (5, 10_000)])
@pytest.mark.parametrize(
    "key", [2, [-1, 0], slice(1, 3), slice(None, None, -2), ([3], 0), (slice(None), 1)], ids=str
)
@pytest.mark.parametrize("shared", [True, False])
def test_stamps_cover_every_written_byte(shape, key, shared):
    x = torch.zeros(shape[0] + 1, shape[1])[1:]
    u = fs.FeatureStore().add("x", x) if shared else fs.UnifiedTensor(x)
    marks = stamps.of(u._table.open())
    whole, before = marks.whole(), marks.snapshot()
    u[key] = 1
    written = np.flatnonzero(np.asarray(u)) * 4 + u._table.offset
    spans = marks.changes(before, marks.snapshot(), 64)
    assert marks.whole() != whole
    assert sum(((start <= written) & (written + 4 <= end)).sum() for start, end in spans) == len(
        written
    )
    if key == 2:
        assert sum(end - start for start, end in spans) < u.nbytes / 4


def test_a_failed_write_and_a_host_write_leave_the_stamp():
    u = fs.FeatureStore().empty("x", 5)
    marks = stamps.of(u._table.open())
    before = marks.whole()
    u.host[0] = 1
    with pytest.raises(IndexError):
        u[[5]] = 1
    assert marks.whole() == before
    u.invalidate()
    assert marks.whole() != before


def test_scattered_writes_are_merged_across_the_narrowest_gaps():
    u, ids = fs.FeatureStore().empty("x", 1 << 20, torch.uint8), torch.arange(70) * 14_000
    marks = stamps.of(u._table.open())
    before = marks.snapshot()
    u[ids] = 1
    spans = marks.changes(before, marks.snapshot(), 64)
    assert len(spans) == 64 and sum(end - start for start, end in spans) < len(u) / 5
    assert all(any(start <= row < end for start, end in spans) for row in ids.tolist())


def test_a_write_reaches_other_wraps_of_the_same_memory():
    array = np.zeros(1000)
    reader, writer = fs.UnifiedTensor(array), fs.UnifiedTensor(torch.from_numpy(array[500:]))
    marks = stamps.of(reader._table.open())
    before = marks.snapshot()
    writer[3] = 1
    assert marks.changes(before, marks.snapshot(), 64) == [(503 * 8, 504 * 8)]


def test_a_shared_tensors_stamps_travel_with_its_view():
    u = fs.UnifiedTensor(torch.zeros(10).share_memory_())
    marks = stamps.of(u._table.open())
    fs.launch(lambda _, view: view.__setitem__(3, 1), u, workers=1)
    assert marks.whole() != 0 and u[3] == 1


def test_a_storage_that_has_grown(device):
    x = torch.zeros(10, 4)
    old = fs.UnifiedTensor(x)
    marks = stamps.of(old._table.open())
    u, before = fs.UnifiedTensor(x.resize_(100_000, 4), device), marks.snapshot()
    u[99_999] = 1
    ((start, end),) = marks.changes(before, marks.snapshot(), 64)
    assert start <= 99_999 * 16 < end and u.gather([-1]).all()
