import gc
import pickle

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.kernels import gather
from featstore.kernels.backend import backend_of
from featstore.tensor import cache, hotness, inputs
from featstore.tensor.sources.pinned import PinnedSource
from tests.support import assert_same, keep_gpu_busy

ROWS, WIDTH = 20_000, 100
gpu = pytest.mark.gpu


def budget_for(rows, row_bytes=4 * WIDTH):
    return rows * row_bytes + hotness.index_bytes(ROWS) + cache._OVERHEAD


@pytest.fixture
def table():
    x, store = torch.randn(ROWS, WIDTH), fs.FeatureStore()
    return x, store.add("feat", x), torch.randperm(ROWS)


def test_the_index_is_compact_and_ranks_the_hottest_rows():
    scores = np.random.default_rng(0).integers(5, size=1000)
    mask = hotness.hottest(inputs.copy(scores, "scores"), 300)
    assert set(np.flatnonzero(mask)) == set(np.argsort(-scores, kind="stable")[:300])
    index = hotness.index_of(mask)
    assert index.nbytes == hotness.index_bytes(1000) == 256
    for slot, row in enumerate(np.flatnonzero(mask).tolist()):
        bits, before = index[row // 32].tolist()
        assert bits >> row % 32 & 1 and before + (bits % 2 ** (row % 32)).bit_count() == slot


def test_a_cpu_view_reads_as_the_table_does(table):
    x, u, scores = table
    cached = u.to("cpu").cached(0.5, scores)
    cached[3] = x[3] = 1
    assert_same(cached.gather(scores), x[scores])
    assert cached.stats().cache_hits == cached.stats().cache_bytes == 0


def test_bad_arguments(table):
    _, u, scores = table
    for arguments, message in [
        (("1MiB",), r"7.6 MiB\) does not fit a budget of 1.0 MiB, so cached\(\) needs hotness"),
        (("1MiB", scores[1:]), r"each of the 20,000 rows .* shape \(19999,\)"),
        (("1MiB", torch.full((ROWS,), torch.nan)), "NaN for row 0"),
        (("1MiB", ["hot"] * ROWS), "real numbers"),
        ((1, scores), "ambiguous"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            u.cached(*arguments)


@gpu
@pytest.mark.parametrize("slots", [0, 1, 8, 5000, ROWS, 2 * ROWS])
@pytest.mark.parametrize(
    "plan",
    [
        gather.Plan(8),
        gather.Plan(8, 4096),
        gather.Plan(gather.ONE_PASS, 4096),
        gather.Plan(1, 4096, 4),
    ],
    ids=["plain", "ordered", "one pass", "shared"],
)
def test_any_size_on_any_path(table, slots, plan, monkeypatch):
    monkeypatch.setattr(PinnedSource, "plans", lambda *_: (plan,))
    x, u, scores = table
    cached = u.cached(budget_for(slots) if slots else 0, scores)
    ids = torch.randint(-ROWS, ROWS, (100_000,))
    assert_same(cached[ids.cuda()], x[ids])
    hits, stats = int((scores[ids] >= ROWS - slots).sum()), cached.stats()
    assert (stats.cached_rows, stats.cache_hits) == (min(slots, ROWS), hits)
    assert (stats.hit_rate, stats.bytes_saved) == (hits / len(ids), hits * 4 * WIDTH)
    assert stats.host_bytes == (len(ids) - hits) * 4 * WIDTH
    ids[5] = ROWS
    with pytest.raises(IndexError, match="position 5"):
        cached.gather(ids)


@gpu
def test_a_budget_too_small_for_the_index_is_said_once(table):
    x, u, scores = table
    cached = u.cached(4 * WIDTH, scores)
    with pytest.warns(fs.FeatstoreWarning, match="no room for a row") as caught:
        for _ in range(2):
            assert_same(cached.gather(scores), x[scores])
    assert len(caught) == 1


@gpu
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_writes_reach_the_cache(table, whole, shared):
    x, u, scores = table
    u = u if shared else fs.UnifiedTensor(x.clone()[:, :97].contiguous())
    x = u[:]
    cached, every = u.cached("auto" if whole else budget_for(5000), scores), torch.arange(ROWS)
    for key in [
        [int(scores.argmax())],
        scores[:900].cuda(),
        slice(100, 9000),
        (slice(None), 3),
        every,
    ]:
        assert_same(cached.gather(every), x)
        on_cpu = key.cpu() if torch.is_tensor(key) else key
        x[on_cpu] = u[key] = torch.randn(x[on_cpu].shape)
    assert_same(cached.gather(every), x)
    u.host.add_(1)
    assert not torch.equal(cached.gather(every).cpu(), x + 1), "the cache must serve some rows"
    u.invalidate()
    assert_same(cached.gather(every), x + 1)
    keep_gpu_busy()
    u.as_cuda().zero_()
    cached.invalidate()
    assert not cached.gather(every).any()


def write_and_read_in_turn(me, cached, hot):
    seen = []
    for turn in range(6):
        if turn % 2 == me.rank:
            cached[hot] = torch.full((WIDTH,), float(turn))
        torch.distributed.barrier()
        seen.append(cached.gather([hot]).unique().item())
        torch.distributed.barrier()
    return seen, cached.stats().cache_hits


def test_another_process_writes_a_cached_row(table):
    _, u, scores = table
    cached = u.cached(budget_for(100), scores)
    results = fs.launch(write_and_read_in_turn, cached, int(scores.argmax()), workers=2)
    assert results == [([0, 1, 2, 3, 4, 5], 6 if torch.cuda.device_count() else 0)] * 2


@gpu
def test_a_refill_does_not_wait_and_other_streams_wait_for_it(table):
    x, u, scores = table
    cached, ids = u.cached(budget_for(5000), scores), scores.cuda()
    outs = [cached.gather(ids, non_blocking=True) for _ in range(2)]
    u[:] = x + 1
    gc.collect()
    for _ in range(10):
        keep_gpu_busy()
    cached.gather(ids, out=outs[0], non_blocking=True)
    assert not torch.cuda.current_stream().query()
    with torch.cuda.stream(torch.cuda.Stream()):
        cached.gather(ids, out=outs[1])
    for out in outs:
        assert_same(out, x[scores] + 1)


@gpu
@pytest.mark.parametrize("whole", [False, True])
def test_a_cuda_graph_never_reads_a_stale_cache(table, whole):
    x, u, scores = table
    cached, ids = u.cached("auto" if whole else budget_for(5000), scores), scores.cuda()
    cached.gather(ids, non_blocking=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cached.gather(ids, non_blocking=True)
    u[:] = x + 1
    graph.replay()
    assert_same(out, x[scores] + 1)
    cached.gather([0])  # refills, and the graph uses the cache again
    u.host.zero_()
    graph.replay()
    assert int(out.any(1).sum()) == (ROWS if whole else 5000)


@gpu
@pytest.mark.parametrize("budget", [3_000_000, 20_000_000, 100 << 20, 256 << 20])
def test_gpu_memory_stays_within_the_budget_and_is_released(budget):
    store = fs.FeatureStore()
    cached = store.empty("feat", (1 << 20, 64)).cached(budget, torch.rand(1 << 20))
    gc.collect()
    with fs.trace("fill") as filled:
        cached.gather([0])
        cached.to("cuda").gather([0])  # shares the cache
    assert 0.9 * budget < cached.stats().cache_bytes <= filled.gpu_delta <= budget
    with fs.trace("close") as closed:
        store.close()
    assert closed.gpu_delta <= -0.9 * budget


@gpu
def test_an_explicit_budget_that_does_not_fit_raises_and_auto_shrinks(table, monkeypatch):
    x, u, scores = table
    torch.cuda.init()
    with pytest.raises(MemoryError, match=r"needs 900.0 GiB.* [\d.]+ GiB free"):
        u.cached("900GiB")
    backend = backend_of(torch.device("cuda", 0))
    empty = backend.empty

    def scarce(*size, **options):
        if isinstance(size[0], int) and size[0] > 3_000_000:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return empty(*size, **options)

    monkeypatch.setattr(backend, "empty", scarce)
    with pytest.raises(MemoryError, match="needs 5.0 MiB"):
        u.cached("5MiB", scores).gather([0])
    shrunk = u.cached("auto", scores)
    assert_same(shrunk.gather(scores), x[scores])
    assert 0 < shrunk.stats().cache_bytes <= 3_000_000


def test_a_pickle_rebuilds_its_cache(table, device):
    x, u, scores = table
    cached = u.to(device).cached(budget_for(100), scores)
    scores.zero_()
    twin = pickle.loads(pickle.dumps(cached))
    assert_same(twin.gather(torch.arange(ROWS)), x)
    assert twin.stats().cache_hits == (100 if device.type == "cuda" else 0)
