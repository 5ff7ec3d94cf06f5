"""The shell command that runs one job of an experiment."""

import shlex
from typing import Any

from uvit.runs.job import Job


def command(job: Job, experiment: str, flags: dict[str, Any]) -> str:
    """`flags` are those with which the experiment was listed. Through accelerate, the job gets every GPU."""
    words = ["accelerate", "launch", "-m", "uvit.cli", "run", experiment]
    for name, value in ({"budget": job.budget} | flags | {"job": job.id}).items():
        if value:
            words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(words)
