"""What the scripts and the `uvit` command share: flags for folders, running one job, and errors without a traceback."""

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from uvit.experiments.committed import publish
from uvit.runs.job import Job
from uvit.runs.records import Record
from uvit.runs.run import run
from uvit.runs.summaries import announcement, difference, summary
from uvit.runs.workspace import Workspace
from uvit.system import paths
from uvit.system.console import print_any_character
from uvit.system.errors import OutOfTime, UvitError, require
from uvit.training.machine import Machine, Runtime

FLAG_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
TRY_AGAIN = 75  # EX_TEMPFAIL: the exit status of a script that ran out of time


@dataclass(frozen=True, kw_only=True)
class Launch(Runtime):
    data_dir: Path | None = None
    """Default: UVIT_DATA_DIR, or data/."""
    results_dir: Path | None = None
    """Default: UVIT_RESULTS_DIR, or results/."""
    rerun: bool = False
    """Repeat a recorded job, keep both records, and print the difference."""

    def workspace(self) -> Workspace:
        return Workspace(self.data_dir, self.results_dir)


@contextmanager
def plain_errors() -> Iterator[None]:
    print_any_character()
    gc.freeze()  # or the collector keeps searching torch's objects: a second at exit
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        yield
    except OutOfTime as stop:
        print(stop)
        sys.exit(TRY_AGAIN)
    except UvitError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as in `uvit plan | head`
        sys.stdout = None  # or it would be flushed again at exit
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit("Stopped. If it was training, the same command resumes from the last checkpoint.")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run_script(main: Any) -> None:
    with plain_errors():
        tyro.cli(main, config=FLAG_STYLE)


def run_and_tell(job: Job, workspace: Workspace, launch: Launch) -> None:
    record = run_here(job, workspace, launch)
    require(record.status == "done", f"{job.id} diverged: its loss stayed non-finite. Try a lower --lr.")


def run_here(job: Job, workspace: Workspace, launch: Launch) -> Record:
    """Run a job in this process, together with the other ranks of its launch, and say what came of it."""
    machine = Machine(launch)
    results = workspace.results
    machine.say(announcement(job, workspace))
    rerun = launch.rerun
    before = {record.name for record in results.records(job.id)}
    if job.recipe:
        precision = machine.precision(job.recipe.precision)
        machine.say(f"{machine.ranks} × {machine.hardware}, in {precision}")
        if launch.precision == "fp16" != precision:
            machine.say(f"fp16 has no effect on {machine.device.type}.")
        rerun |= bool(launch.precision) and all(each.run["precision"] != precision for each in workspace.records(job))
    record = run(publish(job), workspace, machine, rerun)
    machine.say(summary(record))
    if record.name in before:
        machine.say(f"This job was already recorded, in {record.run['precision']}; --rerun repeats it.")
    elif before:
        machine.say(difference(record, workspace))
    machine.say(f"Record: {paths.shown(results.paths(record.name + '.json')[0])}")
    if results.weights(record):
        machine.say(f"Weights: {paths.shown(results.checked_weights(record))}")
    return record
