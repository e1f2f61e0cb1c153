import gc

import pytest
import torch

import featstore as fs
from tests.support import assert_same, keep_gpu_busy

pytestmark = pytest.mark.gpu


@pytest.fixture
def table():
    x = torch.randn(4000, 32)
    store = fs.FeatureStore()
    u = store.add("feat", x)
    ids = torch.randint(4000, (3000,), device="cuda")
    u.gather(ids, non_blocking=True)
    torch.cuda.synchronize()
    return x, store, u, ids


def test_non_blocking_does_not_wait(table):
    x, _, u, ids = table
    out = torch.empty(len(ids), 32, device="cuda")
    gc.collect()  # another test's table, freed now, would wait for the GPU
    for _ in range(10):
        keep_gpu_busy()
    u.gather(ids, out=out, non_blocking=True)
    assert not torch.cuda.current_stream().query()
    assert_same(out, x[ids.cpu()])
    assert u.stats().path == "kernel"


def test_non_blocking_bad_id_gives_zeros_then_raises_once(table):
    x, _, u, ids = table
    ids[17], other = 2**40, u.to("cuda")
    rows = u.gather(ids, out=torch.ones(len(ids), 32, device="cuda"), non_blocking=True).cpu()
    assert not rows[17].any()
    assert_same(rows[18:], x[ids[18:].cpu()])
    assert_same(other.gather([1]), x[1:2])  # another view is not to blame
    with pytest.raises(IndexError, match=f"id {2**40} at position 17 .* 'feat'"):
        u[0]
    assert_same(u[0], x[0])
    with pytest.raises(IndexError, match="id 4000 at position 0"):
        u.gather([4000], non_blocking=True)


def test_a_dropped_views_error_does_not_reach_the_next_view(table):
    x, _, u, ids = table
    bad = torch.full_like(ids, 4000)
    keep_gpu_busy()
    u.to("cuda").gather(bad, non_blocking=True)
    following = u.to("cuda")  # takes over the dropped view's slot
    assert_same(following.gather(ids, non_blocking=True), x[ids.cpu()])
    assert following.stats().rows == len(ids)


@pytest.mark.parametrize("rows", [4000, 1 << 24])
def test_cuda_graph_replays_with_new_ids_and_values(rows):
    u = fs.FeatureStore().empty("feat", (rows, 32))
    ids = torch.randint(rows, (200_000,), device="cuda")
    u.gather(ids, non_blocking=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = u.gather(ids, non_blocking=True)
    for _ in range(2):
        ids.random_(rows)
        u[ids] = torch.randn(len(ids), 32, device="cuda")
        expected = u[ids.cpu()]
        keep_gpu_busy()
        graph.replay()
        u[ids.cpu()] = 0  # must wait for the replay
        assert_same(out, expected)


def test_capture_survives_a_dropped_view_and_refuses_a_blocking_call(table):
    x, _, u, ids = table
    doomed = fs.UnifiedTensor(torch.ones(100, 32))
    doomed.gather([0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del doomed
        with pytest.raises(RuntimeError, match="non_blocking=True"):
            u.gather(ids)
        out = u.gather(ids, non_blocking=True)
    graph.replay()
    assert_same(out, x[ids.cpu()])


def test_cpu_read_waits_for_gpu_writes(table):
    x, _, u, ids = table
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_gpu_busy()
        u.as_cuda().add_(1)
    assert_same(u[:], x + 1)
    mapped = u.as_cuda()
    for value in (2, 3):
        keep_gpu_busy()
        mapped.fill_(value)
        assert (u[[7]] == value).all()
    keep_gpu_busy()
    u[ids] = torch.zeros(len(ids), 32, device="cuda")
    assert not u[ids.cpu()].any()


def test_cpu_write_waits_for_a_queued_read(table):
    x, _, u, ids = table
    keep_gpu_busy()
    rows = u.gather(ids, non_blocking=True)
    u[:] = 0
    assert_same(rows, x[ids.cpu()])


def test_close_waits_for_queued_work(table):
    x, store, u, ids = table
    host = u.host
    keep_gpu_busy()
    rows = u.gather(ids, non_blocking=True)
    u.as_cuda().fill_(9)
    store.close()
    assert (host == 9).all()
    assert_same(rows, x[ids.cpu()])


def test_dropping_everything_waits_for_a_queued_read():
    x, ids = torch.randn(100_000, 32), torch.randint(100_000, (1000,), device="cuda")
    u = fs.UnifiedTensor(x.clone())
    u.gather(ids)
    keep_gpu_busy()
    rows = u.gather(ids, non_blocking=True)
    del u
    assert_same(rows, x[ids.cpu()])


def test_as_cuda_is_in_place_and_keeps_its_memory():
    x = torch.randn(300, 5).bfloat16()
    store = fs.FeatureStore()
    u = store.add("x", x)
    mapped = u.as_cuda()
    assert mapped.is_cuda and mapped.data_ptr() == u.host.data_ptr()
    store.close()
    del store, u
    gc.collect()
    assert_same(mapped + 0, x)


@pytest.mark.parametrize("keeps", [False, True])
def test_slow_consumer(table, keeps):
    x, _, u, _ = table
    batches = [torch.randint(4000, (3000,)) for _ in range(30)]
    sums, kept = [], []
    for ids in batches:
        rows = u.gather(ids.cuda(), non_blocking=True)
        torch.cuda._sleep(2_000_000)
        sums.append(rows.view(torch.int32).sum())
        kept += [rows] * keeps
    assert [int(total) for total in sums] == [int(x[i].view(torch.int32).sum()) for i in batches]
    for rows, ids in zip(kept, batches, strict=False):
        assert_same(rows, x[ids])
