import numpy as np
import pytest
import torch

import featstore as fs
from tests.graphs import assert_same_batches


def test_to_moves_everything_and_leaves_the_original(device):
    batch = fs.NeighborSampler(fs.Graph.from_edge_index([[1, 2], [0, 1]]), [1, 1]).sample([0], 0)
    batch["feat"], batch.labels = torch.ones(3), torch.ones(1)
    moved = batch.to(device)
    assert_same_batches([moved], [batch])
    assert moved["feat"].device == moved.labels.device == moved.blocks[0].indptr.device == device
    moved["more"] = torch.ones(3)
    assert "more" not in batch and batch["feat"].is_cpu


def test_by_hand():
    batch = fs.Batch({"a": np.array([4, 5], np.uint16), "b": [1]}, {"a": 1})
    assert batch.node_ids["a"].tolist() == [4, 5] and batch.num_seeds == {"a": 1, "b": 0}
    assert batch.blocks == []
    with pytest.raises(KeyError, match="name tables in `features`"):
        batch["feat"]
    with pytest.raises(TypeError, match="cannot be unpacked"):
        _, _ = batch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"node_ids": [0.5]}, "integers"),
        ({"node_ids": [[1]]}, "one-dimensional"),
        ({"node_ids": [1], "num_seeds": 2}, "num_seeds is 2"),
        ({"node_ids": [1], "edge_index": [[0, 0]]}, r"shape \(2, E\)"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fs.Batch(**arguments)
