"""An experiment as a DataFrame: the rows of `uvit.records()` with their labels, and a row for each missing run."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import pandas as pd

from uvit.data.catalogue import CATALOGUE
from uvit.experiments.paper import entries
from uvit.experiments.selection import Selection
from uvit.report.copies import copies_of, data_columns, title
from uvit.runs.comparison import Entry
from uvit.runs.frame import METRICS, as_frame, rows_of, setting_columns, settings
from uvit.runs.job import Job, describe
from uvit.runs.records import Copies, Facts, Record, read_record
from uvit.runs.sweep import Search, learning_rates, trial_job, with_overrides
from uvit.system import paths

Row = dict[str, Any]
LABELS = ("experiment", "data", "method", "scale", "model", "shape", "classes", "job", "record")
# What a row holds unless it says otherwise. `rate_from` is "sweep", "edge" if the best rate lay at an end of the sweep,
# "pending" while that is unfinished, the title of another data set whose sweep chose it, or empty if none is planned.
DEFAULTS = {"stage": "final", "status": "not run", "failed": False, "planned": True, "rate_from": ""}
DEFAULTS |= {"validation": float("nan"), "about": "", "tiny": False, "other_copies": ()}
DEFAULTS |= {"tuned": (), "trials": 0, "matched": "parameters", "changes": ()}  # of a comparison


def reported(table: str) -> pd.DataFrame:
    """The paper's numbers for "table1" to "table6"; from Table 2 on, in the columns of an experiment's runs."""
    rows = pd.read_csv(paths.SOURCES / "results/reported.csv").query(f"table == {table[-1]}")
    if table == "table1":
        return rows
    rows = rows.dropna(subset="dataset")
    methods = {"top1_linear_probe": "probe", "top1_fine_tune": "finetune"}
    parts = rows.model.str.partition("-")
    rows = rows.assign(
        model=parts[0],
        scale=parts[2].map({"S": "small", "B": "base", "L": "large"}).fillna(rows.depth_heads_dim),
        method=rows.metric.map(methods).fillna(""),
        metric=rows.metric.where(~rows.metric.isin(methods), "top1"),
    )
    rows = rows.pivot(index=["dataset", "method", "scale", "model"], columns="metric", values="value").reset_index()
    classes = [CATALOGUE[name].classes if name in CATALOGUE else 0 for name in rows.dataset]
    return rows.assign(data=rows.dataset.map(title), classes=classes, seed=0, status="done", planned=True, tiny=False)


def collect(experiment: str, chosen: Selection, named: Iterable[Facts] = ()) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The final runs, and the sweeps that chose their rates. A final run that failed to train has no scores.

    Each data set is shown on one copy: the one among `named`, or else the one with the most finished runs.
    """
    found = sorted(map(read_record, chosen.workspace.results.paths()), key=lambda record: record.run["finished"])
    recorded = [row | {"record": record} for record, row in zip(found, rows_of(found), strict=True)]

    @cache
    def alike(also_tuned: tuple[str, ...]) -> dict[frozenset, list[Row]]:
        groups: dict[frozenset, list[Row]] = {}
        for row in recorded:
            groups.setdefault(_fixed_settings(row["record"].job, also_tuned), []).append(row)
        return groups

    by_dataset: dict[str, list[tuple[Entry, list[Row]]]] = {}
    for entry in entries(experiment, chosen):
        dataset = entry.job.dataset or getattr(entry.job.parent, "dataset", "")
        tuned = tuple(axis.name for axis in entry.also_tuned)
        # An override may turn another setting off, as a warm-up in epochs does one in steps.
        job = with_overrides(entry.job, {axis.name: axis.values[0] for axis in entry.axes}) if tuned else entry.job
        rows = alike(tuned).get(_fixed_settings(describe(job), tuned), [])
        by_dataset.setdefault(dataset, []).append((entry, rows))
    wanted = {_data_set(facts): facts for facts in named}
    shared = {"experiment": experiment, "budget": chosen.budget.name}
    rows = [
        row | shared | {"dataset": dataset}
        for dataset, listed in by_dataset.items()
        for row in _on_one_copy(dataset, listed, wanted, more_seeds=not chosen.seeds)
    ]
    frame = as_frame(rows, [*LABELS, *DEFAULTS]).astype({"planned": bool, "tiny": bool, "classes": float})
    frame["scale"] = pd.Categorical(frame.scale, frame.scale.unique(), ordered=True)  # so that pivots keep the order
    frame.loc[frame.failed & (frame.stage == "final"), list(METRICS)] = float("nan")
    return frame[frame.stage == "final"], frame[frame.stage == "sweep"]


def _data_set(facts: Facts) -> tuple[str, bool]:
    """A set of masks may have the name of a training set, as the bundled shapes do."""
    return facts["name"], bool(facts.get("train_images"))


