"""What the scripts share: flags for folders and the machine, running one job, and errors without a traceback."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import tyro

from uvit import locations
from uvit.errors import UvitError
from uvit.jobs.kinds import Job
from uvit.jobs.records import Record, Results
from uvit.jobs.runner import Runner, summarise
from uvit.paper.experiments import is_published
from uvit.training.machine import Machine, Runtime

FLAG_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)


@dataclass(frozen=True, kw_only=True)
class Launch(Runtime):
    data_dir: Path | None = None
    """Default: UVIT_DATA_DIR, or data/."""
    results_dir: Path | None = None
    """Default: UVIT_RESULTS_DIR, or results/."""
    rerun: bool = False
    """Repeat a recorded job, keep both records, and print the difference."""

    def results(self) -> Results:
        return Results(locations.results_dir(self.results_dir))

    def runner(self, budget: str) -> Runner:
        # A second thread gains a demo model nothing, and on a busy machine makes it many times slower.
        machine = Machine(replace(self, threads=1) if budget == "demo" and not self.threads else self)
        return Runner(self.results(), locations.data_dir(self.data_dir), machine, is_published)


@contextmanager
def plain_errors() -> Iterator[None]:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        yield
    except UvitError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes from the last checkpoint.")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run_script(main: Any) -> None:
    with plain_errors():
        tyro.cli(main, config=FLAG_STYLE)


def difference(record: Record, results: Results, job: Job) -> str:
    """How a repeated job compares with its first record, on the same copy of the data if there is one."""
    earlier = [other for other in results.records(job) if other.name != record.name]
    if not earlier:
        return "There is no earlier record to compare with."
    first = min(earlier, key=lambda other: other.data["fingerprint"] != record.data["fingerprint"])
    pairs = {name: (first.metrics.get(name), value) for name, value in record.metrics.items()}
    lines = [f"  {name}: {a:.6g} -> {b:.6g} ({b - a:+.3g})" for name, (a, b) in pairs.items() if None not in (a, b)]
    return "\n".join([f"Against {first.name}:", *lines])


def run_job(job: Job, runner: Runner, rerun: bool) -> None:
    results, machine = runner.results, runner.machine
    before = {record.name for record in results.records(job)}
    record = runner.run(job, rerun, need_data=True)
    machine.say(summarise(record))
    if record.name in before:
        machine.say("This job was already recorded; --rerun repeats it.")
    elif before:
        machine.say(difference(record, results, job))
    machine.say(f"Record: {locations.shown(results.paths(record.name)[0])}")
    if weights := results.weights(record):
        machine.say(f"Weights: {locations.shown(weights)}")
    if record.status != "done":
        raise UvitError(f"{job.id} diverged: its loss stayed non-finite. Try a lower --lr.")
