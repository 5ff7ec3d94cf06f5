"""An experiment as a DataFrame: a row for each run, made or missing, on each copy of the data."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from uvit.data.catalogue import CATALOGUE
from uvit.experiments.paper import entries
from uvit.experiments.selection import Selection
from uvit.models.spec import count_parameters
from uvit.report.copies import copies_of, title
from uvit.runs.comparison import Entry
from uvit.runs.frame import METRICS, row
from uvit.runs.job import Job
from uvit.runs.records import Copies, Record, Results
from uvit.runs.sweep import select, sweep_of, trial
from uvit.system import paths

METHODS = {"top1_linear_probe": "probe", "top1_fine_tune": "finetune"}
# What a row holds unless it says otherwise. `copy` counts from the best; `rate_from` is "sweep" if this copy's sweep
# chose the learning rate, "preset" or "pending" if it should have and has not, the title of another data set if that
# one's did, and empty if no sweep is planned.
BLANK = {"copy": 0, "fingerprint": "", "about": "", "tiny": False, "seed": 0, "planned": True, "stage": "final"}
BLANK |= {"rate_from": "", "status": "not run", "failed": False}
PLACE = ["data", "dataset", "method", "group", "model", "shape", "job", "record"]
NUMBERS = [*METRICS, "lr", "validation", "parameters", "epochs", "classes"]


def reported(table: str) -> pd.DataFrame:
    """The paper's numbers for "table1" to "table6"; from Table 2 on, in the columns of `collect`."""
    rows = pd.read_csv(paths.SOURCES / "results/reported.csv").query(f"table == {table[-1]}")
    if table == "table1":
        return rows
    rows = rows.dropna(subset="dataset")
    parts = rows.model.str.partition("-")
    rows = rows.assign(
        model=parts[0],
        group=parts[2].map({"S": "small", "B": "base", "L": "large"}).fillna(rows.depth_heads_dim),
        method=rows.metric.map(METHODS).fillna(""),
        metric=rows.metric.where(~rows.metric.isin(METHODS), "top1"),
    )
    rows = rows.pivot(index=["dataset", "method", "group", "model"], columns="metric", values="value").reset_index()
    classes = [CATALOGUE[name].classes if name in CATALOGUE else 0 for name in rows.dataset]
    titles = rows.dataset.map(title)
    return rows.assign(**BLANK | {"data": titles, "fingerprint": titles, "classes": classes, "status": "done"})


def collect(experiment: str, chosen: Selection) -> pd.DataFrame:
    """`stage` is "sweep" or "final". Unless `chosen` names seeds, every recorded seed joins the planned ones."""
    results = chosen.workspace.results
    rows = []
    seeds = set() if chosen.seeds else results.seeds()
    by_dataset: dict[str, list[Entry]] = {}
    for entry in entries(experiment, chosen):
        by_dataset.setdefault(entry.job.dataset or getattr(entry.job.parent, "dataset", ""), []).append(entry)
    for dataset, listed in by_dataset.items():
        jobs = [job for each in listed for job in _trials(each).values()]
        jobs += [job.with_seed(seed) for each in listed for job in _untuned(each) for seed in {*seeds, *each.seeds}]
        copies = copies_of([record for job in jobs for record in results.records(job.id)])
        for copy, about in copies or [(Copies(None, None), {"data": title(dataset)})]:
            for entry in listed:
                place = {"dataset": dataset, "method": entry.method, "group": entry.group, "model": entry.model}
                rows += [run | about | place for run in _runs(entry, copy, seeds, results)]
    types = dict.fromkeys(NUMBERS, float) | dict.fromkeys(["tiny", "planned", "failed"], bool)
    frame = pd.DataFrame(rows, columns=[*PLACE, *BLANK, *NUMBERS]).astype(types)
    frame.attrs = {"experiment": experiment, "budget": chosen.budget.name}
    return frame


def _trials(entry: Entry) -> dict[float, Job]:
    """Every run that the entry's sweep could reach."""
    rates = [entry.rates[0] * 2.0**power for power in range(-10, 12)] if entry.rates else []
    return {rate: trial(entry.job, rate) for rate in rates}


def _untuned(entry: Entry) -> list[Job]:
    """The trainings that may stand in for an entry until its sweep is done: at the sweep's centre, or its own rate."""
    return [entry.job.at_rate(entry.rates[-2]), entry.job] if entry.rates else [entry.job]


def _runs(entry: Entry, copy: Copies, seeds: set[int], results: Results) -> Iterator[dict[str, Any]]:
    """An entry's sweep and seeds on one copy. Of repeats, the first counts."""

    def find(job: Job) -> Record | None:
        return next((record for record in results.records(job.id) if copy.known and record.is_on(*copy)), None)

    def recorded(job: Job) -> int:
        return sum(find(job.with_seed(seed)) is not None for seed in entry.seeds)

    job = max(_untuned(entry), key=recorded)
    choice: dict[str, Any] = {"rate_from": title(entry.tuned_on)}
    if entry.rates:
        scores = sweep_of(job, entry.rates, find)
        for rate, tried in _trials(entry).items():
            if (record := find(tried)) or rate in scores:
                yield _row(tried, record, results) | {"stage": "sweep"}
        # Untuned runs stand until those at the best rate are as many.
        if (best := select(scores)) and recorded(job.at_rate(best)) >= recorded(job):
            job = job.at_rate(best)
            choice = {"rate_from": "sweep", "validation": scores[best]}
        else:
            choice = {"rate_from": "preset" if recorded(job) else "pending"}
    for seed in sorted({*entry.seeds, *seeds}) if entry.seeds else ():
        if (record := find(final := job.with_seed(seed))) or seed in entry.seeds:
            yield _row(final, record, results) | choice | {"planned": seed in entry.seeds}


def _row(job: Job, record: Record | None, results: Results) -> dict[str, Any]:
    training = job.training
    spec = job.spec
    recipe = job.recipe or (training.recipe if training else None)
    cells: dict[str, Any] = {"job": job, "record": record, "seed": job.seed, "shape": spec.shape if spec else ""}
    cells |= {"epochs": recipe.epochs, "lr": recipe.lr if job.model else None} if recipe else {}
    if record:
        cells = row(record, results) | cells | {"classes": (record.copies.pretraining or record.data).get("classes")}
        cells["lr"] = record.metrics.get("lr", cells["lr"])
    elif training and training.dataset in CATALOGUE:
        cells["classes"] = CATALOGUE[training.dataset].classes
    if training and spec and cells.get("classes") and not cells.get("parameters"):
        cells["parameters"] = count_parameters(spec, cells["classes"])
    return BLANK | cells
