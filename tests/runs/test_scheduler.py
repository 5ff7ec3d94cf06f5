import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from harness import asked, execute, put, tiny_job

from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.runs import scheduler
from uvit.runs.comparison import known_jobs
from uvit.runs.workers import run_in_worker
from uvit.runs.workspace import Workspace
from uvit.system.errors import OutOfTime, UvitError
from uvit.system.storage import locked
from uvit.training.machine import Runtime


@pytest.mark.parametrize(
    ("flags", "jobs_per_gpu", "each"), [({"dataset": "cifar10"}, None, 8), ({"budget": "paper"}, None, 1), ({}, 3, 3)]
)
def test_small_models_share_a_gpu(monkeypatch, flags, jobs_per_gpu, each):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    monkeypatch.setattr(scheduler, "available_cores", lambda: 32)
    monkeypatch.setattr(scheduler, "available_memory", lambda: 128e9)
    assert scheduler.slots([asked(**flags)], Runtime(), None, jobs_per_gpu) == ["4", "6"] * each


def test_the_two_models_of_a_pair_run_together():
    listed = entries("table2", Selection(BUDGETS["paper"], Workspace(), seeds=(0, 1)))
    jobs = known_jobs(listed, lambda job: None)
    assert len(jobs) == 24
    for first, second in zip(jobs[::2], jobs[1::2], strict=True):
        assert (first.dataset, first.model.shape, first.seed) == (second.dataset, second.model.shape, second.seed)


FAILS_LATER = """
from uvit.models.attenfeed import UnifiedBlock

class Block(UnifiedBlock):
    calls = 0

    def forward(self, x, **keywords):
        self.calls += self.training
        if self.calls > 12:
            raise KeyError("the author's slip")
        return super().forward(x, **keywords)
"""


def test_an_exception_in_one_job_stops_no_other_and_shows_its_traceback(tmp_path, monkeypatch):
    put(tmp_path / "fails_later.py", FAILS_LATER)
    monkeypatch.chdir(tmp_path)
    jobs = [tiny_job(arch="fails_later:Block"), tiny_job(epochs=1)]
    with pytest.raises(UvitError, match=r'(?s)fails_later\.py", line 10, in forward.*KeyError: "the author'):
        scheduler.run_all(lambda: jobs, Workspace(), Runtime(), processes=1)
    assert [bool(Workspace().find(job)) for job in jobs] == [False, True]


def test_a_job_that_another_launch_is_running_is_waited_for_and_not_repeated(monkeypatch, capsys):
    monkeypatch.setattr("uvit.runs.run.LOCK_SECONDS", 0.01)
    job, workspace = tiny_job(epochs=1), Workspace()
    folders = workspace.data_dir, workspace.results.root

    def launch(**runtime):
        return run_in_worker(job, folders, Runtime(**runtime), False)

    with ThreadPoolExecutor() as pool:
        with locked(workspace.results.root / f"checkpoints/locks/{job.id}.lock"):
            assert isinstance(launch(max_minutes=0)[1], OutOfTime)
            second = pool.submit(launch)
            while "waiting for another launch" not in capsys.readouterr().out:
                assert not second.done()
                time.sleep(0.01)
            first = execute(job, workspace.results.root / "elsewhere")
            workspace.results.write(first, published=False)
        assert second.result()[1] is None
    assert [each.run["finished"] for each in workspace.records(job)] == [first.run["finished"]]
