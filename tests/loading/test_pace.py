"""How many blocks fetch a window."""

import time

import pytest
import torch

import featstore as fs
from featstore.loading.pace import Pace
from tests.graphs import assert_rows


@pytest.mark.parametrize("needed", [1, 4, 6, 20])
def test_it_settles_on_the_fewest_blocks_that_keep_up(needed):
    pace, chosen = Pace(), []
    for _ in range(120):
        chosen.append(pace.blocks)
        pace.note(late=pace.blocks < needed)
    settled, best = chosen[20:], min(max(needed, 3), 8)
    assert settled.count(best) >= 80 and set(settled) <= {best - 1, best}


@pytest.mark.gpu
def test_a_slow_trainer_gets_the_fewest_blocks(store):
    batches, chosen = [fs.Batch(torch.arange(500))] * 100, []
    for batch in fs.fetch(store, batches, features="feat", gpu_memory=100_000, window=2):
        assert_rows(batch, store)
        time.sleep(0.01)
        torch.cuda.synchronize()
        chosen += [pipeline._pace.blocks for pipeline in store._cards.pipelines]
    assert (chosen[0], min(chosen)) == (4, 3)
