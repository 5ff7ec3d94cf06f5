"""The processes that run jobs side by side.

Processes that share a GPU take turns on it, and a small model leaves most of it idle. So one process runs several
jobs, each in a thread with a CUDA stream of its own, whose kernels overlap.
"""

import gc
import multiprocessing
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from uvit.runs.job import Job
from uvit.runs.run import run
from uvit.runs.summaries import difference, summary
from uvit.runs.workspace import Workspace
from uvit.system.errors import OutOfTime, UvitError
from uvit.training.machine import Machine, Runtime

JOBS_IN_A_PROCESS = 8


def run_in_worker(
    job: Job, folders: tuple[Path, Path], runtime: Runtime, rerun: bool, turn: Any = None
) -> tuple[str, UvitError | None]:
    """What to tell the user, and the error if there was one."""
    try:
        workspace = Workspace(*folders)
        record = run(job, workspace, Machine(runtime, bar=False, turn=turn), rerun, wait=True)
        return summary(record) + (f"\n{difference(record, workspace)}" if rerun else ""), None
    except OutOfTime as stop:
        return str(stop), stop
    except UvitError as error:
        return f"{job.id}: failed", error
    except torch.OutOfMemoryError:
        return f"{job.id}: failed", UvitError("A job ran out of GPU memory. Lower --jobs-per-gpu or --micro-batch.")
    except Exception:  # most likely in a user's block, whose author needs the traceback
        name = job.spec.arch if job.spec else job.id
        return f"{job.id}: failed", UvitError(f"{name} failed:\n{traceback.format_exc().rstrip()}")


def _serve(slot: Connection, turn: Any, on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            request = slot.recv()
            with turn:
                slot.send(run_in_worker(*request, turn=turn))  # type: ignore[misc]
                if on_gpu:
                    gc.collect()
                    torch.cuda.empty_cache()


def _work(slots: list[Connection], environment: dict[str, str]) -> None:
    gc.freeze()  # or the collector keeps searching torch's objects
    os.environ.update(environment)
    launcher: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (launcher.join(), os._exit(1)), daemon=True).start()  # no orphan keeps a lock
    shared = threading.Lock(), "UVIT_JOBS_ON_GPU" in environment
    for slot in slots[1:]:
        threading.Thread(target=_serve, args=(slot, *shared), daemon=True).start()
    _serve(slots[0], *shared)


def _processes(places: list[str | None]) -> list[tuple[str | None, int]]:
    """Each process's GPU, and how many jobs it runs at once."""
    processes: list[tuple[str | None, int]] = []
    for gpu in dict.fromkeys(places):
        jobs = places.count(gpu)
        count = jobs if gpu is None else -(-jobs // JOBS_IN_A_PROCESS)
        processes += [(gpu, len(range(index, jobs, count))) for index in range(count)]
    return processes


@contextmanager
def workers(places: list[str | None]) -> Iterator[list[Any]]:
    """A connection for each place, which takes the arguments of `run_in_worker` and gives back its result."""
    context = multiprocessing.get_context("spawn")
    processes = _processes(places)
    started = []
    slots: list[tuple[int, Any]] = []
    try:
        for gpu, jobs in processes:
            environment = {"UVIT_SIDE_BY_SIDE": str(len(processes))}
            if gpu is not None:
                environment |= {"CUDA_VISIBLE_DEVICES": gpu, "UVIT_JOBS_ON_GPU": str(places.count(gpu))}
            ours, theirs = zip(*(context.Pipe() for _ in range(jobs)), strict=True)
            started.append(context.Process(target=_work, args=(theirs, environment)))
            started[-1].start()
            for connection in theirs:
                connection.close()  # so that a killed worker is seen as the end of its pipes
            slots += enumerate(ours)
        yield [slot for _, slot in sorted(slots, key=lambda numbered: numbered[0])]
    except BaseException:
        for process in started:
            process.terminate()
        raise
    finally:
        for _, slot in slots:
            slot.close()
        for process in started:
            process.join()
