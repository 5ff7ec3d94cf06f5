"""A comparison: models at matched parameters, each given the same sweep, then several seeds at its own best rate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from uvit.runs.job import Job
from uvit.runs.records import Record
from uvit.runs.sweep import select, sweep_of, trial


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

    def finals(self, rate: float | None = None) -> list[Job]:
        job = self.job.at_rate(rate) if rate else self.job
        return [job.with_seed(seed) for seed in self.seeds]

    def jobs(self, find: Callable[[Job], Record | None]) -> tuple[list[Job], list[Job]]:
        """The jobs that are known so far, and stand-ins for those whose rate waits for the sweep."""
        if not self.rates:
            return self.finals(), []
        scores = sweep_of(self.job, self.rates, find)
        trials = [trial(self.job, rate) for rate in scores]
        best = select(scores)
        return (trials + self.finals(best), []) if best else (trials, self.finals())


def known_jobs(entries: Iterable[Entry], find: Callable[[Job], Record | None]) -> list[Job]:
    """In an order that finishes one seed of all the models in a group before it begins the next."""
    groups: dict[tuple, list[Job]] = {}
    for entry in entries:
        groups.setdefault((entry.job.dataset, entry.method, entry.group), []).extend(entry.jobs(find)[0])
    return list(dict.fromkeys(job for jobs in groups.values() for job in sorted(jobs, key=lambda job: job.seed)))
