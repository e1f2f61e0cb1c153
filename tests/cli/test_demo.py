import re

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cli import demo, main
from featstore.cli.demo import train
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
def test_accuracy_is_near_full_batch_training(dataset, tmp_path, name, reference, workers):
    """The references are PyG's GraphSAGE on the whole graph, as a mean of three seeds."""
    if not GPUS and (name, workers) != ("cora", 2):
        pytest.skip("takes minutes without a GPU")
    stores = [
        fs.import_data(dataset(f"{name}.npz"), out=tmp_path / str(storage), storage=storage)
        for storage in (None, "int8")
    ]
    (plain, compact), cached = fs.launch(accuracies, stores, workers=workers)[0]
    print(f"{name}, {workers} workers: {plain:.1f}%, int8 {compact:.1f}%, {cached} rows cached")
    assert plain >= reference - 2 and compact >= plain - 1
    assert 0 < cached <= len(stores[0]["feat"]) // 10 if GPUS else cached == 0


def test_a_wrong_row_fails_the_demo(tmp_path, capsys, monkeypatch):
    def damaging_launch(function, store, *args, workers):
        store.add("feat", store["feat"])[3] = -1
        return launch(function, store, *args, workers=workers)

    launch = demo.launch
    monkeypatch.setattr(demo, "launch", damaging_launch)
    fs.import_data({"x": np.ones((9, 4))}, out=tmp_path)
    assert main(["demo", "--data", str(tmp_path), "--workers", "1"]) == 1
    assert "1 WRONG of 9 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file"),
        ({"x": np.ones((0, 3))}, "needs a table 'feat' with rows"),
    ],
)
def test_bad_files_give_one_line(tmp_path, capsys, content, message):
    path = tmp_path / "data.npz"
    if content:
        np.savez(path, **content)
    assert main(["demo", "--data", str(path)]) == 1
    assert re.fullmatch(f"featstore: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("content", "unfit"),
    [
        ({"train_ids": [0]}, "valid_ids"),
        ({"y": [0, 1, -1], "train": [0], "val": [1], "test": [2]}, "test_ids"),
    ],
)
def test_rows_are_timed_where_the_split_allows_no_training(tmp_path, capsys, content, unfit):
    np.savez(tmp_path / "data.npz", **TASK | content)
    assert main(["demo", "--data", str(tmp_path / "data.npz"), "--workers", "1"]) == 0
    output = capsys.readouterr().out
    assert f"training needs {unfit} with" in output and exact_workers(output, 3) == 1
