"""Independent jobs side by side, one for each core or GPU: two one-thread jobs outrun one two-thread job."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from uvit.errors import UvitError
from uvit.jobs.kinds import Job, Train
from uvit.jobs.records import Record, Results
from uvit.jobs.runner import Runner
from uvit.training.machine import Machine, Runtime, available_cores

_runner: Runner  # one in each worker process


def _start_worker(gpus: Any, results: Results, data_dir: Path, runtime: Runtime, is_published: Any) -> None:
    global _runner
    if (gpu := gpus.get()) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    _runner = Runner(results, data_dir, Machine(runtime, bar=False), is_published)


def _run_in_worker(job: Job, need_weights: bool, rerun: bool) -> Record | UvitError:
    try:
        return _runner.run(job, rerun, need_weights)
    except UvitError as error:
        return error


def run_in_parallel(
    jobs: Sequence[Job],
    results: Results,
    data_dir: Path,
    runtime: Runtime,
    is_published: Callable[[Job, Results], bool],
    processes: int | None = None,
    rerun: bool = False,
) -> Iterator[tuple[Job, Record | UvitError]]:
    """Yield each job with its record, or with the error that stopped it alone. Trainings go before their children."""
    count = torch.cuda.device_count()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    processes = processes or min(count or available_cores(), len(jobs))
    runtime = replace(runtime, threads=runtime.threads or max(1, available_cores() // processes))
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    for index in range(processes):
        queue.put(gpus[index % count] if count else None)
    children = [job for job in jobs if not isinstance(job, Train)]
    needed = [job.training for job in children if job.training and (rerun or not results.records(job))]
    trainings: dict[Job, None] = dict.fromkeys([*(job for job in jobs if isinstance(job, Train)), *needed])
    failed = set()
    with ProcessPoolExecutor(
        processes, context, _start_worker, (queue, results, data_dir, runtime, is_published)
    ) as pool:
        try:
            for wave in (trainings, children):
                runnable = [job for job in wave if job.subject not in failed]
                futures = {
                    pool.submit(_run_in_worker, job, job in needed, rerun and job in jobs): job for job in runnable
                }
                for future in as_completed(futures):
                    if isinstance(future.result(), UvitError):
                        failed.add(futures[future])
                    yield futures[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)
