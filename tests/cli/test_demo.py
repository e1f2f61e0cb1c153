import re

import numpy as np
import pytest
import torch

from featstore.cli import demo, main
from tests.support import run_python

GPUS = torch.cuda.device_count()
PATH = "kernel" if GPUS else "cpu"


def exact_workers(output, rows):
    return len(re.findall(rf"exact on all {rows} rows, path {PATH}, \d+\.\d GB/s", output))


def test_generated_table():
    output = run_python("-m", "featstore", "demo").stdout
    assert exact_workers(output, "524,288") == max(1, GPUS)
    assert ("runs on the CPU" in output) == (not GPUS)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("name", "rows"), [("cora", "2,708"), ("amazon_computers", "13,752")])
def test_real_features(dataset, capsys, name, rows, workers):
    assert main(["demo", "--data", str(dataset(f"{name}.npz")), "--workers", str(workers)]) == 0
    assert exact_workers(capsys.readouterr().out, rows) == workers


def test_a_wrong_row_fails_the_demo(tmp_path, capsys, monkeypatch):
    def damaging_launch(function, store, workers):
        store["feat"][3] = -1
        return launch(function, store, workers=workers)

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
