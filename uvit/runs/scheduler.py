"""Jobs side by side, one for each core or several on each GPU: two one-thread jobs outrun one two-thread job."""

import os
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import torch
from tqdm.auto import tqdm

from uvit.runs.job import Job
from uvit.runs.summaries import announcement
from uvit.runs.workers import workers
from uvit.runs.workspace import Workspace
from uvit.system.errors import OutOfTime, UvitError, require, require_within
from uvit.system.resources import available_cores, available_memory
from uvit.training.machine import Runtime

MOST_ON_A_GPU = 8
BYTES_FOR_A_JOB = 3e9  # of the host's memory; twice as much of a GPU's


def slots(jobs: list[Job], runtime: Runtime, processes: int | None, jobs_per_gpu: int | None) -> list[str | None]:
    """The GPU of each process that runs `jobs`, or None for each on the CPU."""
    require_within("processes", processes, 1, 1024)
    require_within("jobs_per_gpu", jobs_per_gpu, 1, 64)
    runtime.require_usable_gpu()
    count = torch.cuda.device_count()
    room = max(1, min(available_cores(), int(available_memory() / BYTES_FOR_A_JOB)))
    if runtime.wants_cpu() or not count:
        return [None] * (processes or room)
    if jobs_per_gpu is None:
        are_small = all(job.spec and job.spec.embed_dim <= 256 for job in jobs)
        fit = int(torch.cuda.get_device_properties(0).total_memory / BYTES_FOR_A_JOB / 2)
        jobs_per_gpu = max(1, min(MOST_ON_A_GPU, room // count, fit) // 2 * 2) if are_small else 1  # whole pairs
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    return [gpus[index % count] for index in range(processes or count * jobs_per_gpu)]


def _result(slot: Any) -> tuple[str, UvitError | None]:
    try:
        return slot.recv()
    except (EOFError, ConnectionError):
        raise UvitError("A job's process was killed, perhaps for want of memory. Lower --processes.") from None


def run_all(
    wanted: Callable[[], list[Job]],
    workspace: Workspace,
    runtime: Runtime,
    processes: int | None = None,
    jobs_per_gpu: int | None = None,
    rerun: bool = False,
) -> bool:
    """Run, in order, the jobs of `wanted()` that have no record. It is asked again as they finish, so that a sweep
    can grow. A job's error stops no other job, and is raised at the end. Returns whether there was time for all."""
    started: set[Job] = set()
    errors: list[UvitError] = []

    def is_due(job: Job) -> bool:
        try:
            return job not in started and (rerun or not workspace.find(job))
        except UvitError as error:
            errors.append(error)
            return False

    running: dict[Any, Job] = {}
    if waiting := list(filter(is_due, wanted())):
        places = slots(waiting, runtime, processes, jobs_per_gpu)
        if len(waiting) == 1 and not waiting[0].holdout:  # a lone job that leads to no others gets the whole machine
            places = places[:1]
        folders = workspace.data_dir, workspace.results.root
        bar = tqdm(total=len(waiting), unit="job", disable=None, smoothing=0, leave=False)
        with workers(places) as free, bar:
            while running or (waiting and not runtime.is_out_of_time()):
                for job in [] if runtime.is_out_of_time() else list(waiting):
                    # Jobs that share a training take turns, since the first of them may have to do it.
                    busy = {other.training for other in running.values()} - {None}
                    if free and job.training not in busy:
                        if job.budget != "demo":
                            bar.write(announcement(job, workspace))
                        free[0].send((job, folders, runtime, rerun))
                        running[free.pop(0)] = job
                        waiting.remove(job)
                        started.add(job)
                for slot in wait(list(running)) if running else ():
                    message, error = _result(slot)
                    del running[slot]
                    free.append(slot)
                    errors += [error] if error else []
                    bar.write(message)
                    bar.update()
                # With a time limit, a finished sweep's seeds should go before the next pair's sweep.
                if len(waiting) < len(places) or runtime.max_minutes is not None:
                    waiting = list(filter(is_due, wanted()))
                bar.total = bar.n + len(running) + len(waiting)
    failures = dict.fromkeys(str(error) for error in errors if not isinstance(error, OutOfTime))
    require(not failures, "\n".join(failures))
    return not (waiting or errors)
