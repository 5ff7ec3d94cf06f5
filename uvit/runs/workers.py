"""The processes that run jobs side by side, one job at a time in each."""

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


def run_in_worker(job: Job, folders: tuple[Path, Path], runtime: Runtime, rerun: bool) -> tuple[str, UvitError | None]:
    """What to tell the user, and the error if there was one."""
    try:
        workspace = Workspace(*folders)
        record = run(job, workspace, Machine(runtime, bar=False), rerun, wait=True)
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


def _work(slot: Connection, environment: dict[str, str]) -> None:
    gc.freeze()  # or the collector keeps searching torch's objects
    os.environ.update(environment)
    launcher: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (launcher.join(), os._exit(1)), daemon=True).start()  # no orphan keeps a lock
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            slot.send(run_in_worker(*slot.recv()))
            if torch.cuda.is_initialized():  # the other jobs on this GPU may need the memory
                gc.collect()
                torch.cuda.empty_cache()


@contextmanager
def workers(places: list[str | None]) -> Iterator[list[Any]]:
    """A connection for each place, which takes the arguments of `run_in_worker` and gives back its result."""
    context = multiprocessing.get_context("spawn")
    started = []
    slots = []
    try:
        for gpu in places:
            environment = {"UVIT_SIDE_BY_SIDE": str(len(places))}
            if gpu is not None:
                environment |= {"CUDA_VISIBLE_DEVICES": gpu, "UVIT_JOBS_ON_GPU": str(places.count(gpu))}
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, environment))
            process.start()
            started.append(process)
            theirs.close()  # so that a killed worker is seen as the end of its pipe
            slots.append(ours)
        yield list(slots)
    except BaseException:
        for process in started:
            process.terminate()
        raise
    finally:
        for slot in slots:
            slot.close()
        for process in started:
            process.join()
