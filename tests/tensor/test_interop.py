import gc
import weakref

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support import assert_same, keep_gpu_busy, run_script

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_cupy_ids_give_cupy_rows(cupy):
    x = np.random.rand(500, 12).astype("f4")
    u, ids = fs.UnifiedTensor(x), cupy.arange(0, 500, 7)
    picked = x[ids.get()]
    out = cupy.empty((len(ids), 12), "f2")
    for rows, expected in [
        (u[ids], picked),
        (u[ids[::-1]], picked[::-1]),
        (u[ids, 2:4], picked[:, 2:4]),
        (u[cupy.arange(500) % 7 == 0], picked),
        (u.gather(ids.astype("i4"), non_blocking=True), picked),
        (u.gather(ids, out=out), picked.astype("f2")),
        (cupy.concatenate(list(u.iter_chunks(ids, budget="2KB"))), picked),
        (u.cached("8KB", cupy.arange(500))[ids], picked),
    ]:
        assert isinstance(rows, cupy.ndarray) and np.array_equal(rows.get(), expected)
    u[ids] = cupy.ones((len(ids), 12), "f4")
    assert (x[::7] == 1).all()
    with pytest.raises(IndexError, match="id 504"):
        u[ids + 7]


def test_cupy_ids_written_late_on_cupys_stream(cupy):
    x = np.random.rand(500, 12)
    u, ids, wanted = fs.UnifiedTensor(x), cupy.zeros(500, "i8"), cupy.arange(500)
    u.gather(ids, non_blocking=True).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            keep_gpu_busy()
        cupy.copyto(ids, wanted)
        assert np.array_equal((u.gather(ids, non_blocking=True) + 0).get(), x)


def test_cupys_per_thread_stream(cupy):
    x = np.random.rand(500, 12)
    with cupy.cuda.Stream.ptds:
        assert np.array_equal(fs.UnifiedTensor(x)[cupy.arange(500)].get(), x)


def test_cupy_rows_outlive_their_stream(cupy):
    x = np.random.rand(500, 12)
    with cupy.cuda.Stream() as stream:
        rows = fs.UnifiedTensor(x)[cupy.arange(500)]
    alive = weakref.ref(stream)
    del stream
    gc.collect()
    assert alive() is not None or torch.cuda.get_allocator_backend() == "native"
    assert np.array_equal(rows.get(), x)


def test_dlpack_to_cupy_is_in_place_in_order_and_keeps_the_memory(cupy):
    x, store = torch.randn(500, 12), fs.FeatureStore()
    u, ids = store.add("x", x), torch.arange(500, device="cuda")
    out = torch.zeros(500, 12, device="cuda")
    u.gather([0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_gpu_busy()
        rows = cupy.from_dlpack(u.gather(ids, out=out, non_blocking=True))
    assert rows.data.ptr == out.data_ptr()
    assert_same(torch.from_numpy(rows.get()), x)
    mapped = cupy.from_dlpack(u.as_cuda())
    assert mapped.data.ptr == u.host.data_ptr()
    store.close()
    del u, store
    gc.collect()
    assert_same(torch.from_numpy((mapped + 0).get()), x)


def test_dlpack_to_jax(tmp_path):
    pytest.importorskip("jaxlib")
    run_script(
        tmp_path,
        """
        import gc, jax, numpy as np
        x, store = torch.randn(512, 16), fs.FeatureStore()
        u, ids = store.add("x", x), torch.arange(512, device="cuda")
        out = u.gather(ids * 0)
        np.asarray(jax.dlpack.from_dlpack(out.clone()) + 0)  # compile before the race
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            rows = jax.dlpack.from_dlpack(u.gather(ids, out=out, non_blocking=True))
        assert np.array_equal(rows + 0, x) and rows.unsafe_buffer_pointer() == out.data_ptr()
        mapped = jax.dlpack.from_dlpack(u.as_cuda())
        assert mapped.unsafe_buffer_pointer() == u.host.data_ptr()
        store.close()
        del u, store
        gc.collect()
        assert np.array_equal(mapped + 0, x)
        """,
        env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
