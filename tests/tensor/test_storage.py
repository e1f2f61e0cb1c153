import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import featstore as fs
from featstore.tensor import storage as codecs
from tests.support import assert_same, run_script

KINDS = ["float16", "bfloat16", "int8"]


def add(x, storage):
    return fs.FeatureStore().add("feat", x, storage)


def bound(x, storage):
    """The error bounds that docs/storage.md states."""
    size, kind = (
        x.double().abs(),
        torch.finfo(torch.float32 if x.dtype == torch.float64 else x.dtype),
    )
    if storage == "float16":
        return size * 2**-11 * 1.001 + 2**-25 * 1.001
    if storage == "bfloat16":
        return size * 2**-8 * 1.001 + 2**-134 * 1.001
    spread = x.double().amax(0) - x.double().amin(0)
    return spread / 500 + 3 * kind.eps * size.amax(0) + kind.tiny


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    storage=st.sampled_from(KINDS),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    rows=st.integers(1, 60),
    exponents=st.lists(st.integers(-46, 38), min_size=1, max_size=12),
    shift=st.sampled_from([0, 0.5, -3, 1e4]),
    oddity=st.sampled_from(["none", "constant rows", "constant table", "outlier", "zeros"]),
    seed=st.integers(0, 2**31),
)
def test_error_bounds(storage, dtype, rows, exponents, shift, oddity, seed):
    if storage != "int8" and dtype.itemsize == 2:
        dtype = torch.float32
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, len(exponents), generator=generator, dtype=torch.float64) + shift
    x *= 10.0 ** torch.tensor(exponents, dtype=torch.float64)
    if oddity == "constant rows":
        x[::2] = x[::2, :1].clone()
    elif oddity == "constant table":
        x[:] = x[0].clone()
    elif oddity == "outlier":
        x[-1, -1] *= 1e6
    elif oddity == "zeros":
        x[::2] = 0
    top = 65504 if "float16" in (storage, str(dtype)[6:]) else 9e37
    x = x.clamp(-top, top).to(dtype)
    u = add(x, storage)
    read = u[:]
    assert read.dtype == dtype
    assert ((read.double() - x.double()).abs() <= bound(x, storage)).all()
    u[:] = read  # what was read can be written back


def test_int8_keeps_zeros_binary_features_and_constant_columns():
    x = torch.randn(500, 4) * (torch.rand(500, 4) > 0.5)
    x[:, 1], x[:, 2], x[:, 3] = x[:, 1] > 0, 0.3, -x[:, 3].abs()
    read = add(x, "int8")[:]
    assert not read[x == 0].any()
    assert_same(read[:, 1:3], x[:, 1:3])


@pytest.mark.parametrize("storage", KINDS)
def test_size_stats_and_every_way_to_read(storage, monkeypatch):
    monkeypatch.setattr(codecs, "_CHUNK", 50)
    x = torch.randn(40, 3, 4)
    u = add(x.numpy()[::-1], storage)
    read = u[:]
    assert ((read - x.flip(0)).abs() <= bound(x.flip(0), storage)).all()
    stored = x.nbytes // (4 if storage == "int8" else 2)
    assert (u.storage, u.dtype, u.nbytes, u.stored_bytes) == (storage, x.dtype, x.nbytes, stored)
    assert (u.stats().host_bytes, u.stats().bytes_saved) == (stored, x.nbytes - stored)
    for key in [3, slice(2, 9), (slice(None), 1), ([1, 2], [0, 1]), (..., 2), x > 0, (1, 2, 3)]:
        assert_same(u[key], read[key])
    assert np.array_equal(np.asarray(u), read)
    assert_same(u.to("cpu").gather([5], dtype=torch.float64), read[5:6].double())
    twins = [copy.deepcopy(u), add(u, None), add(u, storage)]
    twins += [pickle.loads(dumps(u)) for dumps in (pickle.dumps, ForkingPickler.dumps)]
    for twin in twins:
        assert twin.storage == storage
        assert_same(twin[:], read)
    for in_place in (lambda: u.host, u.as_cuda):
        with pytest.raises(ValueError, match=f"stored as {storage}"):
            in_place()