def _fixed_settings(job: dict[str, Any], also_tuned: tuple[str, ...]) -> frozenset:
    varying = ("seed", "pretrain_seed", "lr", "holdout", *also_tuned)
    return frozenset(each for each in settings(job).items() if each[0] not in varying)


def _on_one_copy(
    dataset: str, listed: list[tuple[Entry, list[Row]]], wanted: dict[tuple[str, bool], Facts], more_seeds: bool
) -> list[Row]:
    def runs_on(copy: Copies | None) -> list[Row]:
        return [
            DEFAULTS | run | _labels(entry)
            for entry, rows in listed
            for run in _runs(entry, [row for row in rows if copy and row["record"].is_on(*copy)], more_seeds)
        ]

    def finished(runs: list[Row]) -> list[Record]:
        return [run["record"] for run in runs if run["record"]]

    copies = copies_of([row["record"] for _, rows in listed for row in rows])
    allowed = [Copies(*(facts and wanted.get(_data_set(facts), facts) for facts in copy)) for copy in copies]
    runs = max(map(runs_on, allowed), key=lambda each: len(finished(each))) if allowed else runs_on(None)
    shown = {record.name for record in finished(runs)}
    others = [copy for copy in copies if {record.name for record in finished(runs_on(copy))} - shown]
    fingerprints = {facts["fingerprint"][:8] for copy in others for facts in copy.known}
    fingerprints -= {facts["fingerprint"][:8] for record in finished(runs) for facts in record.copies.known}
    columns = {}
    for stage in ("sweep", "final"):
        if records := finished([run for run in runs if run["stage"] == stage]):
            held_out = all(record.job["kind"] == "train" and "holdout" in record.job for record in records)
            columns[stage] = data_columns(copies_of(records)[0], validation=held_out)
    label = next((each["data"] for each in columns.values()), title(dataset))
    shared = {"data": label, "other_copies": tuple(sorted(fingerprints))}
    return [run | columns.get(run["stage"], {}) | shared for run in runs]


def _labels(entry: Entry) -> Row:
    row = {"method": entry.method, "scale": entry.group, "model": entry.model}
    return row | {"tuned": tuple(axis.name for axis in entry.axes), "matched": entry.matched, "changes": entry.changes}


def _runs(entry: Entry, recorded: list[Row], more_seeds: bool) -> Iterator[Row]:
    """An entry's trials and seeds. `recorded` differ only in the seed and what is tuned; the first repeat counts."""
    by_id = {row["id"]: row for row in reversed(recorded)}
    job = entry.job
    choice: Row = {}
    if entry.rates:
        search = entry.search(lambda tried: by_id.get(tried.id, {}).get("record"))
        trials = {trial_job(job, trial).id: trial for trial in search.trials}
        if not entry.trials:  # an open-ended sweep's curve also shows any other rate on record
            others = {trial_job(job, {"lr": row["lr"]}).id: {"lr": row["lr"]} for row in recorded}
            trials = {name: trial for name, trial in others.items() if name in by_id} | trials
        for trial in sorted(trials.values(), key=lambda trial: list(trial.values())):
            yield _row(trial_job(job, trial), by_id) | trial | {"stage": "sweep"}
        choice = {"trials": sum(search.score(trial) is not None for trial in search.trials)}
        if best := search.best:
            job = with_overrides(job, best)
            choice |= best | {"rate_from": "edge" if search.is_at_edge else "sweep", "validation": search.score(best)}
        else:
            by_id = {}
            choice |= {"rate_from": "pending"} | {axis.name: None for axis in entry.axes}
    seeds = {row["seed"] for row in by_id.values() if more_seeds and entry.seeds}
    for seed in sorted({*entry.seeds, *seeds}):
        if (final := job.with_seed(seed)).id in by_id or seed in entry.seeds:
            yield {"rate_from": title(entry.tuned_on), "planned": seed in entry.seeds} | _row(final, by_id) | choice


def _row(job: Job, by_id: dict[str, Row]) -> Row:
    row = by_id.get(job.id) or setting_columns(describe(job)) | {"id": job.id, "record": None}
    if record := row["record"]:
        classes = (record.copies.pretraining or record.data).get("classes")
        scores = {tried["lr"]: tried["top1"] or 0 for tried in record.details.get("search", ())}
        if scores and Search([learning_rates(list(scores), False)], lambda trial: scores[trial["lr"]]).is_at_edge:
            row = row | {"rate_from": "edge"}
    else:
        classes = getattr(CATALOGUE.get(str((job.training or job).dataset)), "classes", None)
        row |= {"lr": None} if job.rates else {}  # its search has yet to choose one
    return row | {"job": job, "shape": job.spec.shape if job.spec else "", "classes": classes}
