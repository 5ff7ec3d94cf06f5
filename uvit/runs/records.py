"""Records, one JSON file for each finished job, and the results folder that holds them and their weights."""

import json
import math
import os
import re
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from uvit.models.weights import WEIGHTS_FILE
from uvit.runs.format1 import are_weights_of, is_same_copy
from uvit.runs.job import Job, digest
from uvit.system.errors import UvitError, require
from uvit.system.storage import file_hash, write_atomically

FORMAT_VERSION = 2
Facts = dict[str, Any]  # what a record says of one copy of a data set


class Copies(NamedTuple):
    """The data behind a record."""

    own: Facts | None
    pretraining: Facts | None  # what the model learnt from, if that was in another job

    @property
    def known(self) -> list[Facts]:
        return [facts for facts in self if facts]


@dataclass(kw_only=True)
class Record:
    format_version: int = FORMAT_VERSION
    id: str
    name: str  # the file's stem: the id, the copy of the data, and a number if the job was repeated
    status: str = "done"  # or "diverged"
    job: dict[str, Any]
    metrics: dict[str, Any] = field(default_factory=dict)
    data: Facts
    parent: dict[str, str] | None = None
    run: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def copies(self) -> Copies:
        own = self.data | {"fingerprint": self.data.get("own_fingerprint", self.data["fingerprint"])}
        return Copies(own if "name" in own else None, self.data.get("pretraining"))

    def is_on(self, own: Facts | None, pretraining: Facts | None = None) -> bool:
        """Whether it was made on these copies. None stands for any copy."""
        pairs = zip(self.copies, (own, pretraining), strict=True)
        return all(is_same_copy(ours["fingerprint"], self.run["finished"], at) for ours, at in pairs if ours and at)

    @property
    def failed(self) -> bool:
        """Whether training diverged or stalled.

        A stalled run scores nearer to chance than to 100%, and its loss either never fell, or rose in mid-run above
        an earlier epoch's and did not end well below that.
        """
        if self.status != "done":
            return True
        if self.job["kind"] != "train" or len(self.history) < 3:
            return False
        chance = 100 / self.data["classes"]
        if self.metrics["top1"] > (chance + 100) / 2:
            return False
        losses = [math.inf if epoch["loss"] is None else epoch["loss"] for epoch in self.history]
        third = len(losses) // 3
        early, middle = min(losses[:third]), fmean(losses[third:-third])
        return losses[-1] > 0.99 * losses[0] or (middle > early and losses[-1] > 0.9 * early)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check(record: Record, stem: str) -> None:
    """Touches all that the tables rely on, so that a fault shows here, with its file's name."""
    own_name = rf"{re.escape(record.id)}\.{record.data['fingerprint'][:8]}(\.\d+)?"
    require(record.name == stem and re.fullmatch(own_name, stem), f"it is the record {record.name}, misnamed")
    require(record.id.endswith(f"-s{record.job['seed']}-{digest(record.job)}"), "its job is not the one of its id")
    require(record.status in ("done", "diverged"), f"its status is {record.status!r}")
    numbers = [*record.metrics.values(), *(value for epoch in record.history for value in epoch.values())]
    require(all(isinstance(number, int | float | None) for number in numbers), "a metric is not a number")
    require(record.failed or "recipe" not in record.job or record.metrics["top1"] is not None, "it has no accuracy")
    require(isinstance(record.run["finished"], str) and isinstance(record.details, dict), "its run or details are lost")
    require(all({"name", "official", "layout"} <= copy.keys() for copy in record.copies.known), "its data is lost")


@lru_cache(maxsize=4096)
def _parse(content: bytes, path: Path) -> Record:
    try:
        parsed = json.loads(content)
        if parsed["format_version"] <= FORMAT_VERSION:
            _check(record := Record(**parsed), path.stem)
            return record
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UvitError(f"{path} is not a whole record ({error}). Restore it, or move it away.") from error
    raise UvitError(f"{path} was written by a newer uvit. Upgrade to read it.")


def read_record(path: Path) -> Record:
    return _parse(path.read_bytes(), path)


@dataclass(frozen=True)
class Results:
    root: Path

    def paths(self, prefix: str = "") -> list[Path]:
        folders = [folder for folder in (self.root / "records", self.root / "local") if folder.is_dir()]
        names = ((folder, name) for folder in folders for name in os.listdir(folder) if name.startswith(prefix))
        return sorted(folder / name for folder, name in names if name.endswith(".json") and name[0] != ".")

    def records(self, job_id: str) -> list[Record]:
        """Every record of a job, oldest first: other copies of the data, and repeats."""
        return sorted(map(read_record, self.paths(f"{job_id}.")), key=lambda record: record.run["finished"])

    def seeds(self) -> set[int]:
        return {int(found[1]) for path in self.paths() if (found := re.search(r"-s(\d+)-\w{10}\.", path.name))}

    def free_name(self, job: Job, fingerprint: str) -> str:
        stem = f"{job.id}.{fingerprint[:8]}"
        taken = {path.stem for path in self.paths(stem)}
        return next(name for name in (stem, *(f"{stem}.{n + 2}" for n in range(len(taken)))) if name not in taken)

    def write(self, record: Record, published: bool) -> None:
        lines = (f" {json.dumps(key)}: {json.dumps(_strict(value))}" for key, value in asdict(record).items())
        path = self.root / ("records" if published else "local") / f"{record.name}.json"
        write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def work_folder(self, job: Job) -> Path:
        """The checkpoints of an unfinished job."""
        return self.root / "checkpoints" / f"{job.id}.partial"

    def run_folder(self, name: str) -> Path:
        return self.root / "checkpoints" / name

    def weights(self, record: Record) -> Path | None:
        """A record's weights if they are here: in its run's folder, or among the committed ones."""
        places = self.run_folder(record.name) / WEIGHTS_FILE, self.root / "weights" / f"{record.name}.safetensors"
        return next((path for path in places if path.is_file()), None)

    def with_weights(self, job_id: str) -> list[Record]:
        """A job's records whose weights are here, on any copy of the data."""
        return list(filter(self.weights, self.records(job_id)))

    def checked_weights(self, record: Record) -> Path:
        if (path := self.weights(record)) is None:
            raise UvitError(f"{record.id} diverged, so it has no weights")
        expected = record.details.get("weights_sha256")
        genuine = file_hash(path) == expected if expected else are_weights_of(path, record.job["model"])
        require(genuine, f"{path} is not the file that {record.name} wrote. Restore it, or delete it to train again.")
        return path
