import re

import pytest
import torch

from featstore.cli import doctor, main
from featstore.runtime import devices, placement
from featstore.runtime.driver import CudaError, Driver


def test_a_healthy_machine(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"ok +CPU gather +exact, \d", output)
    if torch.cuda.device_count():
        assert re.search(r"ok +GPU 0 gather +compiles, exact", output)
    else:
        assert re.search(r"note +GPUs +none.*\n +-> ", output)


def test_a_gpu_that_does_not_work_gets_remedies(capsys, monkeypatch):
    def broken():
        raise CudaError("the CUDA driver did not start")

    monkeypatch.setattr(devices, "gpu_count", lambda: torch.cuda.device_count() + 1)
    monkeypatch.setattr(doctor, "get_driver", broken)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"PROBLEM driver +the CUDA driver did not start\n +-> Update", output)
    assert output.count("->") >= output.count("PROBLEM")


@pytest.mark.gpu
def test_pinning_that_fails(capsys, monkeypatch):
    def refuse(*_, **__):
        raise CudaError("out of memory")

    monkeypatch.setattr(Driver, "register", refuse)
    assert main(["doctor"]) == 1
    assert re.search(r"PROBLEM GPU 0 pinning .*out of memory\n.*ulimit -l", capsys.readouterr().out)


def test_a_narrow_link_and_a_far_node(monkeypatch):
    files = {
        "current_link_speed": "16.0 GT/s PCIe",
        "current_link_width": "8",
        "max_link_speed": "32.0 GT/s PCIe",
        "max_link_width": "16",
        "numa_node": "1",
        "local_cpulist": "9000-9007",
    }
    monkeypatch.setattr(placement, "gpu_attribute", lambda _, name: files[name])
    link, numa = doctor._link(0), doctor._numa(0)
    assert link.status == numa.status == doctor.NOTE
    assert "x8" in link.text and "x16" in link.text and "node 1" in numa.remedy
