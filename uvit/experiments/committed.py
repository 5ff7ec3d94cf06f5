"""Which records are ones to commit: those of the laptop and paper experiments, with any seed or swept rate."""

import math
from dataclasses import replace
from functools import cache

from uvit.data.catalogue import CATALOGUE
from uvit.data.masks import MASK_SETS
from uvit.experiments.paper import EXPERIMENTS, entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.runs.comparison import Entry, known_jobs
from uvit.runs.job import Job
from uvit.runs.overrides import setting
from uvit.runs.sweep import trial_job, with_overrides
from uvit.runs.workspace import Workspace


@cache
def _planned(budget: str) -> list[Entry]:
    chosen = Selection(BUDGETS[budget], Workspace())
    return [entry for name in EXPERIMENTS for entry in entries(name, chosen)]


def _belongs(job: Job, entry: Entry) -> bool:
    if not (entry.rates and job.recipe and job.model == entry.job.model):
        return job == entry.job
    is_on_the_grid = math.log2(job.recipe.lr / entry.rates[0]).is_integer()
    tuned = {axis.name: setting(job.recipe, axis.name) for axis in entry.axes}
    return is_on_the_grid and job in (with_overrides(entry.job, tuned), trial_job(entry.job, tuned))


def publish(job: Job) -> Job:
    """`job` and its parent, marked if they are."""
    if job.budget == "demo" or (job.training or job).dataset not in (*CATALOGUE, *MASK_SETS):
        return job
    first = job.with_seed(0)
    parent = publish(job.parent) if isinstance(job.parent, Job) else job.parent
    return replace(job, parent=parent, published=any(_belongs(first, entry) for entry in _planned(job.budget)))


def jobs_of(listed: list[Entry], workspace: Workspace) -> list[Job]:
    """What to run, as far as the sweeps on the data that is here have come."""
    return list(map(publish, known_jobs(listed, lambda job: workspace.find(job) if workspace.has_data(job) else None)))
