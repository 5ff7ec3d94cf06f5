"""A data folder and a results folder: which jobs are recorded, on the data that is here."""

from contextlib import suppress
from pathlib import Path

from uvit.data.catalogue import CATALOGUE, open_data
from uvit.data.masks import Masks
from uvit.data.splits import Data
from uvit.data.text import Text
from uvit.runs.job import Job
from uvit.runs.records import Facts, Record, Results, read_record
from uvit.system import paths
from uvit.system.errors import MissingData, UvitError


class Workspace:
    """Remembers what it has learnt of the data, so make a new one for each command."""

    def __init__(self, data_dir: str | Path | None = None, results_dir: str | Path | None = None) -> None:
        self.data_dir = paths.data_dir(data_dir)
        self.results = Results(paths.results_dir(results_dir))
        self._facts: dict[tuple, Facts | UvitError] = {}

    def _read(self, name: str, folder: Path, masks: bool) -> Data | Text | Masks:
        data = (Masks if masks else open_data)(name, folder)
        self._facts[name, folder, masks] = data.facts
        return data

    def _remembered(self, name: str, folder: Path | None, masks: bool = False) -> Facts:
        if (key := (name, folder or self.data_dir, masks)) not in self._facts:
            try:
                self._read(*key)
            except UvitError as error:
                self._facts[key] = error
        if isinstance(known := self._facts[key], UvitError):
            raise known
        return known

    def open(self, job: Job) -> Data | Text | Masks | None:
        """A job's own data, as it is now."""
        return self._read(job.dataset, job.folder or self.data_dir, job.kind == "masks") if job.dataset else None

    def facts(self, job: Job) -> Facts | None:
        return self._remembered(job.dataset, job.folder, job.kind == "masks") if job.dataset else None

    def has_data(self, job: Job) -> bool:
        try:
            self.facts(job)
        except MissingData:
            return False
        return True

    def pretraining(self, job: Job) -> Facts | None:
        """The copy that a job's parent trains on. If there is none here, a parent trained on any copy will do."""
        return self.facts(job.parent) if isinstance(job.parent, Job) and self.has_data(job.parent) else None

    def records(self, job: Job) -> list[Record]:
        """Those made on the data that is here. Raises MissingData."""
        copies = self.facts(job), self.pretraining(job)
        return [record for record in self.results.records(job.id) if record.is_on(*copies)]

    def find(self, job: Job) -> Record | None:
        return next(iter(self.records(job)), None)

    def describe(self, name: str, folder: Path | None = None) -> tuple[int, bool]:
        """A data set's number of classes, and whether it is text."""
        if name in CATALOGUE:
            return CATALOGUE[name].classes, CATALOGUE[name].text
        facts = self._any_copy(name, folder)
        return facts.get("classes", 10), facts.get("layout") == "text"

    def train_images(self, name: str, folder: Path | None = None) -> int | None:
        return CATALOGUE[name].train_images if name in CATALOGUE else self._any_copy(name, folder).get("train_images")

    def _any_copy(self, name: str, folder: Path | None) -> Facts:
        """What is known of a user's data set: by its files, or else its records."""
        with suppress(MissingData):
            return self._remembered(name, folder)
        for path in self.results.paths():
            with suppress(UvitError):
                if (recorded := read_record(path).data).get("name") == name and "classes" in recorded:
                    return recorded
        return {}
