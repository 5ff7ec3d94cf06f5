from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness import asked, tiny_job

from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.runs import scheduler
from uvit.runs.comparison import known_jobs
from uvit.runs.workspace import Workspace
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


@torch._dynamo.config.patch(recompile_limit=1)
def test_a_worker_compiles_more_models_than_torchs_limit(monkeypatch, tmp_path):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    for dim in (8, 16):
        graphs.clear()
        job = tiny_job(dim=dim, depth=1, epochs=1)
        _, error = scheduler._run_in_worker(job, (tmp_path, tmp_path), Runtime(compile=True), rerun=False)
        assert graphs and not error
