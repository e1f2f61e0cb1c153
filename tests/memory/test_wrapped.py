import gc
import multiprocessing

import pytest
import torch

import featstore as fs
from tests.support import assert_same


def test_a_view_follows_share_memory(device):
    x = torch.randn(50_000, 16)
    u = fs.UnifiedTensor(x[10:], device)
    u.gather([0])
    x.share_memory_()
    x.add_(1)
    assert_same(u.gather([0, -1]), x[[10, -1]])
    assert u.host.data_ptr() == x[10:].data_ptr()


def test_a_queue_may_move_the_storage_in_mid_read(device):
    queue = multiprocessing.get_context("spawn").Queue()
    ids = torch.arange(100_000)
    for _ in range(5):
        x = torch.randn(100_000, 100)
        u, expected = fs.UnifiedTensor(x, device), x.clone()
        queue.put(x)
        for _ in range(3):
            assert_same(u.gather(ids), expected)
        assert_same(queue.get(timeout=60), expected)
        assert_same(u.gather(ids), expected)


def test_resize_raises_and_the_view_reads_on(device):
    x = torch.randn(100, 16)
    u, expected = fs.UnifiedTensor(x, device), x.clone()
    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(10**6, 16)
    assert_same(u.gather(torch.arange(100)), expected)


def test_moving_a_host_tensor_leaves_the_store_alone(device):
    x = torch.randn(100, 16)
    u = fs.FeatureStore().add("x", x).to(device)
    u.host.share_memory_().zero_()
    assert_same(u.gather(torch.arange(100)), x)


def test_a_dropped_view_leaves_nothing_on_the_storage():
    x = torch.ones(10)
    u = fs.UnifiedTensor(x)
    assert vars(x.untyped_storage())
    del u
    gc.collect()
    assert not vars(x.untyped_storage())
    assert x.share_memory_().is_shared()
