import pytest
import torch

from featstore.capturing import step
from tests.capturing.simulated import SimulatedGpu
from tests.support import skip_without_storage_counts


@pytest.fixture
def can_record(request):
    """For tests of real recordings. That a step runs uncaptured under RMM has a test of its own."""
    if request.config.getoption("--rmm"):
        pytest.skip("nothing is captured under RMM")


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """A device on which steps are captured."""
    if request.param == "simulated":
        skip_without_storage_counts()
        monkeypatch.setattr(step, "backend_for", SimulatedGpu)
        return torch.device("cpu")
    request.getfixturevalue("can_record")
    return torch.device("cuda", 0)
