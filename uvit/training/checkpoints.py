"""Checkpoints: one safetensors file each, written atomically, with a checksum, and the previous one kept."""

import hashlib
import json
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from uvit.system.errors import UvitError, require
from uvit.system.storage import write_atomically

FORMAT_VERSION = 2
DEFAULT_SECONDS = 120
Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]


def _checksum(tensors: dict[str, Tensor], notes: str) -> str:
    digest = hashlib.sha256(notes.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_checkpoint(path: Path) -> Checkpoint | None:
    """The tensors and the notes, or None if the file is damaged."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != _checksum(tensors, metadata["notes"]):
            return None
    except (SafetensorError, KeyError):
        return None
    notes = json.loads(metadata["notes"])
    require(notes["format_version"] <= FORMAT_VERSION, f"{path} was written by a newer uvit. Upgrade to resume it.")
    if notes["format_version"] == 1:  # it named no code and no machine
        notes["progress"].pop("corrupt")
        notes["progress"]["launches"] = [{"first_step": 0, "commit": None, "hardware": None}]
    return tensors, notes


@dataclass
class Checkpoints:
    """The checkpoints of one training, on the data that `fingerprint` names."""

    folder: Path
    fingerprint: str
    log_dir: Path
    interval: float | None = None
    newest: Path | None = field(default=None, init=False)
    saved_at: float = field(default_factory=time.monotonic, init=False)
    saving_took: float = field(default=0.0, init=False)

    def is_due(self) -> bool:
        """By default, every process waits for checkpoints at most a fiftieth of the time."""
        interval = max(DEFAULT_SECONDS, 50 * self.saving_took) if self.interval is None else self.interval
        return time.monotonic() - self.saved_at >= interval

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)

    def save(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        started = time.monotonic()
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        notes = json.dumps({"format_version": FORMAT_VERSION, "fingerprint": self.fingerprint, "progress": progress})
        path = self.folder / f"step-{progress['step']:09d}.safetensors"
        write_atomically(path, save(tensors, {"notes": notes, "checksum": _checksum(tensors, notes)}))
        for old in {*self._files(), *self.folder.glob(".*.partial")} - {path, self.newest}:
            old.unlink()
        self.newest = path
        self.saved_at = time.monotonic()
        self.saving_took = self.saved_at - started

    def load(self) -> Checkpoint | None:
        """The newest whole checkpoint's tensors and progress, or None if training has not begun."""
        for path in self._files():
            if checkpoint := read_checkpoint(path):
                tensors, notes = checkpoint
                require(
                    notes["fingerprint"] == self.fingerprint,
                    f"The data has changed since {path} was written, so the run cannot resume. "
                    "Restore the data, or delete that folder to start again.",
                )
                self.newest = path
                return tensors, notes["progress"]
            warnings.warn(f"{path} is damaged; falling back to the checkpoint before it.", stacklevel=1)
        if self._files():
            raise UvitError(f"Every checkpoint in {self.folder} is damaged. Delete that folder to start again.")
        return None
