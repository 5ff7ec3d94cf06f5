"""A job: the frozen description of one piece of work, with an id that hashes all that decides its result."""

import hashlib
import json
import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from uvit.models.architectures import ARCHITECTURES
from uvit.models.spec import ModelSpec
from uvit.models.user_blocks import import_block
from uvit.models.weights import embedded_config, find_file
from uvit.system.errors import require, require_within
from uvit.system.storage import file_hash
from uvit.training.recipes import Recipe

Kind = Literal["train", "probe", "finetune", "masks", "maps", "histograms", "layers", "branches"]
# Raise a kind's number when a fix changes its results: its jobs, and their children, become new jobs.
REVISIONS = {"train": 1, "probe": 1, "finetune": 1, "masks": 1, "maps": 1, "histograms": 1, "layers": 1, "branches": 1}


def describe(value: Any) -> Any:
    """JSON for a job. None is left out, so that a setting added with that default changes no id."""
    if is_dataclass(value):
        settings = {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
        revision = {"revision": REVISIONS[value.kind]} if isinstance(value, Job) else {}
        return {name: describe(setting) for name, setting in settings.items() if setting is not None} | revision
    if isinstance(value, tuple):
        return [describe(item) for item in value]
    if isinstance(value, float):
        rounded = float(f"{value:.12g}")  # 0.1 × 3 is 0.3, and 2.0 is 2
        return int(rounded) if rounded.is_integer() else rounded
    return value


def digest(description: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]


def joined(*fingerprints: str) -> str:
    """One fingerprint for all the inputs of a job."""
    return hashlib.sha256("".join(fingerprints).encode()).hexdigest() if len(fingerprints) > 1 else fingerprints[0]


@dataclass(frozen=True)
class External:
    """Weights that no job here made: a hub name, or the hash of a file."""

    identity: str
    source: str = field(compare=False)
    arch: str | None = field(default=None, compare=False)  # the user's block that they are made of
    code: str | None = None  # the hash of that block

    @classmethod
    def at(cls, source: str, arch: str) -> "External":
        block = () if arch in ARCHITECTURES else (arch, import_block(arch)[0])
        if not Path(source).expanduser().exists():
            return cls(source, source, *block)
        file = find_file(source)
        require(file.is_file(), f"{source} holds no {file.name}")
        # Other people's weights keep their shape and preprocessing in files of their own.
        beside = [] if embedded_config(file) else sorted(file.parent.glob("*config.json"))
        return cls("-".join(["weights", *(file_hash(path)[:16] for path in (file, *beside))]), source, *block)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A "train" job trains `model` from scratch; with `holdout`, it scores that share of the training set in place of
    the test set. A "probe" or "finetune" picks one of `rates` on its `holdout`, then trains on all the training set.
    The other kinds only look at `parent`, which may also be an untrained model or the name of a trivial map.
    """

    kind: Kind
    dataset: str | None = None
    seed: int = 0
    model: ModelSpec | None = None
    parent: "Job | External | ModelSpec | str | None" = None
    recipe: Recipe | None = None
    holdout: float | None = None
    rates: tuple[float, ...] | None = None
    extend: Literal[True] | None = None  # go on beyond `rates` while the best lies on an edge
    img_size: int | None = None  # if not the size that the parent was trained at
    # The rest takes no part in the id.
    budget: str = field(default="", compare=False)
    folder: Path | None = field(default=None, compare=False)  # holds the data set, if the data folder does not
    published: bool = field(default=False, compare=False)  # its record is one to commit

    def __post_init__(self) -> None:
        require_within("seed", self.seed, 0, 2**31 - 1)
        require_within("img_size", self.img_size, 1, 2048)
        require(self.holdout is None or 0 < self.holdout < 1, f"holdout must be between 0 and 1, not {self.holdout}")

    @property
    def training(self) -> "Job | None":
        """The job that trains this job's model, if one does: itself or its parent."""
        return self if self.model else self.parent if isinstance(self.parent, Job) else None

    @property
    def spec(self) -> ModelSpec | None:
        return self.training.model if self.training else self.parent if isinstance(self.parent, ModelSpec) else None

    @cached_property
    def id(self) -> str:
        model = f"{self.spec.arch}-{self.spec.shape}" if self.spec else getattr(self.parent, "identity", self.parent)
        name = "-".join(filter(None, [self.kind, str(model), getattr(self.parent, "dataset", None), self.dataset]))
        return f"{re.sub(r'[^a-z0-9_]+', '-', name.lower())[:100].strip('-')}-s{self.seed}-{digest(describe(self))}"

    def with_seed(self, seed: int) -> "Job":
        parent = self.parent.with_seed(seed) if isinstance(self.parent, Job) else self.parent
        return replace(self, seed=seed, parent=parent)

    def at_rate(self, lr: float, holdout: float | None = None) -> "Job":
        assert self.recipe
        return replace(self, recipe=replace(self.recipe, lr=lr), holdout=holdout)
