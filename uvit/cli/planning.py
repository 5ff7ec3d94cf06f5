"""What is left of some experiments, what it will cost, and running it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from uvit.cli.launch import Launch, run_here
from uvit.experiments.committed import jobs_of
from uvit.experiments.shell import command
from uvit.runs.comparison import Entry
from uvit.runs.estimates import Stopwatch, flops
from uvit.runs.job import Job
from uvit.runs.records import Record
from uvit.runs.scheduler import run_all, slots
from uvit.runs.workspace import Workspace
from uvit.system.errors import require
from uvit.system.resources import available_cores
from uvit.training.machine import Machine


@dataclass(frozen=True, kw_only=True)
class Schedule(Launch):
    processes: int | None = None
    """How many jobs at once. Default: --jobs-per-gpu on each GPU, or else one for each core."""
    jobs_per_gpu: int | None = None
    """Default: up to 8 small models, as cores and memory allow, or one large one."""
    dry_run: bool = False
    """Time a few steps of each model, print the hours and the absent data sets, and train nothing."""


@dataclass
class Plan:
    experiments: dict[str, list[Entry]]
    workspace: Workspace
    strict: bool = True  # otherwise any copy's record counts where the data is not here
    ids: tuple[str, ...] = ()  # only the jobs whose id holds one of these

    def __post_init__(self) -> None:
        self.known: dict[Job, str] = {}  # with the first experiment that lists each
        self.later: dict[Job, str] = {}  # stand-ins for the jobs whose learning rate waits for a sweep
        for name, listed in self.experiments.items():
            for entry in listed:
                for jobs, found in zip((self.known, self.later), entry.jobs(self._find), strict=True):
                    jobs.update((job, name) for job in self._chosen(found) if job not in jobs)
        require(self.known or not self.ids, f"No job's id holds {' or '.join(self.ids)}; `uvit plan` lists them")
        self.left = {job: name for job, name in self.known.items() if not self._find(job)}

    def _chosen(self, jobs: list[Job]) -> list[Job]:
        return [job for job in jobs if not self.ids or any(part in job.id for part in self.ids)]

    def _find(self, job: Job) -> Record | None:
        if self.workspace.has_data(job):
            return self.workspace.find(job)
        return None if self.strict else next(reversed(self.workspace.results.records(job.id)), None)

    def _absent(self) -> str:
        jobs = [each for job in self.known for each in (job, job.training) if each]
        return ", ".join(dict.fromkeys(str(job.dataset) for job in jobs if not self.workspace.has_data(job)))

    def _print_total(self) -> None:
        if absent := self._absent():
            counted = "" if self.strict else " Their jobs count as done if any copy has a record."
            print(f"Data sets that are not in {self.workspace.data_dir}: {absent}.{counted}")
        words = [f"{len(self.left)} of {len(self.known)} jobs to run"]
        if self.later:
            words.append(f"and then {len(self.later)} that wait for the searches")
        if cost := sum(flops(job, self.workspace) for job in (*self.left, *self.later)):
            words.append(f"{cost:.1e} FLOPs")
        print(", ".join(words) + ".", flush=True)

    def print_commands(self, flags: dict[str, Any]) -> None:
        for job, experiment in self.left.items():
            print(command(job, experiment, flags))

    def print_jobs(self, flags: dict[str, Any]) -> None:
        for job, experiment in self.known.items():
            record = self._find(job)
            cost = flops(job, self.workspace)
            begun = any(self.workspace.results.work_folder(job).rglob("step-*.safetensors"))
            state = record.status if record else "partial" if begun else "missing"
            print(f"{state:8} {f'{cost:.1e} FLOPs' if cost else 'not costed':>14}  {job.id}")
            print(f"    {command(job, experiment, flags)}")
        self._print_total()

    def print_hours(self, schedule: Schedule) -> None:
        """Times a few steps of each distinct model. Jobs that would share a GPU are timed alone, and added up."""
        if jobs := [*self.left.items(), *self.later.items()]:
            places = slots([job for job, _ in jobs], schedule, schedule.processes, schedule.jobs_per_gpu)[: len(jobs)]
            devices = len(places) if places[0] is None else len(set(places))
            machine = Machine(schedule)
            machine.cores = max(1, available_cores() // devices)
            machine.set_threads()
            # With more threads than their share of the cores, jobs take turns.
            at_once = min(devices, max(1, available_cores() / machine.threads)) if places[0] is None else devices
            threads = f", {machine.threads} threads each" if places[0] is None and machine.threads > 1 else ""
            stopwatch = Stopwatch(self.workspace, machine)
            print(f"On {machine.hardware}, {len(places)} jobs at a time{threads}, without the time to decode images:")
            for name in dict.fromkeys(name for _, name in jobs):
                hours = sum(stopwatch.seconds(job) for job, owner in jobs if owner == name) / at_once / 3600
                duration = f"{hours:,.1f} hours" if hours >= 1 else f"{max(1, round(60 * hours))} min"
                print(f"  {name}: about {duration}", flush=True)
        self._print_total()

    def carry_out(self, schedule: Schedule) -> bool:
        """Returns whether there was time for every job."""
        workspace = self.workspace
        listed = [entry for each in self.experiments.values() for entry in each]
        is_a_typo = schedule.data_dir and not workspace.data_dir.is_dir() and self._absent()
        require(not is_a_typo, f"The data folder {workspace.data_dir} was not found. It should hold {is_a_typo}.")

        def wanted() -> list[Job]:
            return self._chosen(jobs_of(listed, workspace))

        is_one_job = len(self.ids) == 1 and [job.id for job in self.known] == [*self.ids]
        if is_one_job or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._run_in_turn(wanted, schedule)
            return True
        print(f"Already recorded: {len(self.known) - len(self.left)} of {len(self.known)} jobs.", flush=True)
        places = schedule.processes, schedule.jobs_per_gpu
        finished = run_all(wanted, workspace, schedule, *places, schedule.rerun)
        print("All done." if finished else "Out of time. Everything is saved, and the same command goes on.")
        return finished

    def _run_in_turn(self, wanted: Callable[[], list[Job]], schedule: Schedule) -> None:
        """Each job on all the processes of this launch, as a script would run it."""
        done: set[Job] = set()
        while waiting := [job for job in wanted() if job not in done]:
            run_here(waiting[0], self.workspace, schedule)
            done.add(waiting[0])
