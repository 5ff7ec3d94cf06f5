"""Which code and which machine wrote a record."""

import platform
import re
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from uvit.system.paths import CHECKOUT

LIBRARIES = ("uvit", "torch", "torchvision", "timm", "accelerate", "numpy", "pillow")


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def commit() -> str | None:
    """The checkout's commit, or the one that an installed wheel was built from; "+changes" if the code was edited."""
    if CHECKOUT is None:
        built = re.search(r"\+g([0-9a-f]+)(\.d\d+)?", _version("uvit") or "")
        return built[1] + ("+changes" if built[2] else "") if built else None
    try:
        head, changes = (
            subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout.strip()
            for arguments in (["rev-parse", "HEAD"], ["status", "--porcelain", "uvit"])
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return head + ("+changes" if changes else "")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return named[1] if named else f"{platform.machine()} {device.type}"


# Taken at import, so that it names the code that is running even if the checkout moves on.
CODE = {
    "commit": commit(),
    "versions": {"python": platform.python_version(), **{name: _version(name) for name in LIBRARIES}},
}