@pytest.mark.gpu
@pytest.mark.parametrize("storage", KINDS)
@pytest.mark.parametrize("width", [1, 100, 128, 1433])
def test_cpu_and_gpu_decode_to_the_same_bits(storage, width):
    x = torch.randn(700, width) * 10 ** torch.empty(width).uniform_(-42, 4)
    ids = torch.randint(700, (2000,))
    for dtype in [torch.float32, torch.float64, *[torch.float16] * (storage == "int8")]:
        u = add(x.to(dtype), storage)
        views = [u, u.cached(u.stored_bytes), u.cached(2100 + u.stored_bytes // 2, x[:, 0])]
        assert not u.to("cuda").gather(ids.cuda() + 700, non_blocking=True).any()
        for cast in (dtype, torch.bfloat16):
            for view in views:
                assert_same(view.gather(ids, dtype=cast), u.to("cpu").gather(ids, dtype=cast))


@pytest.mark.parametrize("storage", KINDS)
def test_writes_are_encoded(device, storage):
    x = torch.rand(20, 6)
    x[0], x[1] = 0, 1
    u = add(x.to(device), storage).to(device)
    for key in [[3, -1], slice(4, 8), 9, ([2, 3], slice(1, 3)), (slice(5, None), 0), x > 0.9]:
        values = torch.rand(x[key].shape)
        x[key], u[key] = values, values.to(device)
        assert (u[:] - x).abs().max() <= 2**-8


@pytest.mark.parametrize(
    ("storage", "value"),
    [("float16", 7e4), ("bfloat16", 3.4e38), ("int8", np.nan), ("int8", -np.inf), ("int8", 2e38)],
)
def test_a_value_that_cannot_be_held_is_named_and_changes_nothing(storage, value, monkeypatch):
    monkeypatch.setattr(codecs, "_CHUNK", 10)
    store, good = fs.FeatureStore(), torch.rand(30, 5)
    before = store.add("feat", good, storage)[:]
    bad = good.flip(0)
    bad[17, 3] = value
    u = store["feat"]
    for action in (
        lambda: store.add("feat", bad, storage),
        lambda: u.__setitem__(slice(None), bad),
        lambda: u.__setitem__([2, -13], bad[16:18]),
        lambda: u.__setitem__((slice(10, None), slice(2, 4)), bad[10:, 2:4]),
    ):
        with pytest.raises(ValueError, match="at row 17, column 3 cannot be stored in 'feat'"):
            action()
        assert_same(store["feat"][:], before)


def test_int8_refuses_a_write_outside_a_columns_range():
    u = add(torch.tensor([[0.0, 10], [1, 20]]), "int8")
    with pytest.raises(ValueError, match="row 0, column 0 .* holds 0 to 1"):
        u[0] = torch.tensor([1.1, 15])


def test_halves_hold_nan_and_infinity():
    read = add(torch.tensor([np.nan, -np.inf]), "float16")[:]
    assert read[0].isnan() and read[1] == -np.inf


def test_storage_types_that_do_not_apply():
    assert add(torch.ones(2).half(), "float16").storage is None
    for shape in [(0, 4), (4, 0)]:
        assert add(torch.ones(shape), "int8")[:].shape == shape
    for x, storage, message in [
        (torch.ones(2), "int4", "must be one of"),
        (torch.ones(2), torch.float16, "must be one of"),
        (torch.ones(2).long(), "int8", "floats, not torch.int64"),
        (torch.ones(2).half(), "bfloat16", "save nothing"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            add(x, storage)


def test_encoding_streams(tmp_path):
    run_script(
        tmp_path,
        """
        import resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        x = torch.rand(1, 256).expand(1 << 20, -1)  # a GiB of values in a KiB of memory
        before = peak()
        u = fs.FeatureStore().add("x", x, "int8")
        assert peak() - before < u.stored_bytes + x.numel() * 4 // 3
        """,
    )


def test_a_wider_value_is_checked_before_it_is_narrowed():
    u = add(torch.ones(3, 2), "float16")
    for value in (1e39, torch.tensor(1e300, dtype=torch.float64)):
        with pytest.raises(ValueError, match="row 1, column 0"):
            u[1] = value


def test_a_view_can_change_its_storage():
    small = add(torch.rand(5, 3).half(), "int8")
    plain = add(small, "float16")
    assert plain.storage is None
    assert_same(plain.host, small[:])
