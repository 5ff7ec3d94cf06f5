import gc
import os
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

REAL_DATA = Path(os.environ.get("UVIT_TEST_DATA", Path(__file__).parents[2] / "shared/data")).resolve()
NEEDS = {
    "cuda": (torch.cuda.is_available(), "needs a CUDA device"),
    "real_data": (REAL_DATA.is_dir(), "needs the real images in UVIT_TEST_DATA"),
    "hub": (os.environ.get("UVIT_TEST_HUB") == "1", "downloads a public model; set UVIT_TEST_HUB=1"),
}


def pytest_collection_modifyitems(items):
    """The slow tests go first, so that no worker ends alone on one."""
    items.sort(key=lambda item: (item.path.name != "test_processes.py", not item.get_closest_marker("real_data")))


def pytest_collection_finish():
    gc.freeze()  # or every collection would search all that has been imported


def pytest_runtest_setup(item):
    for marker, (present, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not present:
            pytest.skip(f"{item.name} {reason}")


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test reads or writes the user's data, results, figures or cache."""
    for name in ("data", "results", "figures", "cache"):
        monkeypatch.setenv(f"UVIT_{name.upper()}_DIR", str(tmp_path / name))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cpu_unless_marked(request, monkeypatch):
    """A GPU rounds otherwise and saves less often, so only the tests marked `cuda` get it."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(not request.node.get_closest_marker("cuda")))
    AcceleratorState._reset_state(reset_partial_state=True)  # it keeps its first device for the life of a process


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def each_device(request, monkeypatch):
    monkeypatch.setattr("uvit.training.loop.GPU_LOG_STEPS", 1)  # so that a run can stop at any step
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # else two whole runs differ by rounding
    return request.param


@pytest.fixture
def real_data(monkeypatch, tmp_path_factory):
    """Its cache is shared by the tests, so that each data set is read once."""
    monkeypatch.setenv("UVIT_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "uvit-cache"))
    return REAL_DATA
