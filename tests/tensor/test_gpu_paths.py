"""Each way to reach a GPU, forced in turn, must give the same rows."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import featstore as fs
from featstore.kernels import gather, nvrtc
from featstore.runtime.driver import CudaError, Driver
from featstore.tensor.sources.pinned import PinnedSource
from tests.support import assert_same, keep_gpu_busy, random_bits

pytestmark = pytest.mark.gpu

PLANS = {
    "plain": gather.Plan(8),
    "ordered": gather.Plan(8, buckets=1 << 14),
    "one pass": gather.Plan(gather.ONE_PASS, buckets=1 << 18),
    "shared": gather.Plan(1, buckets=1 << 14, threads=4),
}


@pytest.fixture(params=PLANS)
def forced(request, monkeypatch):
    monkeypatch.setattr(PinnedSource, "plans", lambda *_: (PLANS[request.param],))
    return request.param


@pytest.mark.parametrize(
    ("width", "dtype", "cast"),
    [
        (128, torch.float32, torch.float32),
        (100, torch.float32, torch.bfloat16),
        (301, torch.uint8, torch.uint8),
        (1, torch.int64, torch.int64),
    ],
)
def test_paths_agree(forced, width, dtype, cast):
    u = fs.UnifiedTensor(random_bits((100_003, width), dtype))
    for count in (1, 1025, 300_000):
        ids = torch.randint(-len(u), len(u), (count,))
        assert_same(u.gather(ids.cuda(), dtype=cast), u.to("cpu").gather(ids, dtype=cast))


def test_threads_take_a_share_and_the_rows_are_right(monkeypatch):
    monkeypatch.setattr(PinnedSource, "plans", lambda *_: (PLANS["shared"],))
    x, ids = torch.randn(100_000, 128), torch.randint(100_000, (1_000_000,))
    u = fs.UnifiedTensor(x)
    for _ in range(20):  # the kernel never waits, so a busy CPU can miss a call
        out = torch.full((len(ids), 128), torch.nan, device="cuda")
        assert_same(u.gather(ids, out=out), x[ids])
        if u.stats().path == "kernel+threads":
            break
    assert u.stats().path == "kernel+threads"


def test_bad_id_on_each_path(forced):
    x, ids = torch.randn(5000, 64), torch.randint(5000, (200_000,))
    u, bad = fs.UnifiedTensor(x), ids.clone()
    bad[150_000:] = 5000
    with pytest.raises(IndexError, match="id 5000 at position 150000"):
        u[bad.cuda()]
    assert_same(u[ids.cuda()], x[ids])


def test_long_lists_go_in_several_launches(forced, monkeypatch):
    monkeypatch.setattr(gather, "MAX_IDS", 4096)
    x, ids = torch.randn(5000, 3), torch.randint(5000, (10_000,))
    assert_same(fs.UnifiedTensor(x)[ids.cuda()], x[ids])


def test_threads_may_gather_at_once(forced):
    x = torch.randn(20_000, 64)
    u = fs.UnifiedTensor(x)

    def read(_):
        ids = torch.randint(len(x), (100_000,))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_same(u.gather(ids), x[ids])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(8)))


def test_ids_written_late_on_a_side_stream(forced):
    x, wanted = torch.randn(5000, 64), torch.randint(5000, (100_000,))
    u, source = fs.UnifiedTensor(x), wanted.cuda()
    ids = torch.zeros_like(source)
    u.gather(ids)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_gpu_busy()
        ids.copy_(source)
        assert_same(u.gather(ids), x[wanted])


def refuse(*_, **__):
    raise CudaError("cuMemHostRegister gave CUDA_ERROR_OUT_OF_MEMORY")


@pytest.mark.parametrize("shape", [(50_000, 100), (3, 5 << 20)])
def test_memory_that_cannot_be_pinned_is_staged(monkeypatch, shape):
    x = torch.randn(shape)
    u, ids = fs.UnifiedTensor(x), torch.randint(len(x), (2 * len(x),))
    with monkeypatch.context() as patch:
        patch.setattr(Driver, "register", refuse)
        with pytest.warns(fs.FeatstoreWarning, match="MiB.*OUT_OF_MEMORY.*ulimit -l") as caught:
            assert_same(u[ids.cuda()], x[ids])
            assert_same(u.gather(ids, dtype=torch.float16, non_blocking=True), x[ids].half())
            u[ids[:1].cuda()] = torch.ones(shape[1], device="cuda")
        assert len(caught) == 1 and u.stats().path == "staged" and (x[ids[0]] == 1).all()
        with pytest.raises(IndexError, match="position 1"):
            u.gather([0, len(x)])
        with pytest.raises(RuntimeError, match="cannot be pinned"):
            u.as_cuda()
    other = fs.UnifiedTensor(x[:2].clone())
    assert_same(other.gather([1]), x[1:2])
    assert other.stats().path == "kernel"


def test_a_mapping_that_the_driver_refuses_is_staged(tmp_path):
    path = tmp_path / "table"
    path.write_bytes(bytes(4 << 20))
    x = torch.from_file(str(path), shared=True, size=1 << 20).view(-1, 64).normal_()
    u = fs.UnifiedTensor(x)
    with pytest.warns() as caught:
        assert_same(u.gather([5, 3]), x[[5, 3]])
        if u.stats().path == "kernel":
            pytest.skip("this file system's writable mappings can be pinned")
    assert "cannot be pinned" in str(caught[0].message)
    assert torch.ones(3, device="cuda").sum() == 3


def test_without_a_compiler_rows_are_staged(monkeypatch):
    def missing(*_):
        raise CudaError("NVRTC cannot be loaded")

    monkeypatch.setattr(nvrtc, "build", missing)
    x = torch.randn(10, 7919)  # a width that no other test has compiled
    with pytest.warns(fs.FeatstoreWarning, match="NVRTC cannot be loaded"):
        assert_same(fs.UnifiedTensor(x).gather([4]), x[4:5])
