"""samples/places.csv lists the table, row and job of each record, as the first release's experiments gave them."""

import csv

from harness import ROOT, SAMPLES

from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.runs.sweep import trial_job
from uvit.runs.workspace import Workspace

STALLED = {
    "train-uvit-6x4x160-cifar100-s0-63ebeff6a1",
    "train-uvit-6x4x160-cifar100-s0-aac3278d52",
    "train-vit-6x4x96-cifar100-s0-49abc27594",
}


def test_every_released_record_keeps_its_id_its_place_and_its_mark():
    workspace = Workspace(results_dir=ROOT / "results")
    with (SAMPLES / "places.csv").open() as file:
        released = {tuple(row) for row in list(csv.reader(file))[1:]}

    def find(job):
        return next(iter(workspace.results.records(job.id)), None)

    now = set()
    for budget, experiment in {row[:2] for row in released}:
        for entry in entries(experiment, Selection(BUDGETS[budget], workspace, seeds=(0, 1, 2))):
            search = entry.search(find) if entry.rates else None
            jobs = [trial_job(entry.job, trial) for trial in search.trials] if search else []
            scores = {trial["lr"]: search.score(trial) for trial in search.trials} if search else {}
            # A sweep that ended in a tie on its edge now has one more rate to try.
            rates = [rate for rate, score in scores.items() if score is not None]
            jobs += entry.finals({"lr": max(rates, key=scores.get)} if rates else None)
            jobs += [job.training for job in jobs if job.training]
            now |= {(budget, experiment, entry.method, entry.group, entry.model, job.id) for job in jobs}
    # The one control that was matched with three heads now has four, and so other jobs.
    assert {row[-1] for row in released - now if "-6x3x57-" not in row[-1]} == set()
    records = {row[-1]: workspace.results.records(row[-1]) for row in released}
    assert all(records.values()) and {name for name, found in records.items() if found[0].failed} == STALLED
