import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each of pytest-xdist's workers gets simulated GPUs of its own.
    if "SIMCARD_STATE" in os.environ:
        os.environ["SIMCARD_STATE"] += os.environ.get("PYTEST_XDIST_WORKER", "")


def pytest_itemcollected(item):
    if any(map(item.get_closest_marker, ("two_gpus", "simulated", "real_gpu"))):
        item.add_marker("cuda")


def pytest_runtest_setup(item):
    simulated = "SIMCARD_STATE" in os.environ
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; `make test-cuda` simulates one")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    if item.get_closest_marker("simulated") and not simulated:
        pytest.skip("needs the simulated GPU")
    if simulated and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    """Real data that is not ours to distribute."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return SHARED / "data"


@pytest.fixture(autouse=True)
def _plain_convolutions(monkeypatch):
    """TF32 and cuDNN's choice of kernels would swamp the differences that tests look for."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def forked_workers(monkeypatch):
    """For data sets that do not pickle. From Python 3.14, workers are not forked by default."""
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "fork")
