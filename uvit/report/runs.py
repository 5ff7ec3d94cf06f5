"""An experiment as a data frame: one row for each job and copy of the data, whether it has been run or not."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from uvit import locations
from uvit.data.catalogue import CATALOGUE
from uvit.data.masks import MASK_SETS
from uvit.jobs.kinds import Job, Train, Transfer
from uvit.jobs.records import Record, Results
from uvit.models.spec import ModelSpec, count_parameters
from uvit.paper.experiments import Entry, Selection, entries
from uvit.paper.verdicts import TINY_SAMPLE, rank_difference

METRICS = ("top1", "rank_pre_head", "rank_post_head", "pixel_acc", "miou", "map")
METHODS = {"top1_linear_probe": "probe", "top1_fine_tune": "finetune"}
# Models that agree in these are compared with each other.
SETTING = ["data", "method", "group"]
STALLED = (
    "A stalled model's training loss over the middle third of its epochs was above that of an earlier epoch. "
    "Its numbers count like any others, but show a failure to train, not what the architecture can do."
)
Copy = tuple[str, str]  # the fingerprints of a job's own data, and of the data that its model was trained on


def title(dataset: str) -> str:
    return CATALOGUE[dataset].title if dataset in CATALOGUE else MASK_SETS.get(dataset, dataset)


def reported(table: str) -> pd.DataFrame:
    """The paper's numbers for "table2" to "table6", in the columns of `collect`."""
    rows = pd.read_csv(locations.SOURCES / "results/reported.csv").query(f"table == {table[-1]} and dataset.notna()")
    parts = rows.model.str.partition("-")
    rows = rows.assign(
        data=rows.dataset,
        model=parts[0],
        group=parts[2].map({"S": "small", "B": "base", "L": "large"}).fillna(rows.depth_heads_dim),
        method=rows.metric.map(METHODS).fillna(""),
        metric=rows.metric.where(~rows.metric.isin(METHODS), "top1"),
        seed=0,
        classes=[CATALOGUE[name].classes if name in CATALOGUE else 0 for name in rows.dataset],
    )
    index = ["dataset", *SETTING, "model", "seed", "classes"]
    return rows.pivot(index=index, columns="metric", values="value").reset_index()


def _copy(record: Record) -> Copy:
    data = record.data
    return data.get("own_fingerprint", data["fingerprint"]), data.get("pretraining", {}).get("fingerprint", "")


def _dataset(job: Job) -> str:
    return job.dataset or getattr(job.subject, "dataset", "")


def _is_tiny(data: dict[str, Any]) -> bool:
    return not data["official"] and data.get("train_images", TINY_SAMPLE) < TINY_SAMPLE


def _is_unofficial(data: dict[str, Any]) -> bool:
    return not data["official"] and data["name"] in (*CATALOGUE, *MASK_SETS)


def _describe(data: dict[str, Any]) -> str:
    training = f"{data['train_images']:,} training and " if "train_images" in data else ""
    words = f"{training}{data['eval_images']:,} evaluation images"
    words += f", not the official copy ({data['layout']})" * _is_unofficial(data)
    words += ", a tiny sample and no evidence" * _is_tiny(data)
    before = data.get("pretraining")
    if not before or before["fingerprint"] == data.get("own_fingerprint"):
        return words
    return f"{words}; models trained on {title(before['name'])}, {_describe(before)}"


def _classes(training: Train, record: Record | None) -> int | None:
    if record:
        return record.data.get("pretraining", record.data)["classes"]
    return CATALOGUE[training.dataset].classes if training.dataset in CATALOGUE else None


def _row(entry: Entry, record: Record | None) -> dict[str, Any]:
    job, training = entry.job, entry.job.training
    spec, classes = (training.model, _classes(training, record)) if training else (job.subject, None)
    scheduled = job if isinstance(job, Transfer) else training
    return {
        **vars(entry),
        "seed": job.seed,
        "dataset": _dataset(job),
        "shape": spec.shape if isinstance(spec, ModelSpec) else "",
        "classes": classes,
        "parameters": classes and count_parameters(spec, classes),
        "epochs": scheduled and scheduled.recipe.epochs,
        "status": record.status if record else "not run",
        **{name: record and record.metrics.get(name) for name in METRICS},
        "record": record,
    }


