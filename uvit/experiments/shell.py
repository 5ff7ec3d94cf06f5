"""The shell command that runs a job."""

import shlex
from pathlib import Path
from typing import Any

from uvit.runs.job import Job
from uvit.system import paths

SCRIPTS = {"train": "pretrain", "probe": "transfer", "finetune": "transfer", "masks": "segment"}


def launcher(script: str) -> list[str]:
    in_checkout = Path.cwd() in (paths.CHECKOUT, paths.SOURCES / "notebooks")
    return ["accelerate", "launch", *([f"uvit/{script}.py"] if in_checkout else ["-m", f"uvit.{script}"])]


def as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        if value is not None and value is not False:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return words


def command(job: Job, experiment: str, folders: dict[str, Any]) -> str:
    if job.kind in SCRIPTS:
        return shlex.join([*launcher(SCRIPTS[job.kind]), *as_flags(job.flags | folders)])
    parent = job.training.flags if job.training else {}
    chosen = {"budget": job.budget, "scale": parent["scale"], "datasets": parent["dataset"], "seeds": job.seed}
    return shlex.join(["uvit", "run", experiment, *as_flags(chosen | {"job": job.id} | folders)])
