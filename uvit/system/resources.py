"""This process's share of the machine's cores and memory."""

import multiprocessing.util
import os
import sys
import tempfile
from pathlib import Path

import joblib
import psutil

from uvit.system.errors import require

LONGEST_TMPDIR = 64  # bytes: a socket's path has at most 103, and multiprocessing adds 32
CGROUPS = Path("/sys/fs/cgroup")


def worker_context() -> str | None:
    """A DataLoader's `multiprocessing_context`. A forked worker starts at once; a spawned one imports torch again."""
    if os.name == "posix" and len(os.fsencode(usual := tempfile.gettempdir())) > LONGEST_TMPDIR:
        # Workers hand tensors over through a socket. multiprocessing picks its folder once, for them too.
        tempfile.tempdir = "/tmp"
        try:
            multiprocessing.util.get_temp_dir()
        finally:
            tempfile.tempdir = usual
    return "fork" if sys.platform == "linux" else None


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
