"""This process's share of the machine's cores and memory."""

import os
import sys
from pathlib import Path

import joblib
import psutil

from uvit.system.errors import require

# A forked loader worker starts at once; a spawned one imports torch again.
WORKER_START = "fork" if sys.platform == "linux" else None
CGROUPS = Path("/sys/fs/cgroup")


def sharers() -> int:
    """The processes of this launch on this machine: its ranks, or the jobs that run side by side."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(os.environ.get("UVIT_SIDE_BY_SIDE", 1))


def available_cores() -> int:
    return joblib.cpu_count()  # heeds affinity and cgroups


def available_memory() -> int:
    """In bytes: the machine's, or the least limit on a cgroup that holds this process."""
    limits = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for file in (CGROUPS / folder / "memory.max", CGROUPS / "memory" / folder / "memory.limit_in_bytes"):
                if file.is_file() and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)


def require_memory(size: float, what: str, remedy: str) -> None:
    limit = available_memory() / 2 / sharers()
    require(
        size <= limit,
        f"{what} would take {size / 2**30:,.1f} GiB of memory; each process may use {limit / 2**30:.1f} GiB. {remedy}",
    )
