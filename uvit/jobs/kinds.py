"""Jobs: frozen descriptions of one piece of work, each with an id that hashes what decides its result."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from uvit.errors import require
from uvit.models.spec import ModelSpec
from uvit.models.weights import find_file
from uvit.training.recipes import Recipe

# Raise a kind's number when a fix changes its results: its jobs, and their children, become new jobs.
REVISIONS = {"train": 1, "probe": 1, "finetune": 1, "masks": 1, "maps": 1, "histograms": 1, "layers": 1}


def _plain(value: Any) -> Any:
    """JSON for a job. None is left out, so a setting added with that default moves no id."""
    if is_dataclass(value):
        settings = {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
        identity = {"kind": value.kind, "revision": REVISIONS[value.kind]} if isinstance(value, Job) else {}
        return identity | {name: _plain(setting) for name, setting in settings.items() if setting is not None}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        rounded = float(f"{value:.12g}")  # 0.1 × 3 is 0.3, and 2.0 is 2
        return int(rounded) if rounded.is_integer() else rounded
    return value


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class External:
    """Weights that no job here made: a hub name, or the hash of a file."""

    identity: str
    source: str = field(compare=False)

    @classmethod
    def at(cls, source: str) -> "External":
        if not Path(source).expanduser().exists():
            return cls(source, source)
        file = find_file(source)
        require(file.is_file(), f"{source} holds no {file.name}")
        return cls(f"weights-{file_hash(file)[:16]}", source)


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    kind: str
    dataset: str | None
    seed: int = 0
    budget: str = field(default="", compare=False)
    command: tuple[str, ...] = field(default=(), compare=False)  # the script and flags that ask for this job

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed must be from 0 to {2**31 - 1}, not {self.seed}")

    @property
    @abstractmethod
    def subject(self) -> "Train | External | ModelSpec | str":
        """The model that the job starts from."""

    @property
    def training(self) -> "Train | None":
        """The job that trains this job's model, if one does: itself or its parent."""
        return next((job for job in (self, self.subject) if isinstance(job, Train)), None)

    @property
    def model_name(self) -> str:
        match self.subject:
            case Train() as parent:
                return f"{parent.model_name}-{parent.dataset}"
            case ModelSpec() as spec:
                return f"{spec.arch}-{spec.shape}"
            case External(identity):
                return identity
        return str(self.subject)

    def description(self) -> dict[str, Any]:
        return _plain(self)

    @cached_property
    def id(self) -> str:
        digest = hashlib.sha256(json.dumps(self.description(), sort_keys=True).encode()).hexdigest()
        name = "-".join(filter(None, [self.kind, self.model_name, self.dataset]))
        return f"{re.sub(r'[^a-z0-9_]+', '-', name.lower())[:100].strip('-')}-s{self.seed}-{digest[:10]}"


@dataclass(frozen=True, kw_only=True)
class Train(Job):
    """Train from scratch. With `holdout`, that share of the training set is scored and the test set is not."""

    kind: Literal["train"] = "train"
    model: ModelSpec
    dataset: str
    recipe: Recipe
    holdout: float | None = None

    @property
    def subject(self) -> ModelSpec:
        return self.model


@dataclass(frozen=True, kw_only=True)
class Transfer(Job):
    """Pick one of `rates` on held-out training data, then train with it on all of that data and score the test set."""

    kind: Literal["probe", "finetune"]
    parent: Train | External
    dataset: str
    recipe: Recipe
    rates: tuple[float, ...]
    holdout: float = 0.1
    img_size: int | None = None  # if not the size that the parent was trained at

    @property
    def subject(self) -> Train | External:
        return self.parent


@dataclass(frozen=True, kw_only=True)
class Measure(Job):
    """Look at a model without training it. A ModelSpec is an untrained model; a string names a trivial map."""

    kind: Literal["masks", "maps", "histograms", "layers"]
    parent: Train | External | ModelSpec | Literal["background", "blob"]
    dataset: str | None = None

    @property
    def subject(self) -> Train | External | ModelSpec | str:
        return self.parent
