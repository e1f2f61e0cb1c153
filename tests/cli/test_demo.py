import re

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cli import demo, main
from featstore.cli.demo import data, train
from tests.support import run_python

GPUS = torch.cuda.device_count()
PATH = "kernel" if GPUS else "cpu"
TASK = {"x": np.ones((3, 2)), "edges": [[0], [1]], "y": [0, 1, 1]}


def exact_workers(output, rows):
    return len(re.findall(rf"exact on all {rows} rows, path {PATH}, \d+\.\d GB/s", output))


def test_generated_graph():
    output = run_python("-m", "featstore", "demo", "--epochs", "2").stdout
    assert exact_workers(output, "524,288") == max(1, GPUS)
    assert ("runs on the CPU" in output) == (not GPUS)
    summary = r"accuracy (.*)%, epoch time .* s, waiting for data .* s, hit rate (.*)%"
    accuracy, hit_rate = map(float, re.search(summary, output.splitlines()[-1]).groups())
    assert accuracy > 90 and hit_rate == (100 if GPUS else 0)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("name", "rows"), [("cora", "2,708"), ("amazon_computers", "13,752")])
def test_real_features(dataset, capsys, name, rows, workers):
    options = ["--workers", str(workers), "--epochs", "1", "--gpu-memory", "3MiB"]
    assert main(["demo", "--data", str(dataset(f"{name}.npz")), *options]) == 0
    output = capsys.readouterr().out
    assert exact_workers(output, rows) == workers and "test accuracy" in output


def accuracies(worker, stores):
    """The mean over three seeds for each store, and the most rows that were cached."""
    torch.set_num_threads(1)  # other tests share the cores
    runs = [
        [
            train.train(worker, own, train.Settings(None, seed, own["feat"].stored_bytes // 10))
            for seed in range(3)
        ]
        for own in stores
    ]
    means = [100 * np.mean([run.accuracy for run in own]) for own in runs]
    return means, max(run.cached_rows for own in runs for run in own)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("name", "reference"), [("cora", 80.0), ("amazon_computers", 85.2)])
def test_accuracy_is_near_full_batch_training(dataset, name, reference, workers):
    """The references are PyG's GraphSAGE on the whole graph, as a mean of three seeds."""
    features, task = data.read(dataset(f"{name}.npz"))
    stores = [fs.FeatureStore() for _ in range(2)]
    for store, storage in zip(stores, (None, "int8"), strict=True):
        store.add("feat", features, storage)
        data.fill(store, task)
    (plain, compact), cached = fs.launch(accuracies, stores, workers=workers)[0]
    print(f"{name}, {workers} workers: {plain:.1f}%, int8 {compact:.1f}%, {cached} rows cached")
    assert plain >= reference - 2 and compact >= plain - 1
    assert 0 < cached <= len(features) // 10 if GPUS else cached == 0


def test_a_wrong_row_fails_the_demo(tmp_path, capsys, monkeypatch):
    def damaging_launch(function, store, settings, workers):
        store["feat"][3] = -1
        return launch(function, store, settings, workers=workers)

    launch = demo.launch
    monkeypatch.setattr(demo, "launch", damaging_launch)
    np.savez(tmp_path / "data.npz", x=np.asfortranarray(np.ones((9, 4), ">f8")))
    assert main(["demo", "--data", str(tmp_path / "data.npz"), "--workers", "1"]) == 1
    assert "1 WRONG of 9 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"a,b\n1,2\n", "not an npz file"),
        ({"labels": np.ones(3)}, r"none of the arrays .* only \['labels'\]"),
        ({"x": np.ones((0, 3))}, "no rows"),
        ({"x": np.array([{}])}, "cannot read .*allow_pickle"),
        ({"x": np.array(["a"])}, "no type for"),
        (TASK | {"edges": [[0], [3]]}, "destination 3 at position 0"),
        (TASK | {"y": [0.5, 1, 2]}, "not whole numbers"),
        (TASK | {"y": [0, 1]}, "one numeric class for each of the 3 nodes"),
        (TASK | {"train_ids": [0]}, "lacks valid_ids and test_ids"),
        (TASK | {"train_ids": [0], "val_ids": [1], "test_ids": [7]}, "test_ids: seed 7"),
    ],
)
def test_bad_files_give_one_line(tmp_path, capsys, content, message):
    path = tmp_path / "data.npz"
    if isinstance(content, dict):
        np.savez(path, **content)
    elif content:
        path.write_bytes(content)
    assert main(["demo", "--data", str(path)]) == 1
    assert re.fullmatch(f"featstore: .*{message}.*\n", capsys.readouterr().err)
