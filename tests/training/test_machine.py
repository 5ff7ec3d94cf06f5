import errno
import fcntl
import os
import subprocess
import sys

import pytest
import torch
from filelock import Timeout
from harness import execute, finish, put, start, tiny_job
from threadpoolctl import threadpool_info

from uvit.system import resources, storage
from uvit.system.errors import UvitError
from uvit.training import machine
from uvit.training.machine import Machine, Runtime


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_was_asked_for(tmp_path, monkeypatch):
    put(tmp_path / "nvidia-smi", "#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-1)'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    with pytest.raises(UvitError, match="has an NVIDIA GPU, but torch"):
        Runtime().require_usable_gpu()
    Runtime(cpu=True).require_usable_gpu()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    Runtime().require_usable_gpu()


def test_threads_follow_the_model_and_the_user(monkeypatch):
    monkeypatch.setattr(machine, "available_cores", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (Machine(Runtime()).threads, Machine(Runtime()).cores) == (1, 8), "loader workers go by the cores"
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert Machine(Runtime()).threads == 8 and execute(tiny_job(epochs=1)).run["threads"] == 1


@pytest.mark.parametrize("threads", [2, 1])
def test_numpy_gets_as_many_threads_as_torch(threads):
    Machine(Runtime(threads=threads))
    assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} <= {threads}


def test_the_launchers_omp_num_threads_is_told_from_the_users(tmp_path):
    script = put(tmp_path / "asked.py", "from uvit.training import machine; print('asked', machine._threads_asked())")
    unset = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    launches = [start("-m", "accelerate.commands.launch", "--cpu", script, env=each) for each in (unset, os.environ)]
    assert [finish(each).splitlines()[-1] for each in launches] == ["asked None", "asked 1"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups")
def test_the_memory_limit_heeds_cgroups_and_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    put(tmp_path / "memory.max", f"{2**31}\n")
    resources.require_memory(2**30, "", "")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UvitError, match=r"each process may use 0\.5 GiB"):
        resources.require_memory(2**30, "This", "")


def test_without_flock_a_lock_still_excludes_and_dies_with_its_holder(tmp_path, monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    monkeypatch.setattr(storage, "LEASE_SECONDS", 1)
    code = "import filelock, sys\nwith filelock.SoftFileLease(sys.argv[1], lease_duration=1): print(); input()"
    holder = start("-u", "-c", code, tmp_path / "job.lock.lease", stdin=subprocess.PIPE)
    try:
        holder.stdout.readline()
        with pytest.raises(Timeout), storage.locked(tmp_path / "job.lock", 0):
            pass
    finally:
        holder.kill()
        holder.communicate()
    with storage.locked(tmp_path / "job.lock", 5):
        assert (tmp_path / "job.lock.lease").exists()
