"""The shell command that runs a job."""

import shlex
from pathlib import Path

from uvit import locations
from uvit.jobs.kinds import Job


def launcher(script: str) -> list[str]:
    in_checkout = Path.cwd() in (locations.CHECKOUT, locations.SOURCES / "notebooks")
    return ["accelerate", "launch", *([f"uvit/{script}.py"] if in_checkout else ["-m", f"uvit.{script}"])]


def folder_flags(data_dir: str | Path | None, results_dir: str | Path | None) -> list[str]:
    given = {"--data-dir": data_dir, "--results-dir": results_dir}
    return [word for flag, folder in given.items() if folder for word in (flag, str(folder))]


def command(job: Job, experiment: str, extra: list[str]) -> str:
    if job.command:
        return shlex.join([*launcher(job.command[0]), *job.command[1:], *extra])
    parent = dict(zip(*[iter(getattr(job.subject, "command", ())[1:])] * 2, strict=True))
    chosen = ["--scale", parent["--scale"]] if "--scale" in parent else []
    chosen += ["--datasets", parent["--dataset"], "--seeds", str(job.seed)]
    return shlex.join(["uvit", "run", experiment, "--budget", job.budget, *chosen, "--job", job.id, *extra])
