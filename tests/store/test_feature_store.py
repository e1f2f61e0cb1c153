import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.runtime import cgroups
from tests.support import assert_same

KEYS = ["feat", ("paper", "feat"), (("author", "writes", "paper"), "weight")]


def test_it_is_a_mapping_of_copies():
    store, x = fs.FeatureStore(cpu_threads=0), torch.randn(5, 3)
    for key in KEYS:
        store[key] = x
    assert list(store) == KEYS and len(store) == 3 and "other" not in store
    assert store["paper", "feat"] is store["paper", "feat"] and store["feat"].cpu_threads == 0
    store["feat"][0] = 9
    assert_same(store["paper", "feat"][:], x)
    assert store.setdefault("new", x) is store["new"]
    kept = store.pop("feat")
    assert (kept[0] == 9).all()
    for missing in (lambda: store["feat"], lambda: store.__delitem__("feat")):
        with pytest.raises(KeyError, match="no table 'feat'; the store has .*paper"):
            missing()


def test_any_layout_is_copied_without_a_warning(device):
    store, x = fs.FeatureStore(), torch.randn(6, 4)
    sources = [x.t(), x.t().to(device), x.numpy().T, torch.nn.Parameter(x.t())]
    for data in [*sources, x.numpy().T.astype(">f4"), fs.UnifiedTensor(x.t().contiguous())]:
        assert_same(store.add("x", data)[:], x.t())


def test_empty_is_zeroed_and_filled_in_place(device):
    u = fs.FeatureStore().empty("x", (3 << 20, 3), torch.int16).to(device)
    assert not np.asarray(u).any()
    u.host[-1] = 4
    assert u.gather([-1, 0]).tolist() == [[4] * 3, [0] * 3]


@pytest.mark.parametrize("key", ["", 3, ("a",), ("a", "b", "c"), (("a", "b"), "c"), ("a", 1)])
def test_bad_keys(key):
    with pytest.raises(TypeError, match="is not a key"):
        fs.FeatureStore()[key] = torch.ones(1)


def test_a_failed_replacement_keeps_the_old_table(monkeypatch):
    store = fs.FeatureStore()
    store["x"] = torch.ones(2)
    monkeypatch.setattr(cgroups, "memory_available", lambda: (3 << 20, "this process's cgroup"))
    for action, error, message in [
        (lambda: store.add("x", torch.ones(1 << 20)), MemoryError, "'x' needs 4.0 MiB.*3.0 MiB"),
        (lambda: store.add("x", "text"), TypeError, "not str"),
        (lambda: store.empty("x", (-1, 2)), ValueError, "negative"),
        (lambda: store.empty("x", ()), ValueError, "one or more"),
        (lambda: store.empty("x", (2.5,)), TypeError, "integers"),
        (lambda: store.empty("x", (2,), "float32"), TypeError, "torch.dtype"),
    ]:
        with pytest.raises(error, match=message):
            action()
        assert store["x"][:].tolist() == [1, 1]


def test_a_table_larger_than_memory():
    with pytest.raises(MemoryError, match=r"needs 4,096.0 TiB of memory, but .* has only \d"):
        fs.FeatureStore().empty("x", (2**40, 1024))


def test_replacing_a_table_by_a_wider_one(device):
    store = fs.FeatureStore()
    old = store.add("x", torch.ones(4, 2)).to(device)
    old.gather([0])
    store["x"] = torch.full((4, 9), 2.0)
    assert store["x"].to(device).gather([3]).tolist() == [[2] * 9]
    assert old.gather([3]).tolist() == [[1] * 2]


def test_closing():
    with fs.FeatureStore() as store:
        u = store.add("x", torch.arange(4))
        host, array, other = u.host, np.asarray(u), u.to("cpu")
    store.close()
    for action in (lambda: u[0], lambda: other.gather([0]), lambda: u.host, lambda: store["x"]):
        with pytest.raises(ValueError, match="is closed"):
            action()
    gc.collect()
    assert host.tolist() == array.tolist() == [0, 1, 2, 3]


def held():
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), maps.count("memfd:featstore")


@pytest.mark.parametrize("closes", [True, False])
def test_two_hundred_stores_in_turn_leak_nothing(device, closes):
    def cycle(value):
        store = fs.FeatureStore()
        u = store.add("x", torch.full((2048, 128), value)).to(device)
        assert (u.gather([0, 2047]) == value).all()
        if closes:
            store.close()
            return u

    cycle(-1)
    gc.collect()
    before = held()
    gc.disable()  # releasing must not depend on the cycle collector
    try:
        kept = [cycle(value) for value in range(200)]
        assert len(kept) == 200 and held() == before
    finally:
        gc.enable()


def test_tables_are_not_in_dev_shm():
    u = fs.FeatureStore().empty("x", 256 << 20, torch.uint8)
    start = f"{u.host.data_ptr():x}-"
    (line,) = (row for row in Path("/proc/self/maps").read_text().splitlines() if start in row)
    assert "/memfd:featstore" in line


def test_a_python_without_memfd_create(monkeypatch):
    """conda-forge builds Python against an old C library."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert fs.FeatureStore().add("x", torch.ones(2))[:].all()