def _rows(found: dict[Entry, list[Record]], dataset: str) -> Iterator[dict[str, Any]]:
    """A baseline, which learnt from no data, stands beside every set of models scored on its data."""
    by_copy = {_copy(record): record for records in found.values() for record in records}
    trained_on = {own for own, before in by_copy if before}
    copies = {copy: record for copy, record in by_copy.items() if copy[1] or copy[0] not in trained_on}
    if not copies:
        yield from ({"data": title(dataset), **_row(entry, None), "about": "", "tiny": False} for entry in found)
    for (own, before), example in copies.items():
        facts = example.data if "name" in example.data else example.data["pretraining"]
        label = title(dataset) + "†" * _is_unofficial(facts) + " (tiny sample)" * _is_tiny(facts)
        label += f" {example.data['fingerprint'][:8]}" * (len(copies) > 1)
        for entry, records in found.items():
            record = next((each for each in records if _copy(each) in ((own, before), (own, ""))), None)
            yield {"data": label, **_row(entry, record), "about": _describe(facts), "tiny": _is_tiny(facts)}


def _stalled(job: Job, record: Record | None, results: Results) -> bool:
    """Whether the model's training loss over the middle third of its epochs was above that of an earlier epoch."""
    if not (record and job.training):
        return False
    trained: Record | None = record
    if not isinstance(job, Train):
        copy = record.data["pretraining"]["fingerprint"]
        trained = next((each for each in results.records(job.training) if each.data["fingerprint"] == copy), None)
    losses = [epoch["loss"] for epoch in trained.history] if trained and trained.status == "done" else []
    third = len(losses) // 3
    return bool(third) and pd.Series(losses[third:-third], dtype=float).mean() > pd.Series(losses[:third]).min()


def collect(experiment: str, chosen: Selection) -> pd.DataFrame:
    """Unless `chosen` names seeds, every recorded seed joins the planned ones. Of repeats, the first counts."""
    results = chosen.results
    found = {entry: results.records(entry.job) for entry in entries(experiment, chosen)}
    for seed in () if chosen.seeds else sorted(results.seeds() - {0}):
        for entry in entries(experiment, replace(chosen, seeds=(seed,))):
            if records := results.records(entry.job):
                found[entry] = records
    rows: list[dict[str, Any]] = []
    for dataset in dict.fromkeys(_dataset(entry.job) for entry in found):
        rows += _rows({entry: records for entry, records in found.items() if _dataset(entry.job) == dataset}, dataset)
    frame = pd.DataFrame(rows).astype(dict.fromkeys(METRICS, float))
    frame["stalled"] = [_stalled(row["job"], row["record"], results) for row in rows]
    frame.attrs = {"experiment": experiment, "budget": chosen.budget.name}
    return frame


def paired(runs: pd.DataFrame, metric: str, model: str, baseline: str) -> dict[tuple[str, str, str], list[float]]:
    """For each setting that has `model`: its lead over `baseline`, at each seed for which both have a number."""
    leads = {}
    for setting, rows in runs.groupby(SETTING, sort=False):
        ours, theirs = (rows[rows.model == name].set_index("seed")[metric] for name in (model, baseline))
        if len(ours):
            leads[setting] = (ours - theirs).dropna().tolist()
    return leads


def paired_ranks(runs: pd.DataFrame, metric: str, model: str, baseline: str) -> dict[tuple[str, str, str], list[float]]:
    """As `paired`, in singular values: one for each unit of width before the head, and each class after it."""
    leads = {}
    for (data, method, shape), differences in paired(runs, metric, model, baseline).items():
        columns = int(shape.split("x")[-1]) if metric == "rank_pre_head" else runs.classes[runs.data == data].max()
        leads[data, method, shape] = [float(rank_difference(difference, 0, columns)) for difference in differences]
    return leads
