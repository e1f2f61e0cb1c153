"""The soak's checks pass on the real thing, and fail on what they are there to find."""

import importlib
import os
import subprocess
import threading

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.tensor import scatter
from tests.support import ROOT


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("soak_checks")


@pytest.fixture
def worker(checks, tmp_path, device):
    module, store = importlib.import_module("soak_worker"), checks.build(tmp_path, 2000, 0)
    checks.shared_array(tmp_path, "board", np.zeros(2, module.LINE))
    store.save(tmp_path / module.SAVED)
    return module.Worker(store, tmp_path, 0, [0], str(device))


@pytest.mark.filterwarnings("ignore::featstore.FeatstoreWarning")
def test_every_step_passes_until_a_write_skips_its_stamps(checks, worker, monkeypatch):
    worker.warm_up()
    assert worker.line["batches checked"] and worker.line["rows written"]
    monkeypatch.setattr(scatter, "announce", lambda *_: None)
    with pytest.raises(checks.Fault, match="wrong or stale"), worker.round():
        worker.take("write")


@pytest.mark.parametrize("name", ["feat", "compact", "label"])
def test_rows_must_lie_between_the_writes(checks, tmp_path, name):
    ledger, ids = checks.Ledger(tmp_path, name, nodes=10), np.array([4, 7])
    old, before = ledger.newest(ids), ledger.done[ids]
    ledger.begun[ids] += 1
    new = ledger.newest(ids)
    torn = torch.where(torch.arange(old.numel()).view(old.shape) % 2 == 0, old, new)
    ledger.check(ids, torn, before, "a read")
    for rows, least in ((torn, before + 1), (new.flip(0), before), (new + 1, before)):
        with pytest.raises(checks.Fault, match="wrong or stale"):
            ledger.check(ids, rows, least, "a read")


def test_a_false_edge_is_found(checks, tmp_path):
    graph, edges = checks.build(tmp_path, 100, 0).graph, checks.Edges(tmp_path)
    batch = fs.NeighborSampler(graph, checks.FANOUTS, edge_ids=True).sample([0, 1], 0)
    edges.check(batch)
    batch.edge_index[0, 0] ^= 1
    with pytest.raises(checks.Fault, match="false edge"):
        edges.check(batch)


def test_leaks_are_found(checks, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_PATIENCE", 0)
    holdings, ended = checks.Holdings(tmp_path, on_gpu=False), threading.Event()
    threading.Thread(target=ended.wait).start()
    fd, store = os.open(tmp_path, os.O_RDONLY), fs.FeatureStore()
    store.empty("x", 1)
    child = subprocess.Popen(["sleep", "60"])
    try:
        found = "descriptors': 2.*mappings': 1.*threads': 1.*processes': 1"
        with pytest.raises(checks.Fault, match=found):
            holdings.check()
    finally:
        child.kill()
        child.wait()
        ended.set()
        os.close(fd)
