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
    spans = marks.changes(before, marks.snapshot())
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
