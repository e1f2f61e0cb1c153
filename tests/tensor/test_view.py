import gc
import operator

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support import assert_same, run_script


def test_attributes_are_a_tensors(device):
    x = torch.zeros(7, 3, 2, dtype=torch.float16)
    u = fs.UnifiedTensor(x, device)
    assert (u.shape, u.dtype, u.ndim, u.nbytes, len(u)) == (x.shape, x.dtype, 3, 84, 7)
    assert u.device == device
    assert repr(u) == f"UnifiedTensor(shape=(7, 3, 2), dtype=torch.float16, device='{device}')"


@pytest.mark.parametrize("make", [torch.clone, lambda x: x.numpy().copy(), torch.Tensor.numpy])
def test_contiguous_input_is_not_copied(device, make):
    whole = make(torch.randn(30, 8))
    u = fs.UnifiedTensor(whole[10:20], device)
    u.gather([0])
    whole[12] = 5
    assert (u.gather([2]) == 5).all()
    u.to("cpu")[3] = 6
    u.host[4] = 7
    np.asarray(u)[5] = 8
    assert whole[13:16, 0].tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.t(),
        lambda x: x[:, ::2],
        lambda x: x[:1].expand(5, -1),
        lambda x: x.numpy()[::-1],
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.numpy().astype(">f4"),
        lambda x: np.frombuffer(b"." + x.numpy().tobytes(), "f4", offset=1),
        lambda x: torch.complex(x, x).conj(),
    ],
)
def test_other_input_is_copied_with_a_warning(device, make):
    data = make(torch.randn(30, 8))
    expected = data.resolve_conj().clone() if torch.is_tensor(data) else torch.tensor(data.tolist())
    with pytest.warns(fs.FeatstoreWarning, match="copied") as caught:
        u = fs.UnifiedTensor(data, device)
    assert [warning.filename for warning in caught] == [__file__]
    del data
    gc.collect()
    assert_same(u.gather(torch.arange(len(u))), expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1, 2], "not list"),
        (torch.tensor(1), "rank 1"),
        (torch.eye(2).to_sparse(), "dense"),
        (torch.empty(2, device="meta"), "dense"),
        (np.array(["a"]), "no type for"),
        (np.array([None]), "no type for"),
        (np.ma.array([1]), "mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fs.UnifiedTensor(data)


def test_bad_options():
    x = torch.ones(2)
    for options, message in [
        ({"device": f"cuda:{torch.cuda.device_count()}"}, "is not there"),
        ({"device": "meta"}, "CPU or a CUDA GPU"),
        ({"cpu_threads": -1}, "0 or more"),
        ({"cpu_threads": 1.5}, "int or None"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fs.UnifiedTensor(x, **options)
    with pytest.raises(RuntimeError, match="on the CPU"):
        fs.UnifiedTensor(x, "cpu").as_cuda()


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("length", [2, 100])
def test_a_view_is_not_a_tensor(length):
    u, y = fs.UnifiedTensor(torch.zeros(length, dtype=torch.int64)), torch.zeros(length, 3)
    for misuse in (lambda: torch.sum(u), lambda: torch.cat([u, u]), lambda: y[u], lambda: y.add(u)):
        with pytest.raises(TypeError, match=r"u\[:\].*u\.host"):
            misuse()
    for operation in (operator.eq, operator.ne, operator.lt, operator.add, operator.mul):
        for pair in ((u, 1), (y, u)):
            with pytest.raises(TypeError, match=r"u\[:\].*u\.host"):
                operation(*pair)
    with pytest.raises(TypeError, match="dtype="):
        u.to(torch.float16)


def test_numpy_conversion():
    x = torch.randn(4, 3)
    u = fs.UnifiedTensor(x)
    assert np.shares_memory(np.asarray(u), x.numpy())
    assert not np.shares_memory(np.array(u), x.numpy())
    assert np.array_equal(np.asarray(u, np.float64), x.double())
    assert np.asarray(fs.UnifiedTensor(x > 0)).dtype == bool
    assert np.array_equal(np.asarray(fs.UnifiedTensor(x.bfloat16())), x.bfloat16().float())


def test_stats(device):
    u = fs.UnifiedTensor(torch.zeros(10, 4), device)
    assert u.stats() == fs.Stats() and u.stats().hit_rate == 0
    u[2:5]
    before = u.stats()
    u.gather([1, 2])
    path = "cpu" if device.type == "cpu" else "kernel"
    paths = {"cpu": 5} if path == "cpu" else {"cpu": 3, "kernel": 2}
    assert u.stats() == fs.Stats(rows=5, cache_hits=0, host_bytes=80, path=path, paths=paths)
    assert before.paths == {"cpu": 3}


def test_making_a_view_does_not_start_cuda(tmp_path):
    run_script(
        tmp_path,
        """
        store = fs.FeatureStore()
        u = store.add("x", torch.ones(4, 4))
        v = u.to("cuda:0" if torch.cuda.device_count() else None)
        repr(u), u.device, u[[0]], v[1:], pickle.loads(pickle.dumps(v))
        assert not torch.cuda.is_initialized() and "cuda.bindings.nvrtc" not in sys.modules
        """,
    )
