"""A comparison: models at matched parameters, each given the same search, then several seeds at its best trial."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from uvit.runs.job import Job
from uvit.runs.records import Record
from uvit.runs.sweep import Axis, Search, Trial, learning_rates, trial_job, validation_score, with_overrides


@dataclass(frozen=True)
class Entry:
    """One model in a table. It is compared with those of the same data, `method` and `group`."""

    model: str
    group: str
    job: Job
    seeds: tuple[int, ...] = (0,)
    rates: tuple[float, ...] = ()  # where its sweep starts; without them, it trains at its job's own rate
    method: str = ""
    tuned_on: str = ""  # the other data set on which its job's rate was chosen
    also_tuned: tuple[Axis, ...] = ()  # searched after the learning rate
    trials: int | None = None  # the length of its search, if that is fixed
    matched: str = "parameters"  # or "flops": what it has in common with the others
    changes: tuple[tuple[str, Any], ...] = ()  # the settings in which all of them depart from the preset

    @property
    def axes(self) -> list[Axis]:
        return [learning_rates(self.rates), *self.also_tuned] if self.rates else []

    def search(self, find: Callable[[Job], Record | None]) -> Search:
        """How far its search has come, by the records that `find` knows."""
        is_text = bool(self.job.model and self.job.model.context)

        def score(trial: Trial) -> float | None:
            record = find(trial_job(self.job, trial))
            return validation_score(record.metrics, is_text) if record else None

        return Search(self.axes, score, self.trials)

    def finals(self, overrides: Trial | None = None) -> list[Job]:
        job = with_overrides(self.job, overrides) if overrides else self.job
        return [job.with_seed(seed) for seed in self.seeds]

    def jobs(self, find: Callable[[Job], Record | None]) -> tuple[list[Job], list[Job]]:
        """The jobs that are known so far, and stand-ins for those whose settings wait for the search."""
        if not self.rates:
            return self.finals(), []
        search = self.search(find)
        trials = [trial_job(self.job, trial) for trial in search.trials]
        if search.best:
            return trials + self.finals(search.best), []
        to_come = range(len(trials), self.trials or 0)
        return trials, [trials[0].with_seed(number) for number in to_come] + self.finals()


def known_jobs(entries: Iterable[Entry], find: Callable[[Job], Record | None]) -> list[Job]:
    """In an order that finishes one seed of all the models in a group before it begins the next."""
    groups: dict[tuple, list[Job]] = {}
    for entry in entries:
        groups.setdefault((entry.job.dataset, entry.method, entry.group), []).extend(entry.jobs(find)[0])
    return list(dict.fromkeys(job for jobs in groups.values() for job in sorted(jobs, key=lambda job: job.seed)))
