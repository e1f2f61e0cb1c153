"""Runs each example. A node's own features give about 0.55, so these scores need the graph."""

import re

import pytest
import torch

from tests.support import ROOT, run_python

FOLDER = ROOT / "examples"
UNDER_TORCHRUN = ["with_torchrun.py", "with_lightning.py"]
PLAIN = sorted({path.name for path in FOLDER.glob("*.py")} - {"common.py", *UNDER_TORCHRUN})

# torch's TCP store listens on every interface, so the ranks meet in a file.
MEET_IN_A_FILE = """
import os, runpy, sys
import torch.distributed as dist

def start(backend, real=dist.init_process_group, **options):
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    real(backend, f"file://{os.getcwd()}/ranks", **options | place)

dist.init_process_group = start
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def accuracy(done):
    assert "FeatstoreWarning" not in done.stderr
    return float(re.search(r"accuracy (\d\.\d+)", done.stdout)[1])


@pytest.mark.parametrize("name", PLAIN)
def test_example_learns(name):
    assert accuracy(run_python(FOLDER / name)) > (0.8 if "link" in name else 0.9)


@pytest.mark.parametrize("name", UNDER_TORCHRUN)
def test_example_learns_under_torchrun(tmp_path, name):
    ranks = 2
    if "lightning" in name:
        pytest.importorskip("lightning")
        ranks = torch.cuda.device_count() or 2  # it gives each rank a GPU of its own
    (tmp_path / "meet.py").write_text(MEET_IN_A_FILE)
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-endpoint={tmp_path}/agents", f"--nproc-per-node={ranks}"]
    env = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = ["-m", "torch.distributed.run", *options, "meet.py", FOLDER / name]
    assert accuracy(run_python(*command, cwd=tmp_path, env=env)) > 0.9
