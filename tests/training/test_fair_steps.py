"""One job is one computation, whatever a user's block draws from and however the machine cuts its batch."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from harness import execute, put, tiny_job, trainer_for

from uvit.system.errors import UvitError
from uvit.training.machine import Machine, Runtime

BLOCKS = """
import random
import numpy as np
import torch
from uvit.models.attenfeed import UnifiedBlock

class Draws(UnifiedBlock):
    def forward(self, x):
        return super().forward(x) * (1 + np.random.rand() + random.random() + torch.rand(()))

class Normed(UnifiedBlock):
    def __init__(self, dim, num_heads):
        super().__init__(dim, num_heads)
        self.batch_norm = torch.nn.BatchNorm1d(dim)

    def forward(self, x):
        return super().forward(self.batch_norm(x.mT).mT)

class Centred(UnifiedBlock):
    def __init__(self, dim, num_heads):
        super().__init__(dim, num_heads)
        self.gate = torch.nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        return super().forward(x - self.gate * x.mean(0))
"""


@pytest.fixture(autouse=True)
def blocks(tmp_path, monkeypatch):
    put(tmp_path / "stepping.py", BLOCKS)
    monkeypatch.chdir(tmp_path)


def test_every_generator_follows_the_seed_and_the_step(tmp_path):
    job = tiny_job(arch="stepping:Draws", epochs=1)
    whole = execute(job, tmp_path / "whole")
    with pytest.raises(UvitError, match="stopped at step 1"):
        execute(job, max_minutes=0)
    np.random.seed(1)
    random.seed(1)
    resumed = execute(job)
    assert (resumed.metrics, resumed.details["weights_sha256"]) == (whole.metrics, whole.details["weights_sha256"])


@pytest.mark.parametrize(("block", "parts"), [("Normed", 1), ("Centred", 1), ("Draws", 8)])
def test_a_batch_is_cut_only_if_its_examples_are_independent(monkeypatch, block, parts):
    monkeypatch.setattr(Machine, "micro_batch", lambda *_: 8)
    assert len(trainer_for(tiny_job(arch=f"stepping:{block}")).parts) == parts


def test_a_micro_batch_that_would_change_the_result_is_refused():
    with pytest.raises(UvitError, match="statistics of its batch"):
        trainer_for(tiny_job(arch="stepping:Normed"), micro_batch=8)


@pytest.mark.parametrize(("capability", "tf32"), [((7, 0), False), ((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_tf32_is_recorded_only_where_the_gpu_has_it(monkeypatch, capability, tf32):
    machine = Machine(Runtime())
    assert machine.provenance()["tf32"] is False
    machine.device = SimpleNamespace(type="cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert machine.provenance()["tf32"] is tf32


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_a_mac_trains_on_its_cpu_unless_asked(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(PartialState, "default_device", torch.device("mps"))
    assert Machine(Runtime()).device.type == "cpu"
    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    assert Machine(Runtime()).device.type == "meta"
